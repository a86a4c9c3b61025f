import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from tests.support.launch import ROOT

# The demo with few steps, which are too few to learn its task.
SHORT_DEMO = """
import runpy, sys, mastercopy
sys.path.insert(0, mastercopy.__path__[0] + "/trainer")
from commands import demo
del sys.path[0]
demo._PRETRAIN += " --train-iters 10"
demo._FINETUNE += " --epochs 1"
runpy.run_module("mastercopy", run_name="__main__")
"""


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def demo_beside_a_users_own_modules(*command):
    Path("utils.py").write_text("raise ImportError('the user has a utils.py too')")
    started = time.monotonic()
    output = run(*command, "demo")
    print(f"\n{output[output.index('3. What') :]}in all {time.monotonic() - started:.0f} s")
    assert "mastercopy-demo/checkpoints/finetuned/best" in output
    return output.partition("Final evaluation")[2]


def test_the_wheel_adds_one_name_and_runs_the_demo():
    """In a new environment that borrows the installed dependencies."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", "--wheel-dir", "dist", str(ROOT))
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env").glob("lib/*/site-packages")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "env/bin/python",
        "install",
        "--no-deps",
        "--quiet",
        *Path("dist").iterdir(),
    )
    assert {path.name for path in packages.iterdir() if path.suffix != ".dist-info"} == {"mastercopy"}
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages.absolute()) in run("env/bin/python", "-c", "import mastercopy; print(mastercopy.__file__)")
    assert "they are the masters" in demo_beside_a_users_own_modules("env/bin/python", "-c", SHORT_DEMO)


@pytest.mark.long
def test_pip_installs_from_git_into_an_empty_environment():
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--constraint", str(ROOT / "constraints.txt"), f"git+file://{ROOT}")
    files = run("env/bin/pip", "show", "--files", "mastercopy").partition("Files:")[2].split()
    assert {file.split("/")[0] for file in files if ".dist-info" not in file} == {"..", "mastercopy"}
    assert "demo" in run("env/bin/mastercopy", "--help")
    assert "accuracy 100.0000" in demo_beside_a_users_own_modules("env/bin/python", "-m", "mastercopy")

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from tests.support.launch import QUICK_START, ROOT
from tests.support.reviews import read_csv

# The demo with few steps, which are too few to learn its task.
SHORT_DEMO = """
import runpy
from mastercopy.trainer.commands import demo
demo._PRETRAIN += " --train-iters 10"
demo._FINETUNE += " --epochs 1 --eval-epoch 1"
runpy.run_module("mastercopy", run_name="__main__")
"""
FROM_PYTHON = """
import sys
from transformers import BertModel
import model, tasks, utils
import mastercopy

path = list(sys.path)
shape = dict(tokenizer_type="ByteTokenizer", num_layers=1, hidden_size=16, num_attention_heads=2, block_lm=True)
base = mastercopy.pretrain(**shape, train_data="corpus.txt", train_iters=2, seq_length=48, split="9,1,0", eval_iters=1)
tuned = mastercopy.finetune(load_pretrained=base.checkpoint, task="CB", data_dir="cb", epochs=1)
(row,) = mastercopy.predict(tuned.checkpoint, [{"premise": "so the river rose.", "hypothesis": "a boat."}])
assert base.metrics["loss"] > 0 and 0 <= tuned.metrics["accuracy"] <= 100
assert row["prediction"] in ("entailment", "contradiction", "neutral")
assert sys.path == path and all(sys.modules[name].IS_THE_USERS for name in ("model", "tasks", "utils"))
assert not {"arguments", "commands", "training", "mpu", "ops", "fp16", "train_utils"} & sys.modules.keys()
"""


def run(*command, folder=None):
    environment = os.environ | {"PYTHONPATH": str(QUICK_START)}  # without the checkout
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def use_beside_a_users_own_modules(*demo):
    """From Python, through the command and through a script. It returns the end of what the demo prints."""
    for name in ("utils", "model", "tasks"):
        Path(f"{name}.py").write_text("IS_THE_USERS = True")
    run("env/bin/python", "-c", FROM_PYTHON)
    started = time.monotonic()
    output = run("env/bin/python", *demo, "demo")
    print(f"\n{output[output.index('3. What') :]}in all {time.monotonic() - started:.0f} s")
    assert "mastercopy-demo/checkpoints/finetuned/best" in output
    assert [json.loads(line)["prediction"] in ("python", "english") for line in output.splitlines()[-2:]] == [True] * 2
    assert "they are the masters" in output
    own = "--load-pretrained", "mastercopy-demo/checkpoints/finetuned", "--seq-length", "128"
    run("env/bin/mastercopy", "scripts", "finetune_superglue", "task_cb.sh", *own, "--data-dir", "cb", "--epochs", "1")
    assert "Final evaluation" in Path("logs/finetuned-cb.txt").read_text()
    return output.partition("Final evaluation")[2]


def follow_the_tutorial(commands):
    Path("empty").mkdir()
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    assert [language for language, _ in blocks] == ["sh"] * 5 + ["python"] * 2
    start = f"export PATH={commands}:$PATH HF_MODULES_CACHE={Path('modules').absolute()}\n"
    run("bash", "-euc", start + "".join(code for _, code in blocks[:-2]), folder="empty")
    header, *rows = read_csv("empty/labelled.csv")
    assert header[:4] == ["id", "review", "prediction", "probability"]
    assert [(row[0], row[2]) for row in rows] == [("001", "positive"), ("002", "negative")]
    code = f"import sys; sys.modules['mastercopy'] = None\n{blocks[-2][1]}"
    printed = run("bash", "-euc", f'{start}python -c "$0"', code, folder="empty")
    wanted = [{"label": row[2], "score": pytest.approx(float(row[3]), abs=1e-4)} for row in rows]
    assert ast.literal_eval(printed.splitlines()[-1]) == wanted
    assert run("bash", "-euc", f'{start}python -c "$0"', blocks[-1][1], folder="empty").split()[-2] == "positive"
    shutil.rmtree("empty")  # two gigabytes


def test_the_wheel_adds_one_name_and_trains_from_python_the_command_and_a_script():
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
        "--no-compile",
        "--quiet",
        *Path("dist").iterdir(),
    )
    assert {path.name for path in packages.iterdir() if path.suffix != ".dist-info"} == {"mastercopy"}
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages.absolute()) in run("env/bin/python", "-c", "import mastercopy; print(mastercopy.__file__)")
    use_beside_a_users_own_modules("-c", SHORT_DEMO)


@pytest.mark.long
def test_the_tutorial_gives_the_same_labels_from_predict_and_from_the_export():
    follow_the_tutorial(Path(sys.executable).parent)


@pytest.mark.long
def test_pip_installs_from_git_into_an_empty_environment():
    run(sys.executable, "-m", "venv", "env")
    run(
        "env/bin/pip",
        "install",
        "--quiet",
        "--constraint",
        str(ROOT / "constraints.txt"),
        f"mastercopy[hf] @ git+file://localhost{ROOT}",  # an older pip wants a host
    )
    files = run("env/bin/pip", "show", "--files", "mastercopy").partition("Files:")[2].split()
    assert {file.split("/")[0] for file in files if ".dist-info" not in file} == {"..", "mastercopy"}
    assert "demo" in run("env/bin/mastercopy", "--help")
    ending = use_beside_a_users_own_modules("-m", "mastercopy")
    assert "accuracy 100.0000" in ending
    assert [json.loads(line)["prediction"] for line in ending.splitlines()[-2:]] == ["python", "english"]

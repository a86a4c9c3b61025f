"""`make test-gpu` itself: what it covers, and that it runs wherever the packages come from."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.gpu.__main__ import files_with_gpu_tests
from tests.support.launch import ROOT


def test_it_covers_adapters_overflow_failing_ranks_and_buckets():
    names = {Path(file).stem.removeprefix("test_") for file in files_with_gpu_tests()}
    assert names >= {"tuning_layouts", "overflow", "failing_rank", "buckets", "replicas", "output_loss"}


PROBE = """
import os, subprocess, sys
from tests.gpu.support import on_standin
os.chdir("/")
subprocess.run([sys.executable, "-c", "import xxhash, mastercopy.errors"], check=True)
done = on_standin("-c", "import xxhash")
sys.exit(done.returncode and done.stderr)
"""


def test_ranks_and_the_standin_find_packages_that_come_by_pythonpath():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    packages = [sysconfig.get_path("purelib"), *(each for each in sys.path if each not in ("", str(ROOT)))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.relpath(each, ROOT) for each in packages)}
    command = [Path("bare/bin/python").absolute(), "-c", PROBE]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_an_absent_extra_turns_a_failure_into_a_skip():
    Path("conftest.py").write_text("from tests.gpu.missing_packages import EXTRAS\nEXTRAS.append('absent_extra')\n")
    Path("test_one.py").write_text("import absent_extra\n")
    Path("test_two.py").write_text("def test_it(): import absent_extra\ndef test_typo(): import a_typo\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.missing_packages"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 failed, 2 skipped" in subprocess.run(command, env=environment, capture_output=True, text=True).stdout

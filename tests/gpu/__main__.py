"""`make test-gpu`: the tests of the GPU path and a short benchmark, offline, with whatever is installed.

Arguments go to pytest, and then the benchmark is left out.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

from mastercopy import MastercopyError
from mastercopy.runtime import device
from tests.support.launch import HAS_REAL_GPU, ROOT
from training.hardware import refuse_unusable_gpu, usable_cores

SMALL = "--layers 1 --width 64 --batch-size 2 --seq-length 16 --steps 1 --turns 1"
_GPU_TEST = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bdevice\b")


def files_with_gpu_tests():
    """The other files are not even imported. The main job is left out, as it downloads a model."""
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if path.name != "test_main_job.py")
    return [str(path.relative_to(ROOT)) for path in files if _GPU_TEST.search(path.read_text())]


def _check_the_gpu():
    if not device.has_gpu():
        refuse_unusable_gpu()
        print("There is no GPU, so all runs on the stand-in device, and the speeds mean nothing.", flush=True)
    elif not device.is_ampere_or_later():
        raise MastercopyError("these tests need an Ampere GPU or a later one. Run `mastercopy selftest` on this one.")


def main(arguments):
    try:
        _check_the_gpu()
    except MastercopyError as error:
        sys.exit(f"error: {error}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    count = min(8, max(2, len(usable_cores()) // 2))
    workers = ["--numprocesses", str(count)] if find_spec("xdist") else []
    tests = ["-m", "pytest", "-m", "gpu", "-p", "tests.gpu.missing_packages", *workers, *files_with_gpu_tests()]
    names = ["pretrain", "finetune"] * bool(find_spec("transformers")) + ["deterministic"]
    benchmark = ["-m", "benchmarks", *names, "--no-compile", "--superglue", os.devnull]
    if not HAS_REAL_GPU:
        benchmark = ["-m", "tests.standin", *benchmark, *SMALL.split()]
    commands = [[*tests, *arguments]] if arguments else [tests, benchmark]
    statuses = [subprocess.run([sys.executable, *each], cwd=ROOT).returncode for each in commands]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main(sys.argv[1:])

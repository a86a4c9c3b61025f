"""`make test-gpu`: the tests of the GPU path and a short benchmark, offline, with whatever is installed."""

import os
import subprocess
import sys
from importlib.util import find_spec

from tests.support.launch import HAS_REAL_GPU, ROOT
from training.hardware import usable_cores

SMALL = "--layers 1 --width 64 --batch-size 2 --seq-length 16 --steps 1 --turns 1"


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    count = min(8, max(2, len(usable_cores()) // 2))
    workers = ["--numprocesses", str(count)] if find_spec("xdist") else []
    # Only these hold GPU tests. The others import packages that may be missing.
    paths = ["tests/gpu", "tests/fp16", "tests/kernels", "tests/model", "tests/mastercopy/test_checks.py"]
    paths += ["tests/mastercopy/test_sweep.py"] * bool(find_spec("transformers"))
    tests = ["-m", "pytest", "-m", "gpu", "--ignore", "tests/gpu/test_main_job.py", *workers, *paths]
    names = ["pretrain", "finetune"] * bool(find_spec("transformers")) + ["deterministic"]
    benchmark = ["-m", "benchmarks", *names, "--no-compile", "--superglue", os.devnull]
    if not HAS_REAL_GPU:
        print("There is no GPU, so all runs on the stand-in device, and the speeds mean nothing.", flush=True)
        benchmark = ["-m", "tests.standin", *benchmark, *SMALL.split()]
    statuses = [subprocess.run([sys.executable, *each], cwd=ROOT).returncode for each in (tests, benchmark)]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()

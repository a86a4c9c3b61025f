"""What the tests of the GPU path share. They run on real GPUs where there are any, and otherwise on the stand-in."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from mastercopy.runtime.device import gpu_count, visible_gpus
from tests.support.launch import HAS_REAL_GPU, HIDDEN_GPUS

RANKS = min(2, gpu_count()) if HAS_REAL_GPU else 2
TP = "--model-parallel-size 2"
FP16 = "--fp16 --initial-loss-scale 256"
# Heads of 64, as in real models: FlashAttention takes no odd sizes.
SHAPE = "--tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 128 --num-attention-heads 2"
SHAPE += " --max-position-embeddings 128 --make-vocab-size-divisible-by 1"
TOLERANCES = {"--fp16": 1e-2, "--bf16": 5e-2, "": 1e-3}


def tolerance(flags):
    return next(value for flag, value in TOLERANCES.items() if flag in flags)


def needs(*packages, ranks=1):
    if ranks > RANKS:
        pytest.skip(f"it takes {ranks} GPUs")
    for package in packages:
        if not find_spec(package):
            assert not (package == "triton" and HAS_REAL_GPU), "Triton comes with every CUDA build, and is missing"
            pytest.skip(f"{package} is not installed")


def gpu_ids(count):
    """That many ids for CUDA_VISIBLE_DEVICES, not in their usual order."""
    ids = visible_gpus()[::-1] if HAS_REAL_GPU else list("72410")
    if len(ids) < count:
        pytest.skip(f"it takes {count} GPUs")
    return ids[:count]


def placed(layout, global_batch=4):
    """The number of ranks for a layout, and its flags. On a single GPU, tensor-parallel ranks share it over gloo."""
    if "--zero-stage" in layout:
        needs("deepspeed")
    if TP in layout:
        return 2, f"{layout} --batch-size {global_batch}" + " --distributed-backend gloo" * (RANKS == 1)
    return RANKS, f"{layout} --batch-size {global_batch // RANKS}"


def on_standin(*arguments, launcher=(), timeout=600, **variables):
    """Run `python -m tests.standin` as a user would."""
    environment = {**os.environ, **HIDDEN_GPUS, "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, *launcher, "-m", "tests.standin", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)

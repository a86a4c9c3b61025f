"""Averaging five checkpoints, beside only reading them."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from safetensors import safe_open

import commands
from arguments import PRETRAIN, parse
from benchmarks.harness import Comparison, Contender, Turn, with_extra_memory
from benchmarks.subjects import VOCABULARY, Setup
from model.spec import resolve_model_spec
from train_utils import build_engine
from training.process import init_distributed
from utils import save_checkpoint

_COUNT = 5


def _files() -> list[Path]:
    return sorted(Path("saved").glob("*/*/model*.safetensors"))


def _save_sources(setup: Setup) -> None:
    args = parse(PRETRAIN, [*setup.offline_flags, "--train-data", "-", "--train-iters", "0", "--save", "saved"])
    init_distributed(args)
    model = build_engine(args, resolve_model_spec(args), trains=False).model
    for iteration in range(1, _COUNT + 1):
        for parameter in model.parameters():
            parameter.data.normal_()
        save_checkpoint(iteration, model, None, None, args)


def _read_bytes() -> None:
    buffer = bytearray(1 << 20)
    for path in _files():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _read_and_write_bytes() -> None:
    """Do only what no average can avoid: read all the files, and write and sync as many bytes as one has."""
    _read_bytes()
    Path("mean").mkdir()
    block = os.urandom(1 << 20)
    with Path("mean/file").open("wb") as file:
        for _ in range(sum(path.stat().st_size for path in _files()) // _COUNT >> 20):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def _read_tensors() -> None:
    for path in _files():
        with safe_open(path, framework="pt", backend="pread") as file:
            for name in file.offset_keys():
                file.get_tensor(name)


def _average() -> None:
    commands.main(["average", "saved/glm", "--last", str(_COUNT), "--output", "mean"])


def _turns(setup: Setup, work: Callable[[], None], is_cached: bool) -> Iterator[Turn]:
    if not _files():
        _save_sources(setup)
    while True:
        if is_cached:
            _read_bytes()
        for path in [] if is_cached else _files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        turn = with_extra_memory(work)
        shutil.rmtree("mean", ignore_errors=True)
        os.sync()
        yield turn


def average(setup: Setup) -> Iterator[Comparison]:
    for is_cached in (False, True):
        contenders = [
            Contender("Reading their tensors with safetensors", partial(_turns, setup, _read_tensors, is_cached)),
            Contender("Reading their bytes into one buffer", partial(_turns, setup, _read_bytes, is_cached)),
            Contender("That, then a plain write and fsync", partial(_turns, setup, _read_and_write_bytes, is_cached)),
            Contender("mastercopy average", partial(_turns, setup, _average, is_cached)),
        ]
        place = "in the page cache" if is_cached else "on the disk"
        largest = 4 * VOCABULARY * setup.width >> 20
        title = f"Averaging five checkpoints {place}, the largest tensor {largest} MiB; extra memory"
        yield Comparison(title, None, contenders, 15)

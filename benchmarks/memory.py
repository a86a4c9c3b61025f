"""A benchmark of the peak host memory of whole programs, from start to exit."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.subjects import ENGLISH, Setup

_THIS_CHECKOUT = Path(__file__).parents[1]
_DATA = "--train-data english.txt --cache-dir cache --eval-iters 0 --batch-size 1 --seq-length 32 --overwrite"


def _peak_of(checkout: Path, program: str, flags: list[str]) -> Turn:
    command = [sys.executable, str(Path(__file__).with_name("peak_heap.py")), "peak", str(checkout / program), *flags]
    seconds = timed(partial(subprocess.run, command, check=True))
    return Turn(seconds, memory=int(Path("peak").read_text()))


def _pretraining(checkout: Path, setup: Setup, flags: str) -> Turn:
    Path("english.txt").write_text(ENGLISH, encoding="utf-8")
    return _peak_of(checkout, "pretrain_gpt2.py", [*setup.offline_flags, *f"{_DATA} {flags}".split()])


def _training(setup: Setup, stage: int, checkout: Path) -> Iterator[Turn]:
    while True:
        yield _pretraining(checkout, setup, f"--train-iters 2 --fp16 --initial-loss-scale 1 --zero-stage {stage}")


def _generating(setup: Setup, checkout: Path) -> Iterator[Turn]:
    _pretraining(checkout, setup, "--train-iters 0 --save saved")
    flags = "--load-pretrained saved/glm --fp16 --prompt The --tgt-seq-length 4"
    while True:
        yield _peak_of(checkout, "generate_samples.py", flags.split())


def memory(setup: Setup) -> Iterator[Comparison]:
    stages = range(3) if find_spec("deepspeed") else ()
    jobs = {f"ZeRO-{stage}": partial(_training, setup, stage) for stage in stages}
    jobs["generate"] = partial(_generating, setup)
    contenders = []
    for name, turns in jobs.items():
        contenders.append(Contender(name, partial(turns, _THIS_CHECKOUT)))
        if setup.baseline:
            contenders.append(Contender(f"{name}, baseline", partial(turns, setup.baseline)))
    yield Comparison("fp16 on one rank; the most host memory allocated", None, contenders, 1)

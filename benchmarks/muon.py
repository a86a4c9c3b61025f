"""A benchmark of the time that a small GPT-2 takes to reach a validation loss, with AdamW and with Muon."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.subjects import Setup, pretraining
from training.pretraining import Pretraining

_STEPS = 600
_ADAM_RATES = (1e-3, 2e-3, 4e-3, 8e-3, 16e-3, 32e-3)
_MUON_STEPS = (200, 250, 300, 400)
_FLAGS = """--num-layers 4 --hidden-size 128 --num-attention-heads 4 --max-position-embeddings 128 --seq-length 128
--make-vocab-size-divisible-by 16 --batch-size 16 --split 95,5,0 --eval-iters 25 --warmup 0.1
--hidden-dropout 0 --attention-dropout 0"""


def _runs(setup: Setup, steps: int, flags: str) -> Iterator[Turn]:
    """Time whole runs, each with a schedule of its own length."""
    while True:
        with pretraining(setup, f"{_FLAGS} --train-data {setup.corpus} --train-iters {steps} {flags}") as trainer:
            seconds = sum(timed(trainer.step) for _ in range(steps))
            assert isinstance(trainer.job, Pretraining)
            loss = trainer.job.evaluate(trainer.engine.model, trainer.job.valid)["loss"]
        yield Turn(seconds, note=f"validation loss {loss:.3f}")


def muon(setup: Setup) -> Iterator[Comparison]:
    runs = {f"AdamW at {rate:g}, {_STEPS} steps": (_STEPS, f"--lr {rate}") for rate in _ADAM_RATES}
    runs |= {f"Muon at its default rate, {steps} steps": (steps, "--optimizer muon") for steps in _MUON_STEPS}
    contenders = [Contender(name, partial(_runs, setup, *run)) for name, run in runs.items()]
    yield Comparison("A GPT-2 of 4 layers of 128, on bytes", None, contenders, 1)

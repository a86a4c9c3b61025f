"""Benchmarks of scoring choices, with their shared context run once or again for each."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.subjects import Setup, finetuning
from tasks.choices.task import ChoiceTask
from tasks.evaluation import evaluating
from tasks.task import DEV

_EXAMPLES = {"COPA": 32, "ReCoRD": 2}


def _scoring(setup: Setup, name: str, shared: bool) -> Iterator[Turn]:
    apart = patch("tasks.choices.task.share_context", list)
    with finetuning(setup, name, "--epochs 0") as (trainer, job), evaluating(trainer.engine.model):
        task, count = job.task, _EXAMPLES[name]
        assert isinstance(task, ChoiceTask)
        texts = task.texts[DEV]
        examples = [texts[(2 * index + 1) * len(texts) // (2 * count)] for index in range(count)]
        with nullcontext() if shared else apart:
            score = partial(task.scores, trainer.engine.model, examples)
            scores, note = score().flatten(), f"{len(task.batch(examples)[0].tokens):,} tokens"
            while True:
                yield Turn(timed(score), count, result=scores[scores.isfinite()].tolist(), note=note)


def choices(setup: Setup) -> Iterator[Comparison]:
    for name in _EXAMPLES:
        contenders = [
            Contender("The context again for each choice", partial(_scoring, setup, name, shared=False)),
            Contender("mastercopy", partial(_scoring, setup, name, shared=True)),
        ]
        yield Comparison(f"Evaluating {name}", "examples", contenders)

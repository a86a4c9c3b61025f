"""Running a model over a data set once, with the batches shared among the data-parallel ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

import mpu
from data_utils.batching import PackedBatch
from engines.stop_points import StopPoints
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device
from tasks.metrics import baseline_answer, format_score, merit

Item = TypeVar("Item")
Result = TypeVar("Result")
_stop_points: ContextVar[StopPoints | None] = ContextVar("stop_points", default=None)


@contextmanager
def interruptible(points: StopPoints) -> Iterator[None]:
    """Let evaluations inside the block raise `Interrupted` before a forward pass, if the run must stop."""
    token = _stop_points.set(points)
    try:
        yield
    finally:
        _stop_points.reset(token)


def stop_point() -> None:
    """Raise `Interrupted` if the run must stop. Call this only inside `evaluating` or `score_on_rank_0`."""
    if points := _stop_points.get():
        points.reach()


@contextmanager
def _uneven_work() -> Iterator[None]:
    """Let ranks call `stop_point` unequal numbers of times inside the block, by waiting for all at its end."""
    yield
    if points := _stop_points.get():
        points.wait_for_others()


def score_on_rank_0(score: Callable[[], Result]) -> Result:
    """Run `score` on rank 0 and return its JSON-serialisable result on every rank. It may call `stop_point`."""
    with _uneven_work():
        result: Any = None if ranks.rank() else score()
    return ranks.gather(result)[0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients inside the block."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), _uneven_work():
            yield
    finally:
        model.train(was_training)


def run_model(model: nn.Module, batch: PackedBatch, *more: Any) -> Any:
    """Check for a stop request, then run a forward pass on the device and return the `ModelOutput`."""
    stop_point()
    return model(batch.to(current_device()), *more)


def gather_data_parallel(value: Result) -> list[Result]:
    """All-gather a JSON-serialisable value, and return one entry per data-parallel rank."""
    return ranks.gather(value)[:: mpu.get_model_parallel_world_size()]


def map_batches(
    model: nn.Module, items: Sequence[Item], batch_size: int, process: Callable[[Sequence[Item]], list[Result]]
) -> list[Result]:
    """Run `process` on batches of `items`, split among the data-parallel ranks. Return all results on every rank.

    Results must be JSON-serialisable, and keep the items' order. The batches do not depend on the number of ranks.
    """
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    size = mpu.get_data_parallel_world_size()
    rank = mpu.get_data_parallel_rank()
    with evaluating(model):
        # Under FSDP and ZeRO-3 a forward pass is a collective, so a rank with no batch left reruns the first item.
        rounds = range(rank, len(batches) + rank, size)
        results = [process(batches[index] if index < len(batches) else items[:1]) for index in rounds]
    by_rank = gather_data_parallel(results)
    return [result for index in range(len(batches)) for result in by_rank[index % size][index // size]]


def compare_with_majority(metric: str, scores: Mapping[str, float], majority: Mapping[str, float]) -> None:
    """Warn if the model's `metric` is no better than the baseline of always giving one answer."""
    if metric in majority and merit(metric, scores[metric]) <= merit(metric, majority[metric]):
        baseline = f"{baseline_answer(metric)}: {metric} {format_score(majority[metric])}"
        ranks.warn(f"that is no better than always answering {baseline}.")

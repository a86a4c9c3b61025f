"""Running a model over a data set once, shared among the data-parallel ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from mastercopy import ranks
from mastercopy.device import current_device

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def run(model: nn.Module, batch: PackedBatch) -> Tensor:
    return model(batch.to(current_device())).float()


def from_each_copy(value: Result) -> list[Result]:
    """The JSON value of each data-parallel rank, on every rank."""
    return ranks.gather(value)[:: mpu.get_model_parallel_world_size()]


def map_batches(
    model: nn.Module, items: Sequence[Item], batch_size: int, process: Callable[[Sequence[Item]], list[Result]]
) -> list[Result]:
    """The JSON results of all items, in order, on every rank. The batches are the same under any layout."""
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    copies, own = mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank()
    with evaluating(model):
        # Under ZeRO-3 a forward pass is a collective, so a rank that has run out repeats an item.
        rounds = range(own, len(batches) + own, copies)
        results = [process(batches[index] if index < len(batches) else items[:1]) for index in rounds]
    everyone = from_each_copy(results)
    return [result for index in range(len(batches)) for result in everyone[index % copies][index // copies]]

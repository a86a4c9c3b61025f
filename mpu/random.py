"""The random streams of tensor parallelism, and activation checkpointing that replays them.

PyTorch's default generator is in sync across model-parallel ranks, so that they drop the same
elements of replicated activations. A second stream, for activations that are split, differs by rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
import xxhash
from torch import Tensor

from mastercopy.runtime.device import device_generator
from mpu.groups import get_data_parallel_rank, get_model_parallel_rank
from ops.override import current_override

MODEL_PARALLEL_STREAM = "model-parallel-rng"


def derive_seed(*parts: object) -> int:
    """Hash any values into a seed that is the same in every process."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


class RngTracker:
    """Named states of the device's random generator, as in Megatron's `CudaRNGStatesTracker`."""

    def __init__(self) -> None:
        self._states: dict[str, Tensor] = {}

    def add(self, name: str, seed: int) -> None:
        self._states[name] = torch.Generator(device_generator().device).manual_seed(seed).get_state()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    @contextmanager
    def fork(self, name: str = MODEL_PARALLEL_STREAM) -> Iterator[None]:
        """Draw from the named stream inside the block."""
        if name not in self._states:
            self.add(name, derive_seed(torch.initial_seed(), name, get_model_parallel_rank()))
        generator = device_generator()
        outer = generator.get_state()
        generator.set_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = generator.get_state()
            generator.set_state(outer)


_tracker = RngTracker()


def get_cuda_rng_tracker() -> RngTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed PyTorch's generator and the model-parallel stream, on whichever device is in use."""
    torch.manual_seed(derive_seed(seed, get_data_parallel_rank()))
    _tracker.set_states({})
    _tracker.add(MODEL_PARALLEL_STREAM, derive_seed(seed, get_data_parallel_rank(), get_model_parallel_rank()))


@contextmanager
def _replaying(states: dict[str, Tensor]) -> Iterator[None]:
    present = _tracker.get_states()
    _tracker.set_states(states)
    try:
        yield
    finally:
        _tracker.set_states(present)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Run `function` without saving its activations, and recompute it in the backward pass."""
    if not torch.is_grad_enabled():
        return function(*args)
    states = _tracker.get_states()
    override = current_override()

    def run(_anchor: Tensor, *inputs: Any) -> Any:
        with _replaying(states) if torch.is_grad_enabled() else nullcontext(), override():
            return function(*inputs)

    # ZeRO-3 needs re-entrant checkpointing, which needs an input that requires grad. The empty tensor is that input.
    return torch.utils.checkpoint.checkpoint(run, torch.empty(0, requires_grad=True), *args, use_reentrant=True)

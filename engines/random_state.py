"""Seeding, saving and restoring the random generators of every rank."""

import base64
import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mpu
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, device_generator
from mpu.random import MODEL_PARALLEL_STREAM, derive_seed

FILE_NAME = "rng.json"


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mpu.model_parallel_cuda_manual_seed(seed)


def seed_microbatch(seed: int) -> None:
    """Seed every generator that a forward pass may draw from, in the same way on any data-parallel rank."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would also visit every GPU
    device_generator().manual_seed(seed)
    mpu.get_cuda_rng_tracker().add(MODEL_PARALLEL_STREAM, derive_seed(seed, mpu.get_model_parallel_rank()))


def _layout() -> list[Any]:
    return [ranks.world_size(), mpu.get_model_parallel_world_size(), current_device().type]


def _encode(state: Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _decode(text: str) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def bookmark() -> Callable[[], None]:
    """Return a function that restores the dropout RNGs to their current state."""
    host = torch.get_rng_state()
    device = device_generator().get_state()
    streams = mpu.get_cuda_rng_tracker().get_states()

    def rewind() -> None:
        torch.set_rng_state(host)
        device_generator().set_state(device)
        mpu.get_cuda_rng_tracker().set_states(streams)

    return rewind


def capture() -> bytes:
    """Return the random state of all ranks, as the contents of `FILE_NAME`, on rank 0. Every rank must call this."""
    own = {
        "python": random.getstate(),
        "numpy": [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()],
        "torch": _encode(torch.get_rng_state()),
        "device": _encode(device_generator().get_state()),
        "streams": {name: _encode(state) for name, state in mpu.get_cuda_rng_tracker().get_states().items()},
    }
    return json.dumps({"layout": _layout(), "ranks": ranks.collect(own)}).encode()


def restore(saved: bytes | None, seed: int, iteration: int) -> None:
    """Restore the RNG state from `capture`, which only rank 0 need pass. Every rank must call this.

    If the ranks or the device type have changed, reseed from the iteration.
    """
    content = json.loads(saved) if saved and not ranks.member() else {}
    states: list[Any] = content["ranks"] if content.get("layout") == _layout() else [None] * ranks.world_size()
    own = ranks.exchange(states)[0]
    if own is None:
        seed_everything(derive_seed(seed, iteration))
        return
    version, words, gaussian = own["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(own["numpy"]))
    torch.set_rng_state(_decode(own["torch"]))
    device_generator().set_state(_decode(own["device"]))
    mpu.get_cuda_rng_tracker().set_states({name: _decode(text) for name, text in own["streams"].items()})

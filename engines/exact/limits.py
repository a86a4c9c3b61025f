"""Noticing the few models whose bits no engine can keep the same, such as I-BERT and Reformer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mastercopy.errors import some_of
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime import ranks


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    entries = unwrap(model).state_dict(keep_vars=True)
    return {name: each for name, each in entries.items() if type(each) is Tensor}


@contextmanager
def watching(model: nn.Module, last_seed: Callable[[], int | None]) -> Iterator[None]:
    """Warn if the model changes a buffer or seeds itself inside the block. Every rank must call this."""
    before = {name: each.clone() for name, each in _saved_buffers(model).items()}
    yield
    changed = ranks.union(name for name, each in _saved_buffers(model).items() if not torch.equal(each, before[name]))
    if changed:
        ranks.warn(f"each rank updates its own {some_of(changed)}, so this model's bits depend on the number of ranks.")
    if ranks.all_sum(torch.initial_seed() != last_seed())[0]:
        ranks.warn("this model seeds its own dropout, so its bits differ from run to run even with --deterministic.")

"""Which values of a tensor each rank holds, and which rank reads or writes each file."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mastercopy.checkpoint.split import Split
from mastercopy.runtime import ranks

PIECE_VALUES = 1 << 20  # a piece this small stays in the cache while it is checked, hashed and written
UNCUT = -1  # as a share's `shard`: the rank needs the whole tensor, in one piece

Key = tuple[str, str | None]  # a tensor's name, and a moment such as "exp_avg" or else None for the tensor itself
RangeReader = Callable[[int, Tensor], None]  # fills flat host memory with a tensor's values from an offset on


class Share(NamedTuple):
    """A range of one flattened tensor-parallel shard. A tensor that is not split is its own shard 0."""

    shard: int = 0
    start: int = 0
    length: int = 0


class Holding(NamedTuple):
    """This rank's share of a tensor that is being saved."""

    share: Share
    split: Split | None
    read: Callable[[slice], Tensor]  # returns a range of the share's values


class Target(NamedTuple):
    """This rank's share of a tensor that is being loaded."""

    share: Share
    split: Split | None
    write: Callable[[int, Tensor], None]  # takes an offset in the share and the values from there on, in order
    memory: Tensor | None = None  # the flat share itself, if a value written there needs no other copy


def piece_ranges(length: int) -> list[slice]:
    return [slice(start, min(start + PIECE_VALUES, length)) for start in range(0, length, PIECE_VALUES)]


def spare_piece(dtypes: Iterable[torch.dtype]) -> Tensor:
    """Return bytes enough for a piece of any of these dtypes, so that a rank out of memory can still take its turns."""
    return torch.empty(
        PIECE_VALUES * max((each.itemsize for each in dtypes), default=0), dtype=torch.uint8, device="cpu"
    )


def spread(count: int) -> list[int]:
    """Return a rank for each of `count` files. A few files go to ranks that are far apart, and so to many nodes."""
    size = ranks.world_size()
    return [index % size if count > size else index * size // count for index in range(count)]


def negotiate(shares: Sequence[Share], owners: Sequence[int], decide: Callable[[int, list[Share]], list[Any]]) -> list:
    """Tell each tensor's owner this rank's share of it, and return the owners' answers. Every rank must call this.

    An owner calls `decide(tensor's index, every rank's share)`, which returns a JSON answer for every rank.
    So no rank learns the shares of a tensor that it does not read or write.
    """
    by_owner: list[list[int]] = [[] for _ in range(ranks.world_size())]
    for index, owner in enumerate(owners):
        by_owner[owner].append(index)
    received = ranks.exchange([[shares[index] for index in indices] for indices in by_owner])
    own = by_owner[ranks.member()]
    decisions = [decide(index, [Share(*each[place]) for each in received]) for place, index in enumerate(own)]
    replies = ranks.exchange([[each[rank] for each in decisions] for rank in range(len(by_owner))])
    answers = [iter(each) for each in replies]
    return [next(answers[owner]) for owner in owners]

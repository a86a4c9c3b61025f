"""Parameters that are concatenated into one flat vector, of which each rank holds a slice."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy import ranks
from mastercopy.live.store import Piece, Store
from mastercopy.sources.base import FlatSlice


class Part(NamedTuple):
    """A contiguous range of a flattened parameter, and its position in the vector of the rank that holds it."""

    rank: int
    start: int  # in the parameter
    length: int
    offset: int  # in the rank's vector

    def in_vector(self, vector: Tensor) -> Tensor:
        """Return this range as a view of the rank's flat vector."""
        return vector.detach().view(-1)[self.offset : self.offset + self.length]

    def in_param(self, whole: Tensor) -> Tensor:
        """Return this range of the whole parameter. It is a view if the parameter is contiguous."""
        return whole.detach().reshape(-1)[self.start : self.start + self.length]


class FlatStore(Store):
    """A store for flat, partitioned vectors. Subclasses say which rank holds which part of a parameter."""

    is_collective = True

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        """Return the parts that make up the parameter's master or moment, in order."""
        raise NotImplementedError

    def process_group(self, tensor: Tensor) -> Any:
        """Return the group of ranks that the parameter is partitioned over, or None if each holds it whole."""
        raise NotImplementedError

    def device(self, tensor: Tensor) -> torch.device:
        """Return the device on which the parameter's process group communicates."""
        return tensor.device

    def own_part(self, tensor: Tensor, key: str | None) -> Part:
        """Return this rank's part of the parameter, which has length 0 if the rank holds none."""
        mine = (part for part in self.parts(tensor, key) if part.rank == ranks.rank())
        return next(mine, Part(ranks.rank(), 0, 0, 0))

    def extract(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Tensor:
        whole = torch.empty(self.shape(tensor), dtype=local.dtype, device=self.device(tensor))
        group = self.process_group(tensor)
        for part in self.parts(tensor, key):
            if part.rank == ranks.rank():
                part.in_param(whole).copy_(part.in_vector(local))
            if group is not None:
                dist.broadcast(part.in_param(whole), part.rank, group=group)
        return whole

    def _spans_all_ranks(self, tensor: Tensor) -> bool:
        group = self.process_group(tensor)
        return group is not None and dist.get_world_size(group) == ranks.world_size()

    def flat_slices(self, tensor: Tensor, local: Tensor, key: str | None = None) -> list[FlatSlice]:
        if not self._spans_all_ranks(tensor):
            return []
        return [
            FlatSlice(part.rank, part.length, part.in_vector(local) if part.rank == ranks.rank() else None)
            for part in self.parts(tensor, key)
        ]

    def insert(self, tensor: Tensor, local: Tensor, value: Tensor, key: str | None = None) -> None:
        part = self.own_part(tensor, key)
        part.in_vector(local).copy_(part.in_param(value))

    def piece(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Piece:
        part = self.own_part(tensor, key)
        place = None if self._spans_all_ranks(tensor) else f"{part.length} values from {part.start}"
        return Piece(place, part.in_vector(local))

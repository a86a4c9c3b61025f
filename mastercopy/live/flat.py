"""Parameters that lie end to end in one vector, of which each rank holds a stretch."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy import ranks
from mastercopy.live.store import Piece, Store
from mastercopy.sources.base import Run


class Part(NamedTuple):
    """Consecutive values of a flattened parameter, and where a rank keeps them."""

    rank: int
    start: int  # in the parameter
    length: int
    offset: int  # in the rank's vector

    def within(self, vector: Tensor) -> Tensor:
        return vector.detach().view(-1)[self.offset : self.offset + self.length]

    def of(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1)[self.start : self.start + self.length]


class FlatStore(Store):
    """Subclasses say where the parts lie."""

    is_collective = True

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        """Parts that make up the parameter, in order."""
        raise NotImplementedError

    def process_group(self, tensor: Tensor) -> Any:
        """The ranks that share the parameter, or None if each holds it whole."""
        raise NotImplementedError

    def device(self, tensor: Tensor) -> torch.device:
        """The device on which that group communicates."""
        return tensor.device

    def own_part(self, tensor: Tensor, key: str | None) -> Part:
        mine = (part for part in self.parts(tensor, key) if part.rank == ranks.rank())
        return next(mine, Part(ranks.rank(), 0, 0, 0))

    def extract(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Tensor:
        whole = torch.empty(self.shape(tensor), dtype=held.dtype, device=self.device(tensor))
        group = self.process_group(tensor)
        for part in self.parts(tensor, key):
            if part.rank == ranks.rank():
                part.of(whole).copy_(part.within(held))
            if group is not None:
                dist.broadcast(part.of(whole), part.rank, group=group)
        return whole

    def _spans_all_ranks(self, tensor: Tensor) -> bool:
        group = self.process_group(tensor)
        return group is not None and dist.get_world_size(group) == ranks.world_size()

    def runs(self, tensor: Tensor, held: Tensor, key: str | None = None) -> list[Run]:
        if not self._spans_all_ranks(tensor):
            return []
        return [
            Run(part.rank, part.length, part.within(held) if part.rank == ranks.rank() else None)
            for part in self.parts(tensor, key)
        ]

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor, key: str | None = None) -> None:
        part = self.own_part(tensor, key)
        part.within(held).copy_(part.of(value))

    def piece(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Piece:
        part = self.own_part(tensor, key)
        place = None if self._spans_all_ranks(tensor) else f"{part.length} values from {part.start}"
        return Piece(place, part.within(held))

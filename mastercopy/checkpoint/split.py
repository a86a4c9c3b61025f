"""How a tensor-parallel layer shards a parameter. Each layer declares its own `Split`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Split:
    """An even split of dimension `dim`, of unsharded length `size`, over `ranks` ranks.

    The dimension consists of `stride` blocks, such as query, key and value. Each block is split evenly over the ranks.
    """

    dim: int
    size: int
    ranks: int
    stride: int = 1
    group: Any = None

    @property
    def local_size(self) -> int:
        """Return the length of one rank's shard along `dim`, including padding."""
        return -(-self.size // self.ranks)

    def whole_shape(self, shard_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.size if dim == self.dim else size for dim, size in enumerate(shard_shape))

    def shard_shape(self, whole_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.local_size if dim == self.dim else size for dim, size in enumerate(whole_shape))

    def shard(self, whole: Tensor, rank: int) -> Tensor:
        """Return the shard of `rank`. A size that does not divide evenly is padded with zeros."""
        if self.ranks == 1:
            return whole
        if padding := self.local_size * self.ranks - self.size:
            shape = [padding if dim == self.dim else size for dim, size in enumerate(whole.shape)]
            whole = torch.cat([whole, whole.new_zeros(shape)], self.dim)
        return torch.cat(whole.chunk(self.ranks * self.stride, self.dim)[rank :: self.ranks], self.dim)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        """Return the whole tensor, without padding, from the shards of all ranks."""
        if self.ranks == 1:
            return shards[0]
        blocks = zip(*(shard.chunk(self.stride, self.dim) for shard in shards), strict=True)
        return torch.cat([part for block in blocks for part in block], self.dim).narrow(self.dim, 0, self.size)

    def shard_in_pieces(self, whole: Tensor, rank: int, most: int) -> Iterator[Tensor]:
        """Yield the flattened `shard` in pieces of at most `most` values, without copying all of it at once."""
        if self.dim:
            parts: Any = (self.shard(rows, rank) for rows in whole.split(_rows_in(whole, most)))
        else:
            rows = self.local_size // self.stride
            parts = [whole[(block * self.ranks + rank) * rows :][:rows] for block in range(self.stride)]
            parts.append(whole.new_zeros(self.local_size - sum(map(len, parts)), *whole.shape[1:]))
        return (piece for part in parts for piece in part.contiguous().view(-1).split(most))

    def join_in_pieces(self, shards: Sequence[Tensor], most: int) -> Iterator[Tensor]:
        """Yield the flattened result of `join` in pieces of about `most` values."""
        if self.dim:
            by_rows = zip(*(shard.split(_rows_in(shard, most // self.ranks)) for shard in shards), strict=True)
            yield from (self.join(rows).reshape(-1) for rows in by_rows)
            return
        left = self.size
        for block in zip(*(shard.chunk(self.stride) for shard in shards), strict=True):
            for part in block:
                yield from part[: max(0, left)].reshape(-1).split(most)
                left -= len(part)

    def own_shard(self, whole: Tensor) -> Tensor:
        return whole if self.ranks == 1 else self.shard(whole, dist.get_rank(self.group))

    def gather(self, shard: Tensor) -> Tensor:
        """All-gather the shards into the whole tensor. Every rank of the group must call this."""
        if self.ranks == 1:
            return shard
        shards = [shard.new_empty(shard.shape) for _ in range(self.ranks)]
        dist.all_gather(shards, shard.contiguous(), group=self.group)
        return self.join(shards)


def _rows_in(tensor: Tensor, values: int) -> int:
    """Return how many of the tensor's rows hold about this many values."""
    return max(1, values * len(tensor) // max(1, tensor.numel()))

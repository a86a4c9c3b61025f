"""Buffers that differ among ranks. Rank 0's values go in the model files, and all others in one extra file."""

from collections.abc import Container, Mapping

import safetensors.torch
from torch import Tensor

from mastercopy.checkpoint.source import Source, View
from mastercopy.errors import CheckpointError, Unsupported, some_of
from mastercopy.runtime import ranks

FILE_NAME = "rank_buffers.safetensors"
_MAX_BYTES = 2 << 30


def gather(buffers: Mapping[str, Tensor]) -> bytes:
    """Gather all ranks' `buffers`, and return them as safetensors bytes on rank 0. Every rank must call this."""
    size = sum(value.nbytes for value in buffers.values()) * (ranks.world_size() - 1)
    if size > _MAX_BYTES:
        raise Unsupported(
            f"the ranks hold different values of the buffers {some_of(buffers)}, which take {size / 2**30:.1f} GiB in "
            f"all. A checkpoint holds {_MAX_BYTES >> 30} GiB of those. Make them non-persistent, and save them apart."
        )
    tensors: dict[str, Tensor] = {}
    for name, value in buffers.items():
        tensors |= {f"{rank}/{name}": each for rank, each in enumerate(ranks.gather_on_rank_0(value.cpu())) if rank}
    return safetensors.torch.save(tensors)


class WithOwnBuffers(View):
    """A view of `source` with the buffer values that this rank saved. `own` has those that are not rank 0's.

    If the number of ranks has changed, the `interchangeable` buffers, such as running statistics, take rank 0's
    values. Any other per-rank buffer is an error, or only a warning in a single process.
    """

    def __init__(self, source: Source, interchangeable: Container[str]) -> None:
        super().__init__(source)
        content = source.rank_buffers()
        self.own = {} if content is None else _own_values(content, source, interchangeable)

    def read(self, name: str) -> Tensor:
        return self.own[name] if name in self.own else self.inner.read(name)


def _own_values(content: bytes, source: Source, interchangeable: Container[str]) -> dict[str, Tensor]:
    by_rank: dict[int, dict[str, Tensor]] = {0: {}}
    for key, value in safetensors.torch.load(content).items():
        rank, _, name = key.partition("/")
        by_rank.setdefault(int(rank), {})[name] = value
    if len(by_rank) == ranks.world_size():
        return by_rank[ranks.rank()]
    if names := sorted(name for name in by_rank[1] if name in source.tensors and name not in interchangeable):
        problem = f"each of the {len(by_rank)} ranks that saved {source.location} had its own {some_of(names)}"
        if ranks.world_size() > 1:
            raise CheckpointError(
                f"{problem}, so it loads on {len(by_rank)} ranks. To give rank 0's values to any number of ranks, "
                "load it in one process and save it again."
            )
        ranks.warn(f"{problem}. This process takes rank 0's.")
    return {}

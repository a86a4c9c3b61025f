"""Passing the runs of a partitioned tensor from the ranks that hold them straight to the one that writes them."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy import ranks
from mastercopy.sources.base import Run

_PIECE_VALUES = 1 << 20  # few enough to stay in the cache while they are checked, hashed and written
_PIECES_UNDER_WAY = 48  # from a GPU each is a copy in host memory


class Relay:
    """All ranks go through the same tensors in the same order, and then call `finish`."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._sending: deque[Any] = deque()
        self._messages: Counter[tuple[int, int]] = Counter()
        self._buffers = deque(torch.empty(2, _PIECE_VALUES, dtype=torch.float32, device="cpu"))

    def pieces(self, runs: Sequence[Run], writer: int) -> Iterator[Tensor]:
        """On the writer, the tensor's values in order. A piece lasts until the next is asked for."""
        for run in runs:
            if writer == ranks.rank():
                yield from self._received(run) if run.values is None else run.values.split(_PIECE_VALUES)
            elif run.values is not None:
                self._send(run.values, writer)

    def _route(self, sender: int, writer: int) -> dict[str, Any]:
        self._messages[sender, writer] += 1
        return {"group": ranks.group(self._channel), "tag": self._messages[sender, writer]}

    def _send(self, values: Tensor, writer: int) -> None:
        for piece in values.split(_PIECE_VALUES):
            if len(self._sending) == _PIECES_UNDER_WAY:
                self._sending.popleft().wait()
            self._sending.append(dist.isend(piece.cpu(), writer, **self._route(ranks.rank(), writer)))

    def _received(self, run: Run) -> Iterator[Tensor]:
        def request(start: int) -> tuple[Tensor, Any]:
            self._buffers.rotate()
            piece = self._buffers[0][: run.length - start]
            return piece, dist.irecv(piece, run.rank, **self._route(run.rank, ranks.rank()))

        coming = request(0)
        for start in range(_PIECE_VALUES, run.length + _PIECE_VALUES, _PIECE_VALUES):
            piece, arrival = coming
            arrival.wait()
            if start < run.length:  # the next one travels while this is written
                coming = request(start)
            yield piece

    def finish(self) -> None:
        while self._sending:
            self._sending.popleft().wait()

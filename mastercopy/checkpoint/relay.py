"""Sending the slices of partitioned tensors from the ranks that hold them to the ranks that write them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint.source import FlatSlice
from mastercopy.runtime import ranks

_PIECE_VALUES = 1 << 20  # a piece this small stays in the cache while it is checked, hashed and written


class Relay:
    """Sends tensor slices to the ranks that write them. One thread per writer keeps a slow disk from blocking others.

    All ranks call `start`. Each writer then reads its tensors' `pieces` in the same order, and all call `finish`.
    A GPU collective in between would deadlock: a sender's copy to the host would queue behind it, while the
    collective waits for a writer that waits for that sender.
    """

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._buffers = deque(torch.empty(2, _PIECE_VALUES, dtype=torch.float32, device="cpu"))
        self._filler = torch.zeros(_PIECE_VALUES, dtype=torch.float32, device="cpu")
        self._failures: list[Exception] = []
        self._senders: list[Thread] = []

    def start(self, tensors: Iterable[tuple[Sequence[FlatSlice], int]]) -> None:
        """Start sending this rank's slices. `tensors` holds each tensor's slices and the rank that writes it."""
        outgoing: dict[int, list[Tensor]] = {}
        for slices, writer in tensors:
            if writer != ranks.rank():
                outgoing.setdefault(writer, []).extend(part.values for part in slices if part.values is not None)
        self._senders = [Thread(target=self._send, args=each, daemon=True) for each in outgoing.items()]
        for sender in self._senders:
            sender.start()

    def _send(self, writer: int, slices: Sequence[Tensor]) -> None:
        try:
            for piece in (piece for values in slices for piece in values.split(_PIECE_VALUES)):
                try:
                    dist.send(piece.cpu(), writer, ranks.group(self._channel))
                except Exception as error:  # send zeros so that the writer does not hang; `finish` then raises
                    self._failures.append(error)
                    dist.send(self._filler[: len(piece)], writer, ranks.group(self._channel))
        except Exception as error:
            self._failures.append(error)

    def pieces(self, slices: Sequence[FlatSlice]) -> Iterator[Tensor]:
        """Yield a tensor's values in order, in small pieces. Requesting the next piece may overwrite the last."""
        for part in slices:
            yield from self._received(part) if part.values is None else part.values.split(_PIECE_VALUES)

    def _received(self, part: FlatSlice) -> Iterator[Tensor]:
        """Yield the pieces of another rank's slice, receiving them into two buffers in turn."""

        def request(start: int) -> tuple[Tensor, Any]:
            self._buffers.rotate()
            piece = self._buffers[0][: part.length - start]
            return piece, dist.irecv(piece, part.rank, ranks.group(self._channel))

        pending = request(0)
        for start in range(_PIECE_VALUES, part.length + _PIECE_VALUES, _PIECE_VALUES):
            piece, arrival = pending
            arrival.wait()
            if start < part.length:  # receive the next piece while this one is written
                pending = request(start)
            yield piece

    def finish(self) -> None:
        """Wait until this rank has sent everything, and raise the first error of its sending threads."""
        for sender in self._senders:
            sender.join()
        if self._failures:
            raise self._failures[0]

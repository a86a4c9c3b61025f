"""Saving: bringing each tensor from the ranks that hold its shares to the one rank that writes it.

The writer asks for the shares in pieces, and one thread on each rank answers.
So `--async-save` pauses only to copy what each rank holds.

A layout whose shares are not ranges, such as AutoTP, is gathered a whole tensor at a time instead. No pieces are sent
during a gather: on a GPU, a sender's copy to the host would wait behind the collective, and deadlock.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from threading import Thread
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint import shares
from mastercopy.checkpoint.shares import Holding, Share, negotiate, piece_ranges
from mastercopy.checkpoint.source import TensorInfo
from mastercopy.runtime import device, ranks

_REQUEST, _REPLY = 1, 2  # the tags of messages
_STOP = -1
_REQUESTS_AHEAD = 3


class _Request(NamedTuple):
    holder: int
    tensor: int
    part: slice  # of the holder's share


class Relay:
    """A writer asks for the pieces of its tensors in order, and one thread on each rank answers all writers.

    So a slow disk holds up only its own rank, and no rank needs more than a few buffers.
    Tensors are numbered by their place in `holdings`. Every rank must construct this, and enter `serving`.
    """

    def __init__(self, holdings: Sequence[Holding], infos: Sequence[TensorInfo], writers: Sequence[int]) -> None:
        self._holdings = holdings
        self._infos = infos
        self._requests: dict[int, list[_Request]] = {}  # for each tensor that this rank writes
        self.incomplete: list[int] = []  # the tensors of which some values are on no rank
        self._snapshot: dict[tuple[int, int], Tensor] | None = None
        self._is_needed = negotiate([holding.share for holding in holdings], writers, self._choose_holders)

    def _choose_holders(self, tensor: int, by_rank: list[Share]) -> list[bool]:
        """Plan the requests for a tensor, and return whether each rank gets any. Of replicas, take the nearest."""
        nearest_last = sorted(range(len(by_rank)), key=lambda rank: (rank - ranks.rank()) % len(by_rank), reverse=True)
        holders = {by_rank[rank][:2]: rank for rank in nearest_last if by_rank[rank].length}
        split, shape = self._holdings[tensor].split, self._infos[tensor].shape
        size = math.prod(split.shard_shape(shape) if split else shape)
        requests = self._requests[tensor] = []
        for shard in range(split.ranks if split else 1):
            start = 0
            while (holder := holders.get((shard, start))) is not None:
                requests += [_Request(holder, tensor, part) for part in piece_ranges(by_rank[holder].length)]
                start += by_rank[holder].length
            if start != size:
                self.incomplete.append(tensor)
        chosen = {request.holder for request in requests}
        return [rank in chosen for rank in range(len(by_rank))]

    def take_snapshot(self) -> None:
        """Copy the shares that writers will ask this rank for to the host, where a GPU's are in pinned memory."""
        self._snapshot = {}
        last_by_device = {}
        for tensor, holding in enumerate(self._holdings):
            for part in piece_ranges(holding.share.length) if self._is_needed[tensor] else ():
                piece = holding.read(part)
                last_by_device[piece.device] = piece
                self._snapshot[tensor, part.start] = device.copy_to_host(piece)
        device.synchronize_devices_of(last_by_device.values())

    def _own_piece(self, tensor: int, part: slice) -> Tensor:
        if self._snapshot is not None:
            return self._snapshot.pop((tensor, part.start))
        return self._holdings[tensor].read(part).cpu()

    @contextmanager
    def serving(self, channel: str) -> Iterator[None]:
        """Answer requests until all ranks have left the block, which must run no collective."""
        if ranks.world_size() == 1:
            yield
            return
        self._group = ranks.group(channel)
        failures: list[Exception] = []
        spare = shares.spare_piece(info.dtype for info in self._infos)
        server = Thread(target=device.like_this_thread(self._serve), args=(failures, spare), daemon=True)
        server.start()
        try:
            yield
        except Exception as error:
            failures.append(error)
        ranks.all_sum(0, channel=channel)
        neighbour = (ranks.rank() + 1) % ranks.world_size()  # gloo cannot send to the rank itself
        dist.send(torch.tensor([_STOP] * 3, device="cpu"), neighbour, self._group, _REQUEST)
        server.join()
        if failures:
            raise failures[0]

    def _serve(self, failures: list[Exception], spare: Tensor) -> None:
        request = torch.empty(3, dtype=torch.int64, device="cpu")
        try:
            while True:
                writer = dist.recv(request, None, self._group, _REQUEST)
                tensor, start, stop = request.tolist()
                if tensor == _STOP:
                    return
                try:
                    reply = self._own_piece(tensor, slice(start, stop)).view(torch.uint8)
                except Exception as error:  # send zeros, so that the writer does not hang; `serving` then raises
                    failures.append(error)
                    reply = spare[: (stop - start) * self._infos[tensor].dtype.itemsize].zero_()
                dist.send(reply, writer, self._group, _REPLY)
        except Exception as error:  # another rank has ended
            failures.append(error)

    def pieces(self) -> Generator[tuple[int, Tensor], None, None]:
        """Yield the tensors that this rank writes, as (number, flat piece) in order. A piece's memory is reused."""
        with closing(self._fetch([each for requests in self._requests.values() for each in requests])) as fetched:
            for tensor, requests in self._requests.items():
                pieces: Iterator[Tensor] = islice(fetched, len(requests))
                if self._holdings[tensor].split:
                    pieces = self._joined(tensor, pieces)
                yield from ((tensor, piece) for piece in pieces)

    def _joined(self, tensor: int, pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        split, (shape, dtype) = self._holdings[tensor].split, self._infos[tensor]
        assert split is not None
        shards = torch.empty(split.ranks, *split.shard_shape(shape), dtype=dtype, device="cpu")
        filled = 0
        for piece in pieces:
            shards.view(-1)[filled : filled + len(piece)] = piece
            filled += len(piece)
        # A view would keep this tensor in memory while the next one arrives.
        yield from (piece.clone() for piece in split.join_in_pieces(list(shards), shares.PIECE_VALUES))

    def _fetch(self, requests: list[_Request]) -> Generator[Tensor, None, None]:
        """Yield the piece of each request. The next few are asked for meanwhile."""
        sizes = [(each.part.stop - each.part.start) * self._infos[each.tensor].dtype.itemsize for each in requests]
        remote = deque((each, size) for each, size in zip(requests, sizes, strict=True) if each.holder != ranks.rank())
        largest = max((size for _, size in remote), default=0)
        buffers = deque(torch.empty(largest, dtype=torch.uint8, device="cpu") for _ in range(_REQUESTS_AHEAD + 1))
        pending: deque[tuple[Tensor, list[Any]]] = deque()
        try:
            for request in requests:
                while remote and len(pending) <= _REQUESTS_AHEAD:
                    buffers.rotate()
                    ahead, size = remote.popleft()
                    pending.append((buffers[0][:size], self._ask(ahead, buffers[0][:size])))
                if request.holder == ranks.rank():
                    yield self._own_piece(request.tensor, request.part)
                    continue
                buffer, messages = pending.popleft()
                for message in messages:
                    message.wait()
                yield buffer.view(self._infos[request.tensor].dtype)
        finally:
            for _, messages in pending:  # after an error, the holders must still get rid of their replies
                for message in messages:
                    message.wait()

    def _ask(self, request: _Request, buffer: Tensor) -> list[Any]:
        question = torch.tensor([request.tensor, request.part.start, request.part.stop], device="cpu")
        arrival = dist.irecv(buffer, request.holder, self._group, _REPLY)
        return [dist.isend(question, request.holder, self._group, _REQUEST), arrival]

"""Loading: one rank reads each tensor, and sends every other rank its share."""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from threading import Lock, Thread

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint import shares
from mastercopy.checkpoint.shares import UNCUT, Key, RangeReader, Share, Target, negotiate, piece_ranges
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.checkpoint.tensorfile import flattened
from mastercopy.errors import CheckpointError
from mastercopy.runtime import device, ranks

_HEADER = 3  # the tag of a piece's header. Its values follow with this tag plus 1 plus the tensor's number
_GIVEN_UP = -1  # as a header's length: the reader has failed


def scatter(
    source: Source, targets: Mapping[Key, Target], shapes: Mapping[str, tuple[int, ...]], moments: bool
) -> None:
    """Fill `targets` from `source`, and raise on all ranks if any fails. Every rank must pass the same keys."""
    work = _Scatter(source, targets, shapes)
    with ranks.all_or_fail(), source.streaming(moments):
        work.run()


def _readers(source: Source, keys: list[Key]) -> dict[Key, int]:
    """Choose the rank that reads each tensor, and the order. What the source leaves open is divided by size."""
    wanted = set(keys)
    readers = {key: rank for key, rank in source.readers.items() if key in wanted}
    size = ranks.world_size()
    # Ranks of different nodes come first, since there may be fewer large tensors than ranks.
    lightest = sorted((0, rank % 8, rank) for rank in range(size))
    for key in sorted((key for key in keys if key not in readers), key=lambda key: -source.info(key).nbytes):
        load, place, readers[key] = lightest[0]
        heapq.heapreplace(lightest, (load + source.info(key).nbytes, place, readers[key]))
    return readers


def _messages(values: Tensor) -> list[Tensor]:
    """Return the bytes in which values travel. Only an `UNCUT` tensor needs more than one message."""
    return [values[part].view(torch.uint8) for part in piece_ranges(len(values))]


class _Scatter:
    """The main thread reads and sends, while another receives.

    Ranks that hold the same share form a binary tree, down which each piece is passed on.
    A receiver passes pieces only to higher ranks, so no two wait for each other.
    """

    def __init__(self, source: Source, targets: Mapping[Key, Target], shapes: Mapping[str, tuple[int, ...]]) -> None:
        readers = _readers(source, list(targets))
        self._source = source
        self._shapes = shapes
        self._keys = list(readers)
        self._targets = [targets[key] for key in readers]
        self._roots: dict[int, dict[Share, list[int]]] = {}  # for each tensor read here, the ranks to send each share
        self._children = negotiate([each.share for each in self._targets], list(readers.values()), self._plan_trees)
        self._group = ranks.group(ranks.MAIN) if ranks.world_size() > 1 else None
        self._writing = Lock()
        self._failures: list[Exception] = []

    def _plan_trees(self, tensor: int, by_rank: list[Share]) -> list[list[int]]:
        """Return each rank's children. The reader is in no tree: it keeps its own share as it sends the others."""
        holders: dict[Share, list[int]] = {}
        for rank, share in enumerate(by_rank):
            if share.length:
                holders.setdefault(share, []).extend([] if rank == ranks.member() else [rank])
        self._roots[tensor] = {share: tree[:1] for share, tree in holders.items()}
        children: list[list[int]] = [[] for _ in by_rank]
        for tree in holders.values():
            for place, rank in enumerate(tree):
                children[rank] = tree[2 * place + 1 : 2 * place + 3]
        return children

    def run(self) -> None:
        awaited = sum(target.share.length > 0 for at, target in enumerate(self._targets) if at not in self._roots)
        spare = shares.spare_piece(self._source.info(key).dtype for key in self._keys)
        receiver = Thread(target=device.like_this_thread(self._receive), args=(awaited, spare), daemon=True)
        receiver.start()
        for tensor, roots in self._roots.items():
            unsent = dict(roots)
            try:
                if unsent and not self._failures:
                    self._read_and_send(tensor, unsent)
            except Exception as error:
                self._failures.append(error)
            for root in (root for of_share in unsent.values() for root in of_share):
                self._send(root, tensor, 0, _GIVEN_UP, [])
        ranks.all_sum(0)  # unlike the receiver, this notices a rank that has ended
        receiver.join()
        if self._failures:
            raise self._failures[0]

    def _read_and_send(self, tensor: int, unsent: dict[Share, list[int]]) -> None:
        """Send a tensor's shares, and remove each from `unsent` when it is complete."""
        for shard, pieces in self._shards(tensor, sorted({share.shard for share in unsent})):
            start = 0
            of_shard = [share for share in unsent if share.shard == shard]
            for piece in pieces:
                for share in of_shard:
                    first, end = max(start, share.start), min(start + len(piece), share.start + share.length)
                    if first < end:
                        self._deliver(tensor, share, first - share.start, piece[first - start : end - start])
                    if first < end == share.start + share.length:
                        del unsent[share]
                start += len(piece)
        if unsent:
            name = self._keys[tensor][0]
            raise CheckpointError(f"a rank holds values of {name} outside its shape, {list(self._shapes[name])}.")

    def _shards(self, tensor: int, wanted: list[int]) -> Iterator[tuple[int, Iterable[Tensor]]]:
        """Yield each wanted shard with its flat pieces. The tensor is read whole only if it must be."""
        name, moment = key = self._keys[tensor]
        info = TensorInfo(self._shapes[name], self._source.info(key).dtype)
        split = self._targets[tensor].split
        if wanted == [0] and not split and (read := self._source.range_reader(key, info)):
            yield 0, self._read_in_pieces(tensor, read, math.prod(info.shape))
            return
        whole = self._source.read_moment(name, moment) if moment else self._source.read(name)
        if whole.numel() != math.prod(info.shape):
            stored, shapes = ".".join(filter(None, key)), f"{list(whole.shape)} there and {list(info.shape)}"
            raise CheckpointError(f"{self._source.location} does not fit the model: {stored} is {shapes} here.")
        whole = whole.to(info.dtype).reshape(info.shape)
        for shard in wanted:
            if shard == UNCUT:
                yield shard, [flattened(whole)]
            elif split:
                yield shard, split.shard_in_pieces(whole, shard, shares.PIECE_VALUES)
            else:
                yield shard, flattened(whole).split(shares.PIECE_VALUES)

    def _read_in_pieces(self, tensor: int, read: RangeReader, size: int) -> Iterator[Tensor]:
        own = self._targets[tensor].share
        for start, end in pairwise(min(cut, size) for cut in (0, own.start, own.start + own.length, size)):
            for part in piece_ranges(end - start):
                piece = self._room_for(tensor, start + part.start - own.start, part.stop - part.start)
                read(start + part.start, piece)
                yield piece

    def _room_for(self, tensor: int, offset: int, length: int) -> Tensor:
        """Return host memory for a piece. If it can, this is the piece's place at `offset` in this rank's share."""
        memory, dtype = self._targets[tensor].memory, self._source.info(self._keys[tensor]).dtype
        if memory is not None and memory.is_cpu and memory.dtype == dtype and 0 <= offset <= len(memory) - length:
            return memory[offset : offset + length]
        return torch.empty(length, dtype=dtype, device="cpu")

    def _deliver(self, tensor: int, share: Share, offset: int, values: Tensor) -> None:
        for root in self._roots[tensor][share]:
            self._send(root, tensor, offset, len(values), _messages(values))
        if share == self._targets[tensor].share:
            self._write(tensor, offset, values)

    def _send(self, rank: int, tensor: int, offset: int, length: int, messages: Sequence[Tensor]) -> None:
        dist.send(torch.tensor([tensor, offset, length], device="cpu"), rank, self._group, _HEADER)
        for message in messages:
            dist.send(message, rank, self._group, _HEADER + 1 + tensor)

    def _write(self, tensor: int, offset: int, values: Tensor) -> None:
        try:
            with self._writing:
                self._targets[tensor].write(offset, values)
        except Exception as error:  # the other ranks still need this one to send and receive
            self._failures.append(error)

    def _room_to_receive(
        self, tensor: int, offset: int, length: int, spare: Tensor
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """Return memory for a piece, and its part for each message. The first is None if there is nothing to keep."""
        if length == _GIVEN_UP:
            return None, []
        try:
            values = self._room_for(tensor, offset, length)
            return values, _messages(values)
        except Exception as error:  # the sender must still get rid of its messages
            self._failures.append(error)
            size = self._source.info(self._keys[tensor]).dtype.itemsize
            return None, [spare[: (part.stop - part.start) * size] for part in piece_ranges(length)]

    def _receive(self, awaited: int, spare: Tensor) -> None:
        """Take pieces from any rank, until `awaited` shares are complete or given up."""
        header = torch.empty(3, dtype=torch.int64, device="cpu")
        try:
            while awaited:
                sender = dist.recv(header, None, self._group, _HEADER)
                tensor, offset, length = header.tolist()
                values, messages = self._room_to_receive(tensor, offset, length, spare)
                for message in messages:
                    dist.recv(message, sender, self._group, _HEADER + 1 + tensor)
                for child in self._children[tensor]:
                    self._send(child, tensor, offset, length, messages)
                if values is not None:
                    self._write(tensor, offset, values)
                awaited -= length == _GIVEN_UP or offset + length == self._targets[tensor].share.length
        except Exception as error:  # another rank has ended
            self._failures.append(error)

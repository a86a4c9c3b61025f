"""The weighted mean of checkpoints. Each file is read once, in small pieces that are hashed as they are summed."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.checkpoint.tensorfile import tensor_bytes
from mastercopy.errors import CheckpointError
from mastercopy.live.loading import differences
from mastercopy.storage import manifest
from mastercopy.storage.disk import CHECKSUM

_AVERAGED = {torch.float32: np.float32, torch.float64: np.float64}
_VALUES_AT_ONCE = 1 << 15  # sum this many values at a time, to stay in the CPU's cache
_PIECE_VALUES = 1 << 18
_PIECES_AHEAD = 96


class _HashedFile:
    """Reads a safetensors file and hashes it in the same pass, as long as the reads are sequential."""

    def __init__(self, path: Path, entry: dict[str, Any]) -> None:
        self._path = path
        self._entry = entry
        self._file = path.open("rb", buffering=0)
        self._hash = xxhash.xxh3_128()
        self._hashed = 0
        length = int.from_bytes(self.read_into(bytearray(8), 0), "little")
        header = json.loads(self.read_into(bytearray(length), 8))
        header.pop("__metadata__", None)
        self.offsets = {name: 8 + length + tensor["data_offsets"][0] for name, tensor in header.items()}

    def read_into(self, buffer: Any, offset: int) -> Any:
        count = os.preadv(self._file.fileno(), [buffer], offset)
        if count != memoryview(buffer).nbytes:
            raise CheckpointError(f"{self._path} changed while it was being read. Try again.")
        if offset == self._hashed:
            self._hash.update(buffer)
            self._hashed += count
        return buffer

    def read_ahead(self, offset: int, size: int) -> None:
        if size and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def check(self) -> None:
        """Hash the rest of the file, and raise if its checksum does not match."""
        with self._file:
            size = os.fstat(self._file.fileno()).st_size
            while self._hashed < size:
                self.read_into(bytearray(min(size - self._hashed, 4 << 20)), self._hashed)
        if self._hash.hexdigest() != self._entry.get(CHECKSUM):
            manifest.check_file(self._path, self._entry)
            raise CheckpointError(f"{self._path} changed while it was being read. Try again.")


class Averaged(Source):
    """The weighted mean of checkpoints. Their checksums are verified while reading, instead of on opening.

    Floats are summed in float64 and rounded once. Other buffers, such as counters, come from the last checkpoint.
    """

    is_streamed = True

    def __init__(self, sources: Sequence[NativeCheckpoint], weights: Sequence[float]) -> None:
        super().__init__("the average")
        last = sources[-1]
        for source in sources[:-1]:
            _check_alike(source, last)
        self.tensors = dict(last.tensors)
        self.ties = last.ties
        self.buffers = last.buffers
        self.extra_state = last.extra_state
        self.layer_versions = last.layer_versions
        self.frozen = set.intersection(*(source.frozen for source in sources))
        self.widened = set.union(*(source.widened for source in sources))
        self._sources = sources
        self._weights = [weight / max(weights) for weight in weights]
        self._total_weight = math.fsum(self._weights)
        # Pairs of (checkpoint, normalized weight), leaving out zero weights.
        self.shares = [(each, w / self._total_weight) for each, w in zip(sources, self._weights, strict=True) if w]
        self._computed: dict[str, Callable[[], Tensor]] = {}
        self._files = [
            [_HashedFile(source.folder / name, source.files[name]) for name in source.tensor_files("model")]
            for source in sources
        ]
        self._file_of = [{name: file for file in files for name in file.offsets} for files in self._files]
        self._sums = np.empty((2, _VALUES_AT_ONCE), np.float64)
        self._thread = ThreadPoolExecutor(1, "mastercopy-average")

    def compute(self, name: str, shape: tuple[int, ...], function: Callable[[], Tensor]) -> None:
        """Use `function` to compute the tensor `name`, instead of averaging it."""
        self.tensors[name] = TensorInfo(shape, self.tensors[name].dtype)
        self._computed[name] = function

    def read(self, name: str) -> Tensor:
        return torch.cat([piece.flatten() for _, piece in self.stream([name])]).view(self.tensors[name].shape)

    def stream(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the averaged tensors in pieces. A thread computes the next pieces while the caller writes."""
        ahead: deque[tuple[str, Future[Tensor]]] = deque()
        for name in names:
            if name in self._computed:
                ahead.append((name, self._thread.submit(self._computed[name])))
                continue
            shape, dtype = self.tensors[name]
            size = math.prod(shape)
            for start in range(0, max(size, 1), _PIECE_VALUES) if dtype in _AVERAGED else [0]:
                stop = min(size, start + _PIECE_VALUES)
                for file in (file_of[name] for file_of in self._file_of):
                    file.read_ahead(file.offsets[name] + start * dtype.itemsize, (stop - start) * dtype.itemsize)
                ahead.append((name, self._thread.submit(self._mean, name, start, stop)))
                if len(ahead) > _PIECES_AHEAD:
                    due, mean = ahead.popleft()
                    yield due, mean.result()
        for due, mean in ahead:
            yield due, mean.result()

    def _mean(self, name: str, start: int, stop: int) -> Tensor:
        if self.tensors[name].dtype not in _AVERAGED:
            return self._unaveraged(name)
        mean = np.empty(stop - start, _AVERAGED[self.tensors[name].dtype])
        files = [
            (file_of[name], weight) for file_of, weight in zip(self._file_of, self._weights, strict=True) if weight
        ]
        with np.errstate(all="ignore"):  # the save reports any non-finite tensor by name
            for first in range(0, len(mean), _VALUES_AT_ONCE):
                part = mean[first : first + _VALUES_AT_ONCE]
                total, term = self._sums[:, : len(part)]
                for index, (file, weight) in enumerate(files):
                    values = term if index else total
                    values[:] = file.read_into(part, file.offsets[name] + (start + first) * mean.itemsize)
                    if weight != 1:
                        values *= weight
                    if index:
                        total += term
                total /= self._total_weight
                part[:] = total
        return torch.from_numpy(mean)

    def _unaveraged(self, name: str) -> Tensor:
        *others, last = self._sources
        value = last.read(name)
        for source in [] if name in self.buffers else others:
            if tensor_bytes(source.read(name)) != tensor_bytes(value):
                problem = f"{name} differs between {source.location} and {last.location}"
                raise CheckpointError(f"{problem}, and values of {value.dtype} cannot be averaged.")
        return value

    def check_what_was_read(self) -> None:
        self._thread.shutdown()
        while self._files:
            for file in self._files.pop():
                file.check()


def _check_alike(source: Source, last: Source) -> None:
    problems = differences(last.tensors, source.tensors)
    retyped = [name for name, info in source.tensors.items() if last.tensors.get(name, info).dtype != info.dtype]
    if not problems and retyped:
        problems = f"{retyped[0]} has another dtype"
    if not problems and source.ties != last.ties:
        problems = "its tensors are tied in another way"
    if problems:
        raise CheckpointError(f"{source.location} cannot be averaged with {last.location}: {problems}.")

"""A checkpoint that the ranks read together: one rank reads each file, once, and hashes it on the way."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from mastercopy.checkpoint import rank_buffers, tensorfile
from mastercopy.checkpoint.reading import OwnCheckpoint, check_model_sizes
from mastercopy.checkpoint.shares import Key, RangeReader, spread
from mastercopy.checkpoint.source import TensorInfo
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.location import Location, Url
from mastercopy.storage.stored_file import StoredFile, read_verified

T = TypeVar("T")
_STEMS = ("model", "optimizer")
_OF_EACH_RANK = ("rng.json", rank_buffers.FILE_NAME)  # these grow with the ranks, so they are not broadcast


class StreamedCheckpoint(OwnCheckpoint):
    """A checkpoint in a folder or a bucket. Every rank must construct it.

    Opening checks the small files and all sizes. Damage inside a tensor shows when `streaming` ends, or in `verify`.
    """

    def __init__(self, place: Location, manifest_bytes: bytes | None, with_optimizer: bool = True) -> None:
        super().__init__(place, manifest.decode(manifest_bytes, place / manifest.FILE_NAME), with_optimizer)
        self._own: dict[str, StoredFile] = {}  # the tensor files that this rank reads
        self._other: StoredFile | None = None  # the latest file that was opened to read a tensor out of turn
        self._is_streaming = False
        self._may_read_newer = False  # whether a read could have reached a file that has replaced the listed one
        self._file_readers = {
            file: (rank + offset) % ranks.world_size()
            for offset, stem in enumerate(_STEMS)
            for file, rank in zip(self.tensor_files(stem), spread(len(self.tensor_files(stem))), strict=True)
        }
        self._read_small_files()
        self._read_headers()
        with self.blaming_damage():
            check_model_sizes(self)

    def _read_small_files(self) -> None:
        names = [name for name in self.files if name not in self._file_readers]
        is_first = ranks.member() == 0
        with ranks.all_or_fail():
            self.listed = self.folder.listing() if is_first and self.shared and isinstance(self.folder, Url) else {}
            self._small = {name: self._read_small(name) for name in names if is_first}
        for name in names:
            if name not in _OF_EACH_RANK:
                self._small[name] = ranks.from_rank_0(self._small.get(name, b""))

    def _read_small(self, name: str) -> bytes:
        return self._retried(partial(read_verified, self.folder, name, self.files[name], name in self.shared))

    def _retried(self, check: Callable[[], T]) -> T:
        """Give a file in a bucket a second try, in case it was the transfer that corrupted it."""
        if isinstance(self.folder, Url):
            with suppress(DamagedCheckpoint):
                return check()
        return check()

    def _open(self, name: str) -> StoredFile:
        return StoredFile(self.folder, name, self.files[name], name in self.shared)

    def _read_headers(self) -> None:
        headers = {}
        with ranks.all_or_fail():
            for name in (name for name, rank in self._file_readers.items() if rank == ranks.member()):
                file = self._own[name] = self._open(name)
                try:
                    headers[name] = tensorfile.read_header(file.read, file.size, file.path)
                except CheckpointError:
                    file.verify()
                    raise
        merged = {name: header for of_rank in ranks.collect(headers) for name, header in of_rank.items()}
        merged = json.loads(ranks.from_rank_0(json.dumps(merged).encode()))
        self._places: dict[tuple[str, str], tuple[str, int]] = {}  # (stem, stored name) -> its file and offset
        for stem in _STEMS:
            for name in self.tensor_files(stem):
                offset, entries = merged[name]
                self._layout[name] = tensorfile.infos(entries)
                for stored, info in self._layout[name].items():
                    self._places[stem, stored] = name, offset
                    offset += info.nbytes
                    tensor, _, moment = stored.rpartition(".")
                    self.readers[(stored, None) if stem == "model" else (tensor, moment)] = self._file_readers[name]
        self._list_tensors()

    def _read_stored(self, stem: str, stored: str, info: TensorInfo) -> Tensor:
        tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        self._fill(*self._places[stem, stored], tensor)
        return tensor

    def range_reader(self, key: Key, info: TensorInfo) -> RangeReader | None:
        if self.info(key) != info:
            return None
        name, offset = self._places["optimizer" if key[1] else "model", ".".join(filter(None, key))]
        return lambda start, values: self._fill(name, offset + start * info.dtype.itemsize, values)

    def _fill(self, name: str, offset: int, tensor: Tensor) -> None:
        file = self._own.get(name)
        in_order = self._is_streaming and file is not None
        self._may_read_newer |= file is None or (isinstance(self.folder, Url) and not in_order)
        if file is None:
            if self._other is None or self._other.path != self.folder / name:
                self._other = self._open(name)
            file = self._other
        file.read_into(tensorfile.tensor_bytes(tensor), offset, in_order)

    @contextmanager
    def streaming(self, moments: bool) -> Iterator[None]:
        self._is_streaming = True
        try:
            yield
        finally:
            self._is_streaming = False
        for name in self._own.keys() & self.tensor_files(_STEMS[moments]):
            self._own[name].verify()
        self.check_what_was_read()

    def check_what_was_read(self) -> None:
        """Raise if the checkpoint was replaced, as a tensor that was read out of turn may then be the new one's."""
        if self._may_read_newer and manifest.read_bytes(self.folder) != manifest.encode(self.manifest):
            raise DamagedCheckpoint(f"{self.location} was replaced while it was being loaded. Load it again.")

    def verify(self) -> None:
        with ranks.all_or_fail():
            for file in self._own.values():
                self._retried(file.verify)

    def attachment(self, name: str) -> bytes | None:
        if name not in self.files:
            return None
        return self._small[name] if name in self._small else self._read_small(name)

    def close(self) -> None:
        for file in (*self._own.values(), *filter(None, [self._other])):
            file.close()
        self._own = {}
        self._other = None

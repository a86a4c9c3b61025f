"""Reading a checkpoint's file from a folder or a bucket, and hashing it on the way."""

import io
import os
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.location import Location, Url

_HASHED_AT_ONCE = 1 << 20  # small enough to be still in the cache
_REQUEST_BYTES = 16 << 20
_REQUESTS_AT_ONCE = 4


class StoredFile:
    """One file that a manifest lists. Opening it checks its size, and `verify` its checksum."""

    def __init__(self, folder: Location, name: str, entry: dict[str, Any], is_shared: bool = False) -> None:
        self.path = folder / name
        self._entry = entry
        self._is_shared = is_shared
        self._digest = xxhash.xxh3_128()
        self._hashed = 0  # how many bytes from the start the digest covers
        with manifest.reporting_damage(self.path, is_shared):
            self._file = _Object(folder, name, entry) if isinstance(folder, Url) else _LocalFile(folder / name)
            self.size = self._file.size
            manifest.check_size(self.size, entry)

    def read_into(self, buffer: memoryview, offset: int, in_order: bool = False) -> None:
        """Fill `buffer` from `offset`. With `in_order`, hash on the way, unless later bytes have been hashed."""
        with manifest.reporting_damage(self.path, self._is_shared):
            if not in_order or offset < self._hashed:
                self._file.fill(buffer, offset)
                return
            self._hash_up_to(offset)
            self._read_next(buffer)

    def read(self, count: int) -> bytes:
        """Return the next `count` bytes, and hash them. Nothing is fetched ahead."""
        buffer = memoryview(bytearray(min(count, self.size - self._hashed)))
        with manifest.reporting_damage(self.path, self._is_shared):
            self._file.fill(buffer, self._hashed)
        self._digest.update(buffer)
        self._hashed += len(buffer)
        return buffer.tobytes()

    def _read_next(self, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _HASHED_AT_ONCE):
            part = buffer[start : start + _HASHED_AT_ONCE]
            self._file.fill(part, self._hashed, reads_ahead=True)
            self._digest.update(part)
            self._hashed += len(part)

    def _hash_up_to(self, offset: int) -> None:
        buffer = memoryview(bytearray(min(_HASHED_AT_ONCE, offset - self._hashed)))
        while self._hashed < offset:
            self._read_next(buffer[: offset - self._hashed])

    def verify(self) -> None:
        """Hash the rest of the file, and raise `DamagedCheckpoint` if its checksum is wrong. Then start again."""
        with manifest.reporting_damage(self.path, self._is_shared):
            try:
                self._hash_up_to(self.size)
                manifest.check_digest(self._digest.hexdigest(), self._entry)
            finally:
                self._digest.reset()
                self._hashed = 0

    def close(self) -> None:
        self._file.close()


class _LocalFile:
    """An open file stays readable if another job replaces or prunes its checkpoint."""

    def __init__(self, path: Path) -> None:
        self._handle = io.FileIO(path)
        self.close = weakref.finalize(self, self._handle.close)
        self.size = os.fstat(self._handle.fileno()).st_size
        if hasattr(os, "posix_fadvise"):  # the kernel then reads further ahead
            os.posix_fadvise(self._handle.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def fill(self, buffer: memoryview, offset: int, reads_ahead: bool = False) -> None:
        while len(buffer):
            if not (count := os.preadv(self._handle.fileno(), [buffer], offset)):
                raise manifest.Mismatch("it was cut short while it was being read")
            buffer = buffer[count:]
            offset += count


class _Object:
    """A file in a bucket, which is fetched by ranges and never stored."""

    def __init__(self, folder: Url, name: str, entry: dict[str, Any]) -> None:
        self._urls = objects.places_of(folder, name, entry)
        while (size := self._urls[0].size()) is None:
            del self._urls[0]
            if not self._urls:
                raise FileNotFoundError
        self.size = size
        self._blocks: Iterator[memoryview] = iter(())
        self._block = memoryview(b"")
        self._position: int | None = None  # the offset at which `_block` begins

    def _fetch(self, start: int, stop: int) -> memoryview:
        for url in self._urls:  # an upload that ends meanwhile moves the object to its final name
            if (data := url.read_range(start, stop)) is not None:
                if len(data) != stop - start:
                    raise manifest.Mismatch("it was cut short while it was being read")
                return memoryview(data)
        raise FileNotFoundError

    def _blocks_from(self, offset: int) -> Iterator[memoryview]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "mastercopy-download") as pool:
            pending: deque[Any] = deque()
            for start in range(offset, self.size, _REQUEST_BYTES):
                pending.append(pool.submit(self._fetch, start, min(start + _REQUEST_BYTES, self.size)))
                if len(pending) == _REQUESTS_AT_ONCE:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def fill(self, buffer: memoryview, offset: int, reads_ahead: bool = False) -> None:
        if not reads_ahead:
            for start in range(0, len(buffer), _REQUEST_BYTES):
                part = buffer[start : start + _REQUEST_BYTES]
                part[:] = self._fetch(offset + start, offset + start + len(part))
            return
        if offset != self._position:
            self.close()
            self._blocks = self._blocks_from(offset)
        self._position = None  # until this read has succeeded
        filled = 0
        while filled < len(buffer):
            self._block = self._block or next(self._blocks)
            count = min(len(self._block), len(buffer) - filled)
            buffer[filled : filled + count] = self._block[:count]
            self._block = self._block[count:]
            filled += count
        self._position = offset + filled
        if self._position == self.size:
            self.close()

    def close(self) -> None:
        """Drop what was fetched ahead."""
        self._blocks, self._block, self._position = iter(()), memoryview(b""), None


def read_verified(folder: Location, name: str, entry: dict[str, Any], is_shared: bool = False) -> bytes:
    """Return a small file's bytes. Raise `DamagedCheckpoint` if they do not match the manifest's entry."""
    file = StoredFile(folder, name, entry, is_shared)
    try:
        data = file.read(file.size)
        file.verify()
    finally:
        file.close()
    return data

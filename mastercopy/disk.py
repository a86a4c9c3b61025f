"""Writes that survive a crash, and the checksums that show whether they did."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

CHECKSUM = "xxh3_128"
_WRITE_BACK_BYTES = 32 << 20


class ChecksummedFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._hash = xxhash.xxh3_128()
        self._handed_over = 0

    def __enter__(self) -> "ChecksummedFile":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # if a write has failed, the flush on closing fails too
            self._file.close()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)
        waiting = self._file.tell() - self._handed_over
        if waiting >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This sets the disk to work, which would otherwise begin only at `finish`.
            os.posix_fadvise(self._file.fileno(), self._handed_over, waiting, os.POSIX_FADV_DONTNEED)
            self._handed_over += waiting

    def finish(self) -> dict[str, Any]:
        """Make the file durable, and give its entry for the manifest."""
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
            return {"bytes": self._file.tell(), CHECKSUM: self._hash.hexdigest()}


def write_file(path: Path, data: bytes) -> dict[str, Any]:
    """Write `data` to a file, sync it to disk, and return its entry for the manifest."""
    with ChecksummedFile(path) as file:
        file.write(data)
        return file.finish()


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 22))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """Readers see the old text or the new, never a part."""
    temporary = path.with_name(f".{path.name}.new")
    write_file(temporary, text.encode())
    os.replace(temporary, path)
    sync_folder(path.parent)


def unused_name(folder: Path, stem: str) -> Path:
    number = 1
    while os.path.lexists(folder / f"{stem}-{number}"):
        number += 1
    return folder / f"{stem}-{number}"

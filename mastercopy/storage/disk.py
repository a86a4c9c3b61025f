"""Writes that survive a crash, and checksums to detect damaged files."""

import os
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

CHECKSUM = "xxh3_128"
_WRITE_BACK_BYTES = 2 << 20
_BUFFER_BYTES = 1 << 20  # without a buffer, the system calls for small tensors would take longer than the disk


class ChecksummedFile(AbstractContextManager["ChecksummedFile"]):
    """A new file that computes its checksum as it is written. Use it in a `with` block, and call `finish` last."""

    def __init__(self, path: Path, sync_every: int = 0) -> None:
        """With `sync_every`, call fsync each time that many bytes are written, so that `finish` waits less."""
        self._sync_every = sync_every
        self._synced = 0
        self._file = path.open("wb", buffering=_BUFFER_BYTES)
        self._hash = xxhash.xxh3_128()
        self._written_back = 0

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # if a write has failed, the flush on closing fails too
            self._file.close()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)
        pending = self._file.tell() - self._written_back
        if pending >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Start writing to the disk now, and not only at `finish`.
            os.posix_fadvise(self._file.fileno(), self._written_back, pending, os.POSIX_FADV_DONTNEED)
            self._written_back += pending
        if self._sync_every and self._written_back - self._synced >= self._sync_every:
            os.fsync(self._file.fileno())
            self._synced = self._written_back

    def finish(self) -> dict[str, Any]:
        """Sync the file to disk, close it, and return its size and checksum as an entry for the manifest."""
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
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 22))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


class Stamp(NamedTuple):
    """A file's inode, size and times. Any write changes the stamp, as no tool can set the ctime back."""

    inode: int
    size: int
    mtime: int
    ctime: int

    @staticmethod
    def of(path: Path) -> "Stamp | None":
        try:
            status = path.stat()
        except OSError:
            return None
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_same_data(self, other: "Stamp") -> bool:
        """Return whether the stamps match except for ctime, which adding or removing a hard link changes."""
        return self._replace(ctime=other.ctime) == other


def sync_folder(folder: Path) -> None:
    """Sync a folder's entries to disk, so that files created or renamed in it survive a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str | bytes) -> None:
    """Replace a file's text atomically: readers see the old text or the new, never a part."""
    temporary = path.with_name(f".{path.name}.new")
    write_file(temporary, text.encode() if isinstance(text, str) else text)
    os.replace(temporary, path)
    sync_folder(path.parent)


def unused_name(folder: Path, stem: str) -> Path:
    paths = (folder / f"{stem}-{number}" for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def make_private(folder: Path) -> None:
    """Create a folder that only this user can enter, since it may hold copies of private files."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems have no modes
        folder.chmod(0o700)  # an earlier release may have left the folder public


def check_writable(folder: Path, rank: int) -> None:
    probe = folder / f".probe-{rank}"
    probe.touch()
    probe.unlink()


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mastercopy"

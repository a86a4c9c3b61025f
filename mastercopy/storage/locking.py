"""File locks that allow one writer at a time. The kernel releases an `flock` when its process ends.

The `filelock` package will not do: when NFS renames a deleted lock file, it admits a second holder.
"""

import errno
import fcntl
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit

_TAKEN = (errno.EAGAIN, errno.EACCES)  # SMB may return either
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockHeld(CheckpointError):
    """Another process held a lock for longer than this one would wait."""


def _try_lock(path: Path, warn_without_flock: bool = False) -> BinaryIO | None:
    """Open and lock a file. Return None if another process has the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                file.close()
                if error.errno in _TAKEN:
                    return None
                raise
            if warn_without_flock:
                ranks.warn(f"{path.parent} is on a file system without locks: a second job would go unnoticed.")
            return file  # unlocked, as the file system has no `flock`
        if _is_at(file, path):
            return file
        file.close()  # the last holder removed the file just as it was opened here


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


@contextmanager
def file_lock(path: Path, seconds: float | None = None) -> Iterator[None]:
    """Hold the lock file `path` during the block, and remove it afterwards. Without `flock`, run the block unlocked.

    Wait at most `seconds` for the lock. The default is the timeout of the ranks' collectives.
    """
    deadline = time.monotonic() + (ranks.timeout().total_seconds() if seconds is None else seconds)
    while (file := _try_lock(path)) is None:
        if time.monotonic() >= deadline:
            raise LockHeld(f"another process still holds {path}. End it, or save to another folder.")
        time.sleep(0.02)
    with file, at_sudden_exit(path.unlink):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked data loader would keep the lock


def is_free(path: Path) -> bool:
    """Return whether it is certain that no process holds the lock file `path`."""
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def holder(path: Path) -> str | None:
    """Return the token of the job that holds the `FolderLock` on `path`, or None.

    The token is in a second file, because on SMB a locked file cannot be read.
    """
    try:
        return _holder_file(path).read_text(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None


def _holder_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")


def job_token() -> str:
    """Return a unique token for a lock's holder. The token names the process and host, for error messages."""
    return f"process {os.getpid()} on {socket.gethostname()}, job {secrets.token_hex(4)}"


class FolderLock:
    """An exclusive lock on the folder that contains the lock file `path`. A second job fails at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.token = job_token()

    def __enter__(self) -> "FolderLock":
        self._file = self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, suppress(OSError):
            if holder(self._path) == self.token:
                _holder_file(self._path).unlink()

    def _acquire(self) -> BinaryIO:
        file = _try_lock(self._path, warn_without_flock=True)
        if file is None:
            problem = f"{self._path.parent} is in use by another job ({holder(self._path) or 'unnamed'})"
            raise CheckpointError(f"{problem}. Wait for it, or change --experiment-name.")
        _holder_file(self._path).write_text(self.token)
        return file

    def renew(self) -> None:
        if not _is_at(self._file, self._path):
            lost = self._file
            self._file = self._acquire()
            lost.close()
            ranks.warn(f"{self._path.parent} was removed or moved during the run. The run goes on in a new one.")

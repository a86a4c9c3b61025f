"""Partials: files and folders still being written. They are cleaned up even if their writer is killed."""

import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import xxhash

from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.storage import locking

# Matches two kinds of lock file: a partial file's (with a machine id), and a staging folder's.
_LOCK = re.compile(r"(\..+\.partial-([0-9a-f]{4})[0-9a-f]{8})\.lock|(\..+)\.saving", re.DOTALL)
_IDLE_SECONDS = 3600  # keep another machine's partial until idle this long: its lock may be invisible here
_DOOMED = ".deleting"


def _machine() -> str:
    return xxhash.xxh32_hexdigest(socket.gethostname().encode())[:4]


def delete(path: Path) -> None:
    """Delete a partial file or folder. A folder is renamed first, so its writer cannot publish it half deleted."""
    doomed = path.with_name(path.name + _DOOMED)
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(OSError):
        if not path.is_dir() or path.is_symlink():
            path.unlink()
            return
        os.rename(path, doomed)
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Delete `path` when the block or the process ends, unless it has been renamed."""
    with at_sudden_exit(partial(delete, path)):
        try:
            yield path
        finally:
            delete(path)


@contextmanager
def unique(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `target`. The caller writes there, then renames the result to `target`."""
    delete_abandoned(target.parent)
    path = target.with_name(f".{target.name}.partial-{_machine()}{secrets.token_hex(4)}")
    with locking.file_lock(path.with_name(f"{path.name}.lock")), temporary(path):
        yield path


def delete_abandoned(parent: Path) -> None:
    """Delete the partial files and folders that killed writers left in `parent`, found by their unheld lock files."""
    for lock in parent.glob(".*"):
        if found := _LOCK.fullmatch(lock.name):
            path = parent / (found[1] or f"{found[3]}.partial")
            with suppress(OSError, locking.LockHeld):  # a writer may take the lock just after it was found free
                if locking.is_free(lock) and (found[2] == _machine() or _is_idle(lock, path)):
                    with locking.file_lock(lock, 0):
                        delete(path)


def _is_idle(lock: Path, path: Path) -> bool:
    written = [each.lstat().st_mtime for each in (lock, path, *path.rglob("*")) if os.path.lexists(each)]
    return time.time() - max(written, default=0) > _IDLE_SECONDS

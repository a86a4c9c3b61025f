"""One job at a time in a folder."""

import errno
import fcntl
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mastercopy import ranks
from mastercopy.errors import CheckpointError


@contextmanager
def locked(path: Path) -> Iterator[str]:
    """Hold the lock file `path`, and give the text that it then has. The kernel drops the lock with the process."""
    token = f"process {os.getpid()} on {socket.gethostname()}, job {secrets.token_hex(4)}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise CheckpointError(
                f"{path.parent} is in use by another job ({path.read_text()}). "
                "Wait for it, or change --experiment-name."
            ) from error
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            ranks.warn(f"{path.parent} is on a file system without locks: a second job would go unnoticed.")
        lock.truncate(0)
        lock.write(token)
        lock.flush()
        os.fsync(lock.fileno())
        yield token

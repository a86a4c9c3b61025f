"""Patches for a rank's process, after which the file system behaves as others do."""

import ctypes
import errno
import fcntl
import io
import os
import signal
from pathlib import Path

_CAPABILITY_VERSION = 0x20080522


def obey_permissions():
    """Root reads and writes anything, until it gives its capabilities up."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()) == 0


def write_protect(folder):
    for path in (*Path(folder).iterdir(), Path(folder)):
        path.chmod(path.stat().st_mode & ~0o222)


def kill_before_change(number, inside):
    """SIGKILL the process just before its `number`th change under the folder `inside`."""
    changes = []

    def counting(function):
        def patched(path, *args, **keywords):
            if f"/{inside}/" in os.path.abspath(path):
                changes.append(path)
                if len(changes) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(path, *args, **keywords)

        return patched

    for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, counting(getattr(os, name)))


def like_nfs():
    """A file that is deleted while it is open or mapped stays, as `.nfsN`, and that name cannot be removed."""
    unlink, rename = os.unlink, os.rename

    def is_in_use(path):
        opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return os.path.realpath(path) in opened or f" {os.path.realpath(path)}\n" in Path("/proc/self/maps").read_text()

    def refusing(function):
        def patched(path, *args, **keywords):
            if os.path.basename(path).startswith(".nfs") and is_in_use(path):
                raise OSError(errno.EBUSY, "Device or resource busy", str(path))
            return function(path, *args, **keywords)

        return patched

    def delete(path, **keywords):
        if str(path).endswith(".safetensors") and is_in_use(path):
            return rename(path, Path(path).with_name(f".nfs{os.stat(path).st_ino}"))
        return unlink(path, **keywords)

    os.unlink, os.rename = refusing(delete), refusing(rename)


def like_smb():
    """Locks are mandatory: a locked file cannot be read through any other descriptor."""
    real_open = io.open

    def patched(path, mode="r", *args, **keywords):
        if mode in ("r", "rb") and not isinstance(path, int) and os.path.isfile(path):
            with real_open(path, "rb") as probe:
                try:
                    fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise PermissionError(errno.EACCES, "Permission denied", str(path)) from None
        return real_open(path, mode, *args, **keywords)

    io.open = patched

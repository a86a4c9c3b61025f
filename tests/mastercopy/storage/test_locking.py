"""A lock has one holder, even on NFS."""

import fcntl
from pathlib import Path

from mastercopy.storage import locking


def test_a_lock_file_that_nfs_keeps_after_its_deletion_does_not_count(monkeypatch):
    """NFS renames a deleted file that is still open. `filelock` 4.7 accepts a lock on it, beside one on a new file."""
    path, flock = Path("one.lock"), fcntl.flock

    def after_its_holder_deleted_it(*args):
        monkeypatch.setattr(fcntl, "flock", flock)
        path.rename(".nfs0001")
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", after_its_holder_deleted_it)
    with locking.file_lock(path):
        assert not locking.is_free(path)

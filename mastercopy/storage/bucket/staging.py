"""The local folders in which checkpoints wait to be uploaded, and into which they are downloaded."""

import glob
import os
import secrets
import shutil
import socket
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from mastercopy.errors import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.storage import locking
from mastercopy.storage.disk import default_cache, make_private

VARIABLE = "MASTERCOPY_STAGING_DIR"
REMEDY = f"Free some space, or set {VARIABLE} to another folder."


def root() -> Path:
    return Path(os.environ.get(VARIABLE) or default_cache() / "staging").absolute()


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = ranks.rank_and_host()
        raise MastercopyError(f"{where} cannot write to {root()}: {error.strerror}. {REMEDY}") from error


class Scratch:
    """A private local folder. The ranks of one machine share it if they give the same `name`.

    The folder is deleted once every rank has released it. After a kill, the machine's next `Scratch` deletes it.
    """

    def __init__(self, name: str | None = None) -> None:
        parent = root() / "scratch" / socket.gethostname()
        self.folder = parent / (name or secrets.token_hex(8))
        held = ExitStack()
        held.callback(_delete_abandoned, parent)
        held.enter_context(at_sudden_exit(partial(shutil.rmtree, self.folder)))
        self.release = weakref.finalize(self, held.close)
        with reporting_os_errors():
            held.enter_context(locking.file_lock(parent / f"{self.folder.name}.{ranks.rank()}"))
            make_private(self.folder)
            _delete_abandoned(parent)

    def check_room(self, needed: int, what: object) -> None:
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            problem = f"{what} takes {needed / 2**30:.1f} GiB, and {root()} has {free / 2**30:.1f} free"
            raise MastercopyError(f"{problem}. {REMEDY}")

    def own_share(self, sizes: dict[str, int], what: object) -> list[str]:
        """Check the free disk space, and return the files that this rank downloads. Every rank must call this."""
        with ranks.all_or_fail():
            neighbours = sorted(int(lock.suffix[1:]) for lock in _locks(self.folder))
            self.check_room(sum(sizes.values()), what)
        largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
        return largest_first[neighbours.index(ranks.rank()) :: len(neighbours)]


def scratch_for_each_machine() -> Scratch:
    """Return a scratch folder that the ranks of this machine share. Every rank must call this."""
    name = ranks.run_on_rank_0(lambda: secrets.token_hex(8))
    with ranks.all_or_fail():
        return Scratch(name)


def _locks(folder: Path) -> list[Path]:
    return list(folder.parent.glob(f"{glob.escape(folder.name)}.*"))


def _delete_abandoned(parent: Path) -> None:
    for folder in filter(Path.is_dir, parent.glob("*")):
        locks = _locks(folder)
        if all(map(locking.is_free, locks)):
            shutil.rmtree(folder, ignore_errors=True)
            for lock in locks:
                lock.unlink(missing_ok=True)

"""Opening a run or a checkpoint, and writing one, at a place that may be a folder or a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mastercopy.runs.bucket import RemoteRun
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.store import RunStore
from mastercopy.storage import publishing
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.lease import Lease
from mastercopy.storage.bucket.staging import Scratch
from mastercopy.storage.bucket.url import Location, Url


def run_at(place: Location) -> RunStore:
    return RemoteRun(place) if isinstance(place, Url) else RunFolder(place)


@contextmanager
def new_folder(place: Location) -> Iterator[Path]:
    """Yield a local folder to write in, whose files appear at `place` if the block succeeds."""
    if isinstance(place, Path):
        with publishing.whole_or_absent(place) as folder:
            yield folder
        return
    with Lease(place):
        scratch = Scratch()
        yield scratch.folder
        files = [path.relative_to(scratch.folder).as_posix() for path in scratch.folder.rglob("*") if path.is_file()]
        objects.tidy(place)
        objects.announce(place, files)
        # Other programs take these to mean that the rest is there.
        for name in sorted(files, key=lambda name: name.endswith(("config.json", "iteration.txt"))):
            (place / name).upload(scratch.folder / name)
        (place / objects.UNFINISHED).delete()

"""Opening a run or a checkpoint, and writing one, at a place that may be a folder or a URL."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.checkpoint.saving import Save
from mastercopy.checkpoint.source import Source
from mastercopy.runs.bucket import RemoteRun
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.store import RunStore
from mastercopy.storage import publishing
from mastercopy.storage.bucket import leftovers, objects
from mastercopy.storage.bucket.downloading import DownloadedCheckpoint
from mastercopy.storage.bucket.lease import Lease
from mastercopy.storage.bucket.staging import Scratch
from mastercopy.storage.bucket.uploading import RemoteSave, uploading
from mastercopy.storage.bucket.url import Location, Url


def run_at(place: Location) -> RunStore:
    return RemoteRun(place) if isinstance(place, Url) else RunFolder(place)


def open_native(place: Location, needs_optimizer: bool = True) -> NativeCheckpoint:
    """Open a checkpoint of ours. Every rank must call this.

    Unless it `needs_optimizer`, a remote one's optimizer state is not downloaded.
    """
    return DownloadedCheckpoint(place, needs_optimizer) if isinstance(place, Url) else NativeCheckpoint(place)


def save_to(
    place: Location, source: Source, record: Mapping[str, Any], files: Mapping[str, bytes], with_optimizer: bool = True
) -> None:
    """Write a checkpoint that is no part of a run, and return once it is in place. Every rank must call this."""
    if isinstance(place, Path):
        Save(place.resolve(), source, record, files, with_optimizer).now()
        return
    with uploading(place) as uploads:
        earlier = leftovers.find(uploads.folder)
        RemoteSave(place, source, record, files, with_optimizer, uploads=uploads).now()
        for leftover in earlier:  # as this save replaces what they would have been
            leftover.delete()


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

"""Writing a new folder of plain files, such as an export, to a path or a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mastercopy.storage import atomic_folder
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.lease import Lease
from mastercopy.storage.bucket.staging import Scratch
from mastercopy.storage.location import Location


@contextmanager
def new_folder(place: Location) -> Iterator[Path]:
    """Yield a local folder to write in. Its files appear at `place` if the block succeeds."""
    if isinstance(place, Path):
        with atomic_folder.whole_or_absent(place) as folder:
            yield folder
        return
    with Lease(place):
        scratch = Scratch()
        yield scratch.folder
        files = [path.relative_to(scratch.folder).as_posix() for path in scratch.folder.rglob("*") if path.is_file()]
        objects.tidy(place)
        objects.announce(place, files)
        # Upload config and tracker files last: other programs take them as a sign that the folder is complete.
        for name in sorted(files, key=lambda name: name.endswith(("config.json", "iteration.txt"))):
            (place / name).upload(scratch.folder / name)
        (place / objects.UNFINISHED).delete()

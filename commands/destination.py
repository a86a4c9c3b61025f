"""The folder that a conversion writes."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mastercopy.errors import MastercopyError
from mastercopy.urls import refuse_url


def checked_destination(typed: str, source: str) -> Path:
    refuse_url(typed, "DST")
    destination = Path(typed)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise MastercopyError(f"{destination} exists and is not an empty folder. Name a new one.")
    if destination.resolve().is_relative_to(Path(source).resolve()):
        raise MastercopyError(f"{destination} lies inside the source, {source}. Name a folder outside it.")
    return destination


@contextmanager
def whole_or_absent(destination: Path) -> Iterator[Path]:
    """A folder to write in, which becomes `destination` if the block succeeds."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}-", dir=destination.parent))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        os.rename(scratch / "new", destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)

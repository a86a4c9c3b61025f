"""The folder that a conversion writes."""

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

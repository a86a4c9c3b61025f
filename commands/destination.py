"""Checking the destination folder of `mastercopy import` and `export`."""

from pathlib import Path

from mastercopy.errors import MastercopyError
from mastercopy.urls import refuse_url


def checked_destination(typed: str, source: str) -> Path:
    """Return the destination that the user typed, after checking that it is new or empty and outside `source`."""
    refuse_url(typed, "DST")
    destination = Path(typed)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise MastercopyError(f"{destination} exists and is not an empty folder. Name a new one.")
    if destination.resolve().is_relative_to(Path(source).resolve()):
        raise MastercopyError(f"{destination} is inside the source, {source}. Name a folder outside it.")
    return destination

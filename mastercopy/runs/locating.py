"""Finding the run, or the checkpoint, that a path or a URL refers to."""

import os
from pathlib import Path

from mastercopy.errors import CheckpointError, refuse_url
from mastercopy.runs.bucket import RemoteRun
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.store import RunStore
from mastercopy.storage import atomic_folder, manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.location import Location, Url, briefly


def run_at(place: Location) -> RunStore:
    return RemoteRun(place) if isinstance(place, Url) else RunFolder(place)


def locate(path: str | os.PathLike[str], prefer_best: bool = False) -> Path:
    """Resolve `path` to a checkpoint folder. A run folder resolves to its current checkpoint."""
    refuse_url(path)
    folder = atomic_folder.readable(Path(path))
    if not folder.is_dir():
        problem = "is a file. Give the folder of the checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}.")
    run = RunFolder(folder)
    tag = run.current(prefer_best)
    return folder if tag is None or (folder / manifest.FILE_NAME).exists() else run.folder(tag)


def locate_remote(url: Url, prefer_best: bool = False) -> Url | None:
    """Resolve a checkpoint's or a run's URL to a checkpoint. Return None if there is none in mastercopy's format."""
    with briefly():
        if (url / manifest.FILE_NAME).read() is not None:
            return url
    run = RemoteRun(url)
    try:
        name = run.current(prefer_best)
    except CheckpointError:  # a running job may have moved the tracker since the listing
        run = RemoteRun(url)
        name = run.current(prefer_best)
    tag = run.describe(name) if name else None
    if tag is None:
        return None
    names = objects.contents(url / tag.name)
    # The 2021 GLM codebase writes the same tracker file, so tell the formats apart by their files.
    is_ours = manifest.FILE_NAME in names or not any(name.endswith((".pt", ".bin", ".distcp")) for name in names)
    return url / tag.name if is_ours else None

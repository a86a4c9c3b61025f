"""Putting a checkpoint folder in place, or taking it away, so that a crash at any point leaves it whole or absent."""

import os
import shutil
from pathlib import Path

from mastercopy import manifest
from mastercopy.disk import sync_folder, unused_name
from mastercopy.errors import CheckpointError

_PARTIAL, _PREVIOUS, _RETIRED = "partial", "previous", "retired"


def _aside(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def staging(folder: Path) -> Path:
    return _aside(folder, _PARTIAL)


def readable(folder: Path) -> Path:
    """Where the checkpoint named `folder` is: between the two renames of a replacement, the old one is aside."""
    if folder.exists() or not folder.name:
        return folder
    return _aside(folder, _PREVIOUS) if _aside(folder, _PREVIOUS).is_dir() else folder


def begin(folder: Path) -> None:
    recover(folder)
    if folder.exists() and any(folder.iterdir()) and not manifest.looks_like_ours(folder):
        raise CheckpointError(f"{folder} holds other files than a mastercopy checkpoint. Save to another folder.")
    staging(folder).mkdir(parents=True)


def publish(folder: Path) -> None:
    sync_folder(staging(folder))
    if folder.exists():
        os.rename(folder, _aside(folder, _PREVIOUS))
    os.rename(staging(folder), folder)
    sync_folder(folder.parent)
    recover(folder)


def remove(folder: Path) -> None:
    os.rename(folder, _aside(folder, _RETIRED))
    recover(folder)


def recover(folder: Path) -> None:
    """Finish or undo whatever was under way on `folder`."""
    shutil.rmtree(staging(folder), ignore_errors=True)
    previous, retired = _aside(folder, _PREVIOUS), _aside(folder, _RETIRED)
    if previous.exists():
        os.rename(previous, retired if folder.exists() else folder)
    if retired.is_symlink():  # what it points to is not ours
        retired.unlink()
    elif retired.exists():
        _delete_own_files(retired, folder)


def recover_all(parent: Path) -> None:
    for entry in list(parent.glob(".*.*")):
        name, _, state = entry.name[1:].rpartition(".")
        if name and state in (_PARTIAL, _PREVIOUS, _RETIRED):
            recover(parent / name)


def _delete_own_files(retired: Path, folder: Path) -> None:
    """Delete what the manifest lists. Anything else is someone's, and goes back to where they put it."""
    if (retired / manifest.FILE_NAME).exists():
        try:
            own = [*manifest.read(retired)["files"], manifest.FILE_NAME]
        except CheckpointError:
            os.rename(retired, unused_name(folder.parent, f"damaged-{folder.name}"))
            return
        for name in own:
            (retired / name).unlink(missing_ok=True)
    for entry in list(retired.iterdir()):
        folder.mkdir(exist_ok=True)
        target = folder / entry.name
        os.rename(entry, unused_name(folder, entry.name) if target.exists() else target)
    retired.rmdir()

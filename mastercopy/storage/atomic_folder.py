"""Writing, replacing and deleting a folder atomically, so that a crash at any point leaves it whole or absent."""

import errno
import glob
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mastercopy.errors import CheckpointError, MastercopyError, NewerFormat
from mastercopy.runtime import ranks
from mastercopy.storage import manifest, partials
from mastercopy.storage.disk import sync_folder, unused_name
from mastercopy.storage.draft import Draft
from mastercopy.storage.locking import file_lock

# The suffixes of the hidden `.<name>.<suffix>` entries beside a checkpoint.
_PARTIAL = "partial"  # the staging folder
_PREVIOUS = "previous"  # the old checkpoint, while a new one replaces it
_RETIRED = "retired"  # an old checkpoint that is being deleted
_LOCK = "saving"
_LEFTOVER = re.compile(rf"\.(.+)\.({_PARTIAL}|{_PREVIOUS}|{_LOCK}|{_RETIRED}(?:-[0-9]+)?)", re.DOTALL)
_STILL_OPEN = (".nfs", ".fuse_hidden", ".__smb")  # how network file systems name a deleted file that is still open


def _sibling(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def staging(folder: Path) -> Path:
    """Return the hidden folder in which a checkpoint is written before it is renamed to `folder`."""
    return _sibling(folder, _PARTIAL)


def readable(folder: Path) -> Path:
    """Return the path to read: `folder`, or the old checkpoint's hidden path while it is being replaced."""
    if folder.exists() or not folder.name:
        return folder
    return _sibling(folder, _PREVIOUS) if _sibling(folder, _PREVIOUS).is_dir() else folder


def _rename_into_place(written: Path, folder: Path, replace: bool) -> None:
    """Rename `written` to `folder` durably. Without `replace`, this fails unless `folder` is absent or empty."""
    sync_folder(written)
    if replace and folder.exists():
        os.rename(folder, _sibling(folder, _PREVIOUS))
    os.rename(written, folder)
    sync_folder(folder.parent)


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, renamed to `folder` on success. No file is overwritten, and no lock is waited for."""
    folder = folder.resolve()
    with partials.unique(folder) as written:
        written.mkdir()
        yield written
        _rename_into_place(written, folder, replace=False)


class FolderDraft(Draft):
    """A checkpoint that is written in a hidden folder beside its destination, and published by a rename."""

    place: Path
    is_shared = True
    remedy = "Free some space or fix the folder, then resume."

    def __init__(self, place: Path) -> None:
        self.place = place
        self.folder = staging(place)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.on_rank_0(self._lock_and_create, stack)
            yield

    def _lock_and_create(self, stack: ExitStack) -> None:
        place = self.place
        partials.delete_abandoned(place.parent)
        stack.enter_context(file_lock(_sibling(place, _LOCK)))
        _recover(place)
        if place.exists() and any(place.iterdir()) and not manifest.looks_like_ours(place):
            raise CheckpointError(f"{place} holds other files than a mastercopy checkpoint. Save to another folder.")
        stack.enter_context(partials.temporary(self.folder)).mkdir()

    def publish(self) -> None:
        self.on_rank_0(self._replace_old)
        self.folder = self.place

    def _replace_old(self) -> None:
        if reason := why_protected(self.place):
            raise CheckpointError(f"{self.place} {reason}, and was not replaced. Save to another folder.")
        _rename_into_place(self.folder, self.place, replace=True)
        try:
            _recover(self.place)
        except OSError as error:
            ranks.warn(f"the checkpoint that {self.place} replaced could not be deleted: {error}")

    def on_rank_0(self, step: Callable[..., object], *args: Any) -> None:
        with ranks.all_or_fail(self.channel), self.reporting_os_errors():
            if ranks.rank() == 0:
                step(*args)


def why_protected(folder: Path) -> str | None:
    """Return why the checkpoint in `folder` must not be deleted or replaced, or None if it may be."""
    if not (folder / manifest.FILE_NAME).exists():
        return None
    try:
        content = manifest.read(folder)
        # Ignore shared files: they are hard links, so their permissions are not specific to this checkpoint.
        names = [*(content["files"].keys() - content.get("shared", ())), manifest.FILE_NAME]
    except NewerFormat:
        return "has a newer format"
    except CheckpointError:
        names = []
    # Check the mode bits too, because `os.access` lets root write to anything.
    paths = [path for path in (folder, *(folder / name for name in names)) if path.exists()]
    if not os.access(folder, os.W_OK) or not all(path.stat().st_mode & stat.S_IWUSR for path in paths):
        return "is write-protected"
    return None


def remove(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a crash leaves no partial checkpoint under its name."""
    _retire(folder, folder)
    _recover(folder)


def _retire(old: Path, folder: Path) -> None:
    os.rename(old, unused_name(folder.parent, _sibling(folder, _RETIRED).name))


def _recover(folder: Path) -> None:
    """Finish or undo any interrupted save or deletion of `folder`. Failed deletions are retried on a later call."""
    partials.delete(staging(folder))
    previous = _sibling(folder, _PREVIOUS)
    if previous.exists() and folder.exists():
        _retire(previous, folder)
    elif previous.exists():
        os.rename(previous, folder)
    for retired in sorted(folder.parent.glob(f"{glob.escape(_sibling(folder, _RETIRED).name)}*")):
        try:
            _delete_own_files(retired, folder)
        except (OSError, MastercopyError) as error:
            ranks.warn(f"an old checkpoint is left in {retired}, as it could not be deleted: {error}")


def recover_all(parent: Path) -> None:
    """Finish or undo every interrupted save or deletion of a checkpoint in `parent`."""
    matches = (_LEFTOVER.fullmatch(entry.name) for entry in parent.glob(".*.*"))
    for name in sorted({match[1] for match in matches if match}):
        with file_lock(_sibling(parent / name, _LOCK)):
            _recover(parent / name)


def _delete_own_files(retired: Path, folder: Path) -> None:
    """Delete the files that the manifest in `retired` lists, and move any other files back to `folder`.

    A protected or damaged checkpoint is kept whole, under a visible name.
    """
    if retired.is_symlink():  # the link's target belongs to the user
        retired.unlink()
        return
    if reason := why_protected(retired):
        target = unused_name(folder.parent, f"superseded-{folder.name}") if os.path.lexists(folder) else folder
        os.rename(retired, target)
        ranks.warn(f"an old checkpoint {reason}, and is kept as {target}.")
        return
    if (retired / manifest.FILE_NAME).exists():
        try:
            own = [*manifest.read(retired)["files"], manifest.FILE_NAME]
        except CheckpointError:
            os.rename(retired, unused_name(folder.parent, f"damaged-{folder.name}"))
            return
        for name in own:
            (retired / name).unlink(missing_ok=True)
    for entry in list(retired.iterdir()):
        if not entry.name.startswith(_STILL_OPEN):
            folder.mkdir(exist_ok=True)
            target = folder / entry.name
            os.rename(entry, unused_name(folder, entry.name) if target.exists() else target)
    try:
        retired.rmdir()
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise

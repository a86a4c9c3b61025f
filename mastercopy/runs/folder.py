"""A run whose checkpoints are in a folder of a mounted file system."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mastercopy.checkpoint.frozen_files import Link
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError
from mastercopy.runs.store import RunStore
from mastercopy.runs.tags import BEST, CHECKPOINT_FILES, RunId, Tag, tag_fields
from mastercopy.runtime import ranks
from mastercopy.storage import atomic_folder, locking, manifest, partials
from mastercopy.storage.disk import check_writable, replace_text, sync_folder, unused_name

SHARING_TIMEOUT_SECONDS = 10.0


class RunFolder(RunStore):
    """A run's folder, which every rank must see. Users may copy, rename, link and write-protect its checkpoints."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock_file = self.path / ".lock"
        self._held: locking.FolderLock | None = None  # only rank 0 holds the lock

    def folder(self, tag: str) -> Path:
        return atomic_folder.readable(self.path / tag)

    # Reading

    def entry_names(self) -> set[str]:
        return {BEST, *(entry.name for entry in self.path.glob("*"))} if self.path.is_dir() else set()

    def has_folder(self, name: str) -> bool:
        return self.folder(name).is_dir()

    def has_manifest(self, name: str) -> bool:
        return os.path.lexists(self.folder(name) / manifest.FILE_NAME)

    def read_tag(self, name: str, presumed_iteration: int) -> Tag | None:
        folder = self.folder(name)
        is_link = folder.is_symlink()
        problem = ""
        try:
            if not any(file.endswith(CHECKPOINT_FILES) for file in os.listdir(folder)):
                return None
            status = (folder / manifest.FILE_NAME).stat()
            fields = tag_fields(folder, status.st_ino, status.st_size, status.st_ctime_ns)
            return Tag(name, **{"iteration": presumed_iteration, **fields}, has_manifest=True, is_link=is_link)
        except NotADirectoryError:
            return None
        except DamagedCheckpoint:
            pass
        except MastercopyError as error:
            problem = str(error)
        except OSError as error:
            if is_link and not os.path.exists(folder):
                problem = f"{_broken_link(folder)}. Mount that, or remove the link."
            elif not isinstance(error, FileNotFoundError):
                problem = f"{folder} cannot be read: {error.strerror}. Check its permissions and its disk."
        return Tag(name, presumed_iteration, problem=problem, is_link=is_link) if os.path.lexists(folder) else None

    def read_file(self, name: str) -> bytes | None:
        try:
            with (self.path / name).open("rb") as file:
                return file.read(200)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def why_protected(self, name: str) -> str | None:
        return atomic_folder.why_protected(self.path / name)

    # Changing the run's checkpoints

    def prepare(self, tag: str, run: RunId | None) -> str:
        """Check that the folder still belongs to this job, and return the name under which to save `tag`."""
        try:
            if self._held:
                self._held.renew()
        except OSError as error:
            raise CheckpointError(f"cannot write to {self.path}: {error.strerror}. Fix it, then resume.") from error
        self._refuse_other_run(run)
        self._replace_inner_links()
        return self._free_name(tag, self._holds_other_files)

    def _replace_inner_links(self) -> None:
        """Replace file symlinks between checkpoints with hard links or copies, as their targets may be pruned."""
        root = self.path.resolve()
        for folder in (each for each in root.glob("*") if not (each.name.startswith(".") or each.is_symlink())):
            with suppress(OSError, CheckpointError):  # the folder is protected or damaged, or holds no checkpoint
                for link in [Path(entry) for entry in os.scandir(folder) if entry.is_symlink()]:
                    entry = manifest.read(folder)["files"].get(link.name)
                    if entry and link.resolve().is_relative_to(root):
                        with partials.unique(link) as real:
                            Link(link, link.open("rb"), entry).place(real)
                            real.replace(link)

    def _holds_other_files(self, name: str) -> bool:
        path = self.path / name
        return os.path.lexists(path) and self.describe(name) is None and not (path.is_dir() and not any(path.iterdir()))

    def new_draft(self, name: str) -> atomic_folder.FolderDraft:
        return atomic_folder.FolderDraft(self.path / name)

    def write_file(self, name: str, text: str) -> None:
        replace_text(self.path / name, text)

    def delete_files(self, names: tuple[str, ...]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        sync_folder(self.path)

    def without_link_targets(self, names: list[str]) -> list[str]:
        linked = {os.path.realpath(entry) for entry in self.path.glob("*") if entry.is_symlink()}
        return [name for name in names if os.path.realpath(self.path / name) not in linked]

    def delete_checkpoint(self, name: str) -> None:
        atomic_folder.remove(self.path / name)

    def move_checkpoints(self, names: list[str], stem: str) -> "RunFolder":
        """Move checkpoints to a new `<stem>-N` run folder, keeping links to them valid, and return that folder."""
        target = RunFolder(unused_name(self.path, stem))
        target.path.mkdir()
        moving = {os.path.realpath(self.path / name): name for name in names if not (self.path / name).is_symlink()}
        links = {entry: os.path.realpath(entry) for entry in self.path.glob("*") if entry.is_symlink()}
        for name in names:  # move the latest last, so that a crash midway does not roll the run back
            source = self.path / name
            if source.is_symlink():  # a moved relative link would point elsewhere
                pointed = os.readlink(source)
                (target.path / name).symlink_to(pointed if pointed.rstrip("/") in names else Path("..", pointed))
                source.unlink()
            else:
                _move_folder(source, target.path / name)
        for link, pointed in links.items():  # repoint links, or they would reach the next checkpoint of that name
            if pointed in moving and link.name not in names:
                link.unlink()
                link.symlink_to(Path(target.path.name, moving[pointed]))
        target.track(names[-1])
        return target

    # Locking

    @contextmanager
    def locked(self, resuming: bool = False) -> Iterator[None]:
        """Lock the folder for this job, and check that every rank can see and write it. All ranks must call this."""
        with ExitStack() as stack:
            token = ranks.run_on_rank_0(lambda: self._lock(stack))
            with ranks.all_or_fail():
                self._check_shared(token)
            yield

    def _lock(self, stack: ExitStack) -> str:
        """Take the lock until `stack` closes, clean up after interrupted saves, and return the lock's token."""
        for part in (self.path, *self.path.parents):
            if part.is_symlink() and not os.path.exists(part):
                raise CheckpointError(f"{_broken_link(part)}. Mount that, or choose another --save.")
        try:
            if manifest.looks_like_ours(self.path):
                raise CheckpointError(f"{self.path} is a checkpoint, not a run's folder. Change --experiment-name.")
            self._held = stack.enter_context(locking.FolderLock(self._lock_file))
            stack.callback(setattr, self, "_held", None)
            atomic_folder.recover_all(self.path)
            self._replace_inner_links()
        except OSError as error:
            raise CheckpointError(f"cannot write to {self.path}: {error.strerror}. Choose another --save.") from error
        return self._held.token

    def _check_shared(self, token: str) -> None:
        where = ranks.rank_and_host()
        deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
        while locking.holder(self._lock_file) != token:  # a network file system may lag
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.path} is not shared: {where} does not see what rank 0 wrote there. "
                    "Give --save a folder on a file system that every node mounts."
                )
            time.sleep(0.2)
        try:
            check_writable(self.path, ranks.rank())
        except OSError as error:
            message = f"{where} cannot write to {self.path}: {error.strerror}. Choose another --save."
            raise CheckpointError(message) from error


def _broken_link(link: Path) -> str:
    return f"{link} is a link to {os.readlink(link)}, which is missing"


def _move_folder(source: Path, target: Path) -> None:
    """Move a folder and keep its permissions. A read-only folder is briefly made writable, as the rename requires."""
    mode = source.stat().st_mode
    is_protected = not mode & stat.S_IWUSR
    if is_protected:
        source.chmod(mode | stat.S_IWUSR)
    os.rename(source, target)
    if is_protected:
        target.chmod(mode)

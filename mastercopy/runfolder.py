"""The folder of one run: its tags, the tracker that names the current one, its identity and its lock."""

import codecs
import json
import os
import socket
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from mastercopy import locking, manifest, publishing, ranks
from mastercopy.disk import replace_text, sync_folder, unused_name
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError, refuse_url
from mastercopy.tags import BEST, TAG_NAME, RunId, Tag, read_tag

T = TypeVar("T")
TRACKER = "latest_checkpointed_iteration.txt"
BEST_TRACKER = "best_checkpointed_iteration.txt"
SHARING_TIMEOUT_SECONDS = 10.0
_IDENTITY = ".run.json"


class RunFolder:
    """A run's folder. Each checkpoint is a subfolder, whose name is its tag: an iteration, `best` or `release`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock_file = self.path / ".lock"

    def folder(self, tag: str) -> Path:
        """Return the path from which to read the checkpoint `tag`."""
        return publishing.readable(self.path / tag)

    # Reading

    def describe(self, name: str) -> Tag | None:
        """Describe the subfolder `name`, or return None if it holds no checkpoint."""
        number = self.read_tracker(BEST_TRACKER) if name == BEST else name
        return read_tag(name, self.folder(name), int(number) if number and number.isdecimal() else 0)

    def checkpoints(self) -> list[Tag]:
        """List the checkpoints, oldest first: all that are named like a tag, and this run's own under any name."""
        names = {entry.name for entry in self.path.glob("*") if not entry.name.startswith(".")}
        tags = [tag for name in names | {BEST} if (tag := self.describe(name))] if self.path.is_dir() else []
        run = self.identity()
        tracked = self.tracked()
        has_tracker = self.read_tracker(TRACKER) is not None

        def may_be_own(tag: Tag) -> bool:
            if tag.problem:  # it may be the tracked one, renamed
                return (has_tracker or run is not None) and tracked in (None, tag)
            if tag == tracked:
                return bool(tag.settings) if run is None else tag.belongs_to(run)
            # Only an identity tells a copy of this run's checkpoint from that of an earlier try with the same settings.
            return bool(tag.settings and tag.run) and (tag.run == run if run else has_tracker and not tracked)

        tags = [tag for tag in tags if TAG_NAME.fullmatch(tag.name) or may_be_own(tag)]
        # At one iteration the numbered tag is the latest: `best` is written before it, and a copy is only a copy.
        return sorted(tags, key=lambda tag: (tag.iteration, tag.is_as_saved, tag.name == BEST, tag.name))

    def tags(self) -> list[str]:
        """Return the names of the checkpoints, oldest first."""
        return [tag.name for tag in self.checkpoints()]

    def identity(self) -> RunId | None:
        """Return the id of the run that last saved here, from `.run.json` or else from the tracked checkpoint."""
        if stored := self._stored_identity():
            return stored
        tracked = self.tracked()
        return tracked.run if tracked else None

    def _stored_identity(self) -> RunId | None:
        try:
            return RunId.of(json.loads(self.read_tracker(_IDENTITY) or ""))
        except ValueError:
            return None

    def tracked(self) -> Tag | None:
        """Describe the checkpoint that the tracker file names, or return None if there is none."""
        name = self.read_tracker(TRACKER)
        return self.describe(name) if name and manifest.is_plain_name(name) else None

    def tracked_tag(self, tracker: str = TRACKER) -> str | None:
        """Return the tag in a tracker file, or None if there is no such file. Raise if it names no subfolder."""
        tag = self.read_tracker(tracker)
        if tag is not None and not (manifest.is_plain_name(tag) and self.folder(tag).is_dir()):
            raise CheckpointError(
                f"{self.path / tracker} names {tag[:40]!r}, which is not a checkpoint in that folder. "
                f"Give the path of a tag folder (present: {', '.join(self.tags()) or 'none'})."
            )
        return tag

    def read_tracker(self, name: str) -> str | None:
        """Return the text of a small file in this folder, in UTF-8 or UTF-16, or None if it is missing."""
        try:
            with (self.path / name).open("rb") as file:
                raw = file.read(200)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").strip()

    # Changing

    def prepare(self, tag: str, run: RunId | None) -> str:
        """Check that the folder still belongs to this job, and return the name under which to save `tag`.

        If a folder of that number exists and is not a checkpoint, it may be another job's, so the name gets a leading
        zero.
        """
        try:
            locking.renew(self._lock_file)
        except OSError as error:
            raise CheckpointError(f"cannot write to {self.path}: {error.strerror}. Fix it, then resume.") from error
        if run and self.identity() not in (None, run):
            raise CheckpointError(f"{self.path} now holds another run, so nothing was saved. Change --experiment-name.")
        name = tag
        while tag.isdecimal() and os.path.lexists(self.path / name) and self.describe(name) is None:
            path = self.path / name
            if path.is_dir() and not any(path.iterdir()):
                break
            name = f"0{name}"
        if name != tag:
            taken = self.path / tag
            ranks.warn(f"{taken} is not a checkpoint and is left alone, so that iteration is saved as {name}.")
        return name

    def make_room(self, name: str, run: RunId | None) -> None:
        """Move the checkpoint `name` to `superseded-N`, unless this run saved it there and may replace it."""
        present = self.describe(name)
        if present is None:
            return
        is_ours = present.has_manifest and present.belongs_to(run) and (present.is_as_saved or not name.isdecimal())
        if not is_ours or publishing.why_protected(self.path / name):
            target = self._move([name], "superseded")
            ranks.warn(f"{self.path / name} was in the way of a new checkpoint, and is moved to {target.path}.")

    def track(self, tag: str) -> None:
        """Make `tag` the current checkpoint, and update the run's identity file and the tracker of `best`."""
        described = self.describe(tag)
        if described and described.run and described.run != self._stored_identity():
            replace_text(self.path / _IDENTITY, json.dumps(described.run._asdict()))
        if best := self.describe(BEST):
            replace_text(self.path / BEST_TRACKER, str(best.iteration))
        replace_text(self.path / TRACKER, tag)

    def prune(self, keep: int | None, spare: str) -> None:
        """Delete the run's numbered checkpoints except the last `keep`, and rolling ones that have a successor.

        The checkpoint `spare`, copies, links and the targets of links stay. A failure is only a warning.
        """
        try:
            for name in self._surplus(keep):
                if name != spare:
                    self.remove(name)
        except OSError as error:
            ranks.warn_once(f"{self.path} could not be pruned: {error}")

    def _surplus(self, keep: int | None) -> list[str]:
        run = self.identity()
        ours = [tag for tag in self.checkpoints() if tag.is_as_saved and tag.belongs_to(run)]
        outdated = ours if keep == 0 else ours[:-1]  # all but the newest
        surplus = [tag for tag in outdated if tag.is_rolling]
        permanent = [tag for tag in ours if not tag.is_rolling]
        if keep is not None:
            surplus += permanent[: max(0, len(permanent) - keep)]
        linked = {os.path.realpath(entry) for entry in self.path.glob("*") if entry.is_symlink()}
        return [tag.name for tag in surplus if os.path.realpath(self.path / tag.name) not in linked]

    def remove(self, name: str) -> None:
        """Delete a checkpoint, unless it is protected. A failure is only a warning."""
        folder = self.path / name
        try:
            if reason := publishing.why_protected(folder):
                ranks.warn_once(f"{folder} {reason}, and is not pruned.")
            else:
                publishing.remove(folder)
        except (OSError, MastercopyError) as error:
            ranks.warn_once(f"{folder} could not be pruned: {error}")

    def set_aside(self, tags: list[str], stem: str) -> str:
        """Move tags to a new `<stem>-N` subfolder, which is then a run folder itself, and return its path."""
        target = self._move(tags, stem)
        if BEST in tags:
            (self.path / BEST_TRACKER).unlink(missing_ok=True)
        if remaining := self.tags():
            self.track(remaining[-1])
        else:
            self.forget()
        return str(target.path)

    def forget(self) -> None:
        """Remove the trackers and the identity of a run that has no checkpoint left here."""
        for name in (TRACKER, BEST_TRACKER, _IDENTITY):
            (self.path / name).unlink(missing_ok=True)
        sync_folder(self.path)

    def _move(self, names: list[str], stem: str) -> "RunFolder":
        """Move checkpoints to a new `<stem>-N` run folder, keeping links to them valid, and return that folder."""
        target = RunFolder(unused_name(self.path, stem))
        target.path.mkdir()
        moving = {os.path.realpath(self.path / name): name for name in names if not (self.path / name).is_symlink()}
        links = {entry: os.path.realpath(entry) for entry in self.path.glob("*") if entry.is_symlink()}
        for name in names:  # the latest goes last, so that a crash meanwhile leaves the run where it was
            source = self.path / name
            if source.is_symlink():  # a relative link would point elsewhere from there
                pointed = os.readlink(source)
                (target.path / name).symlink_to(pointed if pointed.rstrip("/") in names else Path("..", pointed))
                source.unlink()
            else:
                _move_folder(source, target.path / name)
        for link, pointed in links.items():  # repoint them, or they would reach the next checkpoint of that name
            if pointed in moving and link.name not in names:
                link.unlink()
                link.symlink_to(Path(target.path.name, moving[pointed]))
        target.track(names[-1])
        return target

    # Locking

    @contextmanager
    def locked(self) -> Iterator[None]:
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
                problem = f"{part} is a link to {os.readlink(part)}, which is missing"
                raise CheckpointError(f"{problem}. Mount that, or choose another --save.")
        try:
            if manifest.looks_like_ours(self.path):
                raise CheckpointError(f"{self.path} is a checkpoint, not a run's folder. Change --experiment-name.")
            lock = stack.enter_context(locking.FolderLock(self._lock_file))
            publishing.recover_all(self.path)
        except OSError as error:
            raise CheckpointError(f"cannot write to {self.path}: {error.strerror}. Choose another --save.") from error
        return lock.token

    def _check_shared(self, token: str) -> None:
        """Check that this rank sees the token that rank 0 wrote, and can write to the folder."""
        where = f"rank {ranks.rank()} on {socket.gethostname()}"
        deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
        while locking.holder(self._lock_file) != token:  # a network file system may lag
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.path} is not shared: {where} does not see what rank 0 wrote there. "
                    "Give --save a folder on a file system that every node mounts."
                )
            time.sleep(0.2)
        probe = self.path / f".probe-{ranks.rank()}"
        try:
            probe.touch()
            probe.unlink()
        except OSError as error:
            message = f"{where} cannot write to {self.path}: {error.strerror}. Choose another --save."
            raise CheckpointError(message) from error


def _move_folder(source: Path, target: Path) -> None:
    """Move a folder and keep its mode. A write-protected one is made writable first, as the rename requires."""
    mode = source.stat().st_mode
    is_protected = not mode & stat.S_IWUSR
    if is_protected:
        source.chmod(mode | stat.S_IWUSR)
    os.rename(source, target)
    if is_protected:
        target.chmod(mode)


def locate(path: str | os.PathLike[str], prefer_best: bool = False) -> Path:
    """Return the checkpoint folder that `path` refers to: itself, or a run folder's current checkpoint.

    With `prefer_best`, a run folder's `best` is taken if it has one.
    """
    refuse_url(path)
    folder = publishing.readable(Path(path))
    if not folder.is_dir():
        problem = "is a file. Give the folder of the checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}.")
    run = RunFolder(folder)
    if prefer_best and (best := run.describe(BEST)):
        if best.is_link and best.problem:
            raise CheckpointError(best.problem)
        return run.folder(BEST)
    tag = run.tracked_tag() or next(reversed(run.tags()), None)
    return folder if tag is None or (folder / manifest.FILE_NAME).exists() else run.folder(tag)


def open_first_whole(
    folders: Iterable[Path], open_one: Callable[[Path], T], on_damage: Callable[[Path, DamagedCheckpoint], None]
) -> tuple[Path, T] | None:
    """Open the first of `folders` that is not damaged, and return it with what `open_one` returned, or None.

    Each damaged folder before it gets a warning and a call of `on_damage`. Any other error is raised, as that
    checkpoint may be whole.
    """
    for folder in folders:
        try:
            return folder, open_one(folder)
        except DamagedCheckpoint as error:
            ranks.warn(f"resuming skips the checkpoint {folder}: {error}")
            on_damage(folder, error)
    return None

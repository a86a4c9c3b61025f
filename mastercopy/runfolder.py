"""The folder of one run: its tags, the tracker that names the current one, and its lock."""

import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mastercopy import manifest, publishing, ranks
from mastercopy.disk import replace_text, sync_folder, unused_name
from mastercopy.errors import CheckpointError
from mastercopy.locking import locked

TRACKER = "latest_checkpointed_iteration.txt"
BEST_TRACKER = "best_checkpointed_iteration.txt"
BEST, RELEASE = "best", "release"
SHARING_TIMEOUT_SECONDS = 10.0
_TAG = re.compile(rf"[0-9]+|{BEST}|{RELEASE}")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def folder(self, tag: str) -> Path:
        return publishing.readable(self.path / tag)

    def tags(self) -> list[str]:
        """Oldest first. At one iteration the numbered tag is the later, as `best` is written before it."""
        names = {entry.name for entry in self.path.glob("*") if _TAG.fullmatch(entry.name) and entry.is_dir()}
        if self.folder(BEST).is_dir():
            names.add(BEST)
        return sorted(names, key=lambda tag: (self.iteration(tag), tag != BEST))

    def iteration(self, tag: str) -> int:
        if tag.isdigit():
            return int(tag)
        noted = self._read_tracker(BEST_TRACKER) if tag == BEST else None
        return int(self._record(tag).get("iteration", noted if noted and noted.isdecimal() else 0))

    def tracked_tag(self, tracker: str = TRACKER) -> str | None:
        tag = self._read_tracker(tracker)
        if tag is not None and not (manifest.is_plain_name(tag) and self.folder(tag).is_dir()):
            raise CheckpointError(
                f"{self.path / tracker} names {tag[:40]!r}, which is not a checkpoint in that folder. "
                f"Give the path of a tag folder (present: {', '.join(self.tags()) or 'none'})."
            )
        return tag

    def _read_tracker(self, name: str) -> str | None:
        try:
            with (self.path / name).open("rb") as file:
                raw = file.read(200)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace").strip()

    def track(self, tag: str) -> None:
        if self.folder(BEST).is_dir():
            replace_text(self.path / BEST_TRACKER, str(self.iteration(BEST)))
        replace_text(self.path / TRACKER, tag)

    def prune(self, keep: int | None, spare: str) -> None:
        """Remove our numbered checkpoints but the last `keep`, and rolling ones that a later one replaces."""
        ours = [tag for tag in self.tags() if tag.isdigit() and (self.path / tag / manifest.FILE_NAME).exists()]
        ours = [tag for tag in ours if not (self.path / tag).is_symlink()]
        surplus = ours[: max(0, len(ours) - keep)] if keep is not None else []
        for tag in ours:
            if tag != spare and (tag in surplus or (tag in ours[-3:-1] and self._record(tag).get("rolling"))):
                publishing.remove(self.path / tag)

    def _record(self, tag: str) -> dict[str, Any]:
        try:
            return manifest.read(self.folder(tag))["record"]
        except CheckpointError:
            return {}

    def set_aside(self, tags: Iterable[str], stem: str) -> str:
        """Move tags to a new `<stem>-N` subfolder, which is then a run folder itself."""
        target = RunFolder(unused_name(self.path, stem))
        target.path.mkdir()
        moving = list(tags)
        for tag in reversed(moving):
            os.rename(self.path / tag, target.path / tag)
        target.track(moving[-1])
        if BEST in moving:
            (self.path / BEST_TRACKER).unlink(missing_ok=True)
        if remaining := self.tags():
            self.track(remaining[-1])
        else:
            (self.path / TRACKER).unlink(missing_ok=True)
        sync_folder(self.path)
        return str(target.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one job, once every rank is known to see it and write to it. All ranks call."""
        with ExitStack() as stack:
            token = ranks.decided_once(lambda: self._lock(stack))
            with ranks.together():
                self._check_shared(token)
            yield

    def _lock(self, stack: ExitStack) -> str:
        try:
            token = stack.enter_context(locked(self.path / ".lock"))
            publishing.recover_all(self.path)
        except OSError as error:
            raise CheckpointError(f"cannot write to {self.path}: {error.strerror}. Choose another --save.") from error
        return token

    def _check_shared(self, token: str) -> None:
        where = f"rank {ranks.rank()} on {socket.gethostname()}"
        deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
        while self._read_tracker(".lock") != token:  # a network file system may lag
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
            raise CheckpointError(
                f"{where} cannot write to {self.path}: {error.strerror}. Choose another --save."
            ) from error


def locate(path: str | os.PathLike[str], prefer_best: bool = False) -> Path:
    """The tag folder that a user means by `path`: itself, or the current one of a run folder."""
    folder = publishing.readable(Path(path))
    if not folder.is_dir():
        problem = "is a file. Give the folder of the checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{path} {problem}.")
    run = RunFolder(folder)
    if prefer_best and run.folder(BEST).is_dir():
        return run.folder(BEST)
    tag = run.tracked_tag() or [None, *run.tags()][-1]
    return folder if tag is None or (folder / manifest.FILE_NAME).exists() else run.folder(tag)

"""Rules shared by folders and buckets: which checkpoints belong to a run, which is current, and which to prune."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.runs.tags import BEST, TAG_NAME, RunId, Tag
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.draft import Draft
from mastercopy.storage.location import Location

TRACKER = "latest_checkpointed_iteration.txt"
BEST_TRACKER = "best_checkpointed_iteration.txt"
_IDENTITY = ".run.json"


class RunStore(ABC):
    """A run's folder or prefix. Each checkpoint is a subfolder, named by its tag: an iteration, `best` or `release`."""

    path: Location
    saves_in_background = False  # whether an upload follows each save

    # Reading

    def describe(self, name: str) -> Tag | None:
        """Describe the subfolder `name`, or return None if it holds no checkpoint."""
        number = self.read_tracker(BEST_TRACKER) if name == BEST else name
        return self.read_tag(name, int(number) if number and number.isdecimal() else 0)

    def checkpoints(self) -> list[Tag]:
        """List the checkpoints, oldest first: every subfolder named like a tag, plus this run's renamed checkpoints."""
        tags = [tag for name in self.entry_names() if not name.startswith(".") and (tag := self.describe(name))]
        run = self.identity()
        tracked = self.tracked()
        has_tracker = self.read_tracker(TRACKER) is not None

        def may_be_own(tag: Tag) -> bool:
            if tag.problem:  # an unreadable folder may be the current checkpoint, renamed
                return (has_tracker or run is not None) and tracked in (None, tag)
            if tag == tracked:
                return bool(tag.settings) if run is None else tag.belongs_to(run)
            # Only the run id can tell this run's checkpoints from an earlier run's with the same settings.
            return bool(tag.settings and tag.run) and (tag.run == run if run else has_tracker and not tracked)

        tags = [tag for tag in tags if TAG_NAME.fullmatch(tag.name) or may_be_own(tag)]
        # Within one iteration, sort copies first, then `best`, then the numbered checkpoint, which is saved last.
        tags.sort(key=lambda tag: (tag.is_as_saved, tag.name == BEST, tag.name))
        # A checkpoint that was saved before its validation comes before all others of that iteration.
        return sorted(tags, key=lambda tag: (tag.iteration, not tag.owes_validation))

    def all_with_manifests(self) -> list[str]:
        """Return the names of all subfolders with a manifest, including damaged checkpoints and those of other runs."""
        return sorted(name for name in self.entry_names() if not name.startswith(".") and self.has_manifest(name))

    def tags(self) -> list[str]:
        return [tag.name for tag in self.checkpoints()]

    def identity(self) -> RunId | None:
        """Return the id of the run that last saved here, from `.run.json` or else from the current checkpoint."""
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
        name = self.read_tracker(TRACKER)
        return self.describe(name) if name and manifest.is_plain_name(name) else None

    def tracked_tag(self, tracker: str = TRACKER) -> str | None:
        """Return the subfolder that a tracker file names, or None without that file. Raise if the name is invalid."""
        tag = self.read_tracker(tracker)
        if tag is not None and not (manifest.is_plain_name(tag) and self.has_folder(tag)):
            raise CheckpointError(
                f"{self.path / tracker} names {tag[:40]!r}, which is not a checkpoint in that folder. "
                f"Give the path of a tag folder (present: {', '.join(self.tags()) or 'none'})."
            )
        return tag

    def current(self, prefer_best: bool = False) -> str | None:
        """Return the name of the checkpoint to load when given the run's path, or None if the run has no checkpoint."""
        if prefer_best and (best := self.describe(BEST)):
            if best.is_link and best.problem:
                raise CheckpointError(best.problem)
            return BEST
        return self.tracked_tag() or next(reversed(self.tags()), None)

    def numbered(self) -> list[Tag]:
        """List the run's own numbered checkpoints, oldest first, without copies and links."""
        run = self.identity()
        return [tag for tag in self.checkpoints() if tag.is_as_saved and tag.belongs_to(run)]

    def read_tracker(self, name: str) -> str | None:
        """Return the text of a small file in this folder, in UTF-8 or UTF-16, or None if it is missing."""
        raw = self.read_file(name)
        if raw is None:
            return None
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").strip()

    # Changing the run's checkpoints

    def _refuse_other_run(self, run: RunId | None) -> None:
        if run and self.identity() not in (None, run):
            raise CheckpointError(f"{self.path} now holds another run, so nothing was saved. Change --experiment-name.")

    def _free_name(self, tag: str, is_taken: Callable[[str], bool]) -> str:
        """Return a free name for `tag`. Add leading zeros while its number names a folder that is not a checkpoint."""
        name = tag
        while tag.isdecimal() and is_taken(name):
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
        if not is_ours or self.why_protected(name):
            target = self.move_checkpoints([name], "superseded")
            ranks.warn(f"{self.path / name} was in the way of a new checkpoint, and is moved to {target.path}.")

    def track(self, tag: str) -> None:
        """Make `tag` the current checkpoint. Also update `.run.json` and the best checkpoint's tracker file."""
        described = self.describe(tag)
        if described and described.run and described.run != self._stored_identity():
            self.write_file(_IDENTITY, json.dumps(described.run._asdict()))
        if best := self.describe(BEST):
            self.write_file(BEST_TRACKER, str(best.iteration))
        self.write_file(TRACKER, tag)

    def prune(self, keep: int | None, spare: str) -> None:
        """Delete all but the last `keep` permanent numbered checkpoints, and any outdated rolling checkpoints.

        The checkpoint `spare`, copies, links and the targets of links stay. A failure is only a warning.
        """
        try:
            for name in self.without_link_targets(self._surplus(keep)):
                if name != spare:
                    self.remove(name)
        except (OSError, MastercopyError) as error:
            ranks.warn_once(f"{self.path} could not be pruned: {error}")

    def _surplus(self, keep: int | None) -> list[str]:
        ours = self.numbered()
        outdated = ours if keep == 0 else ours[:-1]  # all but the newest
        surplus = [tag for tag in outdated if tag.is_rolling]
        permanent = [tag for tag in ours if not tag.is_rolling]
        if keep is not None:
            surplus += permanent[: max(0, len(permanent) - keep)]
        return [tag.name for tag in surplus]

    def remove(self, name: str) -> None:
        try:
            if reason := self.why_protected(name):
                ranks.warn_once(f"{self.path / name} {reason}, and is not pruned.")
            else:
                self.delete_checkpoint(name)
        except (OSError, MastercopyError) as error:
            ranks.warn_once(f"{self.path / name} could not be pruned: {error}")

    def set_aside(self, tags: list[str], stem: str) -> str:
        """Move the checkpoints `tags` to a new run folder, `<stem>-N`, inside this run. Return its path."""
        target = self.move_checkpoints(tags, stem)
        if BEST in tags:
            self.delete_files((BEST_TRACKER,))
        if remaining := self.tags():
            self.track(remaining[-1])
        else:
            self.forget()
        return str(target.path)

    def forget(self) -> None:
        self.delete_files((TRACKER, BEST_TRACKER, _IDENTITY))

    # Saving. Every rank must call these, except `prepare` and `has_failed`.

    @abstractmethod
    def locked(self, resuming: bool = False) -> AbstractContextManager[None]:
        """Keep other jobs out, and check that the ranks can save here. Clean up after interrupted saves.

        When `resuming`, first upload any checkpoint that an earlier job wrote but did not upload.
        """

    @abstractmethod
    def prepare(self, tag: str, run: RunId | None) -> str:
        """Return the name under which to save `tag`."""

    @abstractmethod
    def new_draft(self, name: str) -> Draft:
        """Return the draft in which to write the checkpoint `name`."""

    def begin(self, continued: OwnCheckpoint | None) -> None:  # noqa: B027
        """Hook for the start of training. `continued` is the checkpoint in this store that the run resumes, if any."""

    def has_failed(self) -> bool:
        return False

    def wait(self) -> None:  # noqa: B027
        """Wait until every saved checkpoint has been uploaded, and raise if an upload failed."""

    # Storage operations, implemented separately for folders and buckets

    @abstractmethod
    def folder(self, tag: str) -> Location:
        """Return the path or URL from which to read the checkpoint `tag`."""

    @abstractmethod
    def entry_names(self) -> set[str]:
        """Return the names of the run's entries that could be checkpoints."""

    def has_folder(self, name: str) -> bool:
        return name in self.entry_names()

    @abstractmethod
    def has_manifest(self, name: str) -> bool: ...

    @abstractmethod
    def read_tag(self, name: str, presumed_iteration: int) -> Tag | None: ...

    @abstractmethod
    def read_file(self, name: str) -> bytes | None: ...

    @abstractmethod
    def write_file(self, name: str, text: str) -> None:
        """Replace a small file atomically."""

    @abstractmethod
    def delete_files(self, names: tuple[str, ...]) -> None:
        """Delete the named small files, ignoring any that are missing."""

    def why_protected(self, name: str) -> str | None:
        return None

    def without_link_targets(self, names: list[str]) -> list[str]:
        return names

    @abstractmethod
    def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint, so that a crash leaves it whole or absent."""

    @abstractmethod
    def move_checkpoints(self, names: list[str], stem: str) -> "RunStore":
        """Move checkpoints to a new `<stem>-N` run folder, and return its store."""

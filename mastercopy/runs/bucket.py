"""A run whose checkpoints are under a URL.

The bucket holds a run folder's files, and not objects named by their content, so any tool can copy or delete one
checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count

import xxhash

from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.errors import Archived, CheckpointError, DamagedCheckpoint, MastercopyError
from mastercopy.runs.store import BEST_TRACKER, TRACKER, RunStore
from mastercopy.runs.tags import BEST, CHECKPOINT_FILES, RunId, Tag, tag_fields
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.bucket import lease, objects
from mastercopy.storage.bucket.uploading import BucketDraft, Leftover, Uploads, find_leftovers, uploading
from mastercopy.storage.location import Listed, Url

_REMEDY = "Mend that, and --resume uploads it and goes on, unless another job has continued the run."


class RemoteRun(RunStore):
    """A run stored under a bucket prefix. The prefix is listed when first needed, and again before each upload."""

    path: Url
    saves_in_background = True

    def __init__(self, url: Url) -> None:
        self.path = url
        self._uploads: Uploads | None = None
        self._small_files: dict[str, bytes | None] = {}  # files read or written since the listing
        self._kept: list[Leftover] = []  # earlier jobs' local checkpoints that this job does not resume
        self._taken: set[str] = set()  # numbered subfolders that hold something other than a checkpoint
        # Maps (tag, version of its manifest) to the error that fetching the manifest raised.
        self._unreadable: dict[tuple[str, Listed | None], MastercopyError] = {}

    def folder(self, tag: str) -> Url:
        return self.path / tag

    # Reading

    @cached_property
    def _listing(self) -> dict[str, dict[str, Listed]]:
        """Map each subfolder's name to its objects. The key "" holds the objects directly under the prefix."""
        folders: dict[str, dict[str, Listed]] = {"": {}}
        for name, listed in self.path.listing().items():
            folder, inside = name.split("/", 1) if "/" in name else ("", name)
            folders.setdefault(folder, {})[inside] = listed
        return folders

    def _look_again(self) -> None:
        vars(self).pop("_listing", None)
        self._small_files.clear()

    def entry_names(self) -> set[str]:
        return self._listing.keys() - {""}

    def has_manifest(self, name: str) -> bool:
        return manifest.FILE_NAME in self._listing[name]

    def read_file(self, name: str) -> bytes | None:
        if name not in self._small_files:
            self._small_files[name] = (self.path / name).read() if name in self._listing[""] else None
        return self._small_files[name]

    def read_tag(self, name: str, presumed_iteration: int) -> Tag | None:
        files = self._listing.get(name, {})
        if manifest.FILE_NAME not in files:
            has_tensors = any(file.endswith(CHECKPOINT_FILES) and "/" not in file for file in files)
            is_checkpoint = has_tensors and objects.UNFINISHED not in files and not self._is_stray(name)
            return Tag(name, presumed_iteration) if is_checkpoint else None
        version = name, files[manifest.FILE_NAME]
        if version in self._unreadable:
            return Tag(name, presumed_iteration, problem=str(self._unreadable[version]))
        try:
            fields = tag_fields(self.path / name, files[manifest.FILE_NAME])
        except DamagedCheckpoint:
            return Tag(name, presumed_iteration)
        except MastercopyError as error:
            if not isinstance(error, CheckpointError):  # a lifecycle rule may have archived the manifest
                self._unreadable[version] = error
            return Tag(name, presumed_iteration, problem=str(error))
        return Tag(name, **{"iteration": presumed_iteration, **fields}, has_manifest=True)

    def _is_stray(self, name: str) -> bool:
        """Return whether a subfolder holds only mastercopy's files, but was never published as a checkpoint.

        A killed job's last request can land after the next job has cleaned up.
        """
        files = self._listing.get(name)
        was_published = self.read_tracker(BEST_TRACKER) if name == BEST else self.read_tracker(TRACKER) == name
        return bool(files) and all(map(objects.OWN_FILE.fullmatch, files or ())) and not was_published

    # Changing the run's checkpoints

    def write_file(self, name: str, text: str) -> None:
        if self.read_tracker(name) != text:
            (self.path / name).write(text.encode())
            self._small_files[name] = text.encode()

    def delete_files(self, names: tuple[str, ...]) -> None:
        for name in names:
            if self.read_file(name) is not None:
                (self.path / name).delete()
                self._small_files[name] = None

    def prepare(self, tag: str, run: RunId | None) -> str:
        """Return the name under which to save `tag`. This makes no network request, which would stall training."""
        return self._free_name(tag, self._taken.__contains__)

    def make_room(self, name: str, run: RunId | None) -> None:
        self._look_again()
        self._refuse_other_run(run)
        if self._is_stray(name):
            target = self.move_checkpoints([name], "damaged")
            ranks.warn(f"{self.path / name} held files without a manifest, which are moved to {target.path}.")
        self.describe(name)
        version = name, self._listing.get(name, {}).get(manifest.FILE_NAME)
        if name == BEST and isinstance(self._unreadable.get(version), Archived):
            return  # an archived `best` cannot be copied aside, so it is replaced as usual
        super().make_room(name, run)

    def track(self, tag: str) -> None:
        self._listing[tag] = (self.path / tag).listing()  # the cached listing may predate this checkpoint
        super().track(tag)

    def delete_checkpoint(self, name: str) -> None:
        objects.remove(self.path / name, manifest.read(self.path / name)["files"])
        del self._listing[name]

    def move_checkpoints(self, names: list[str], stem: str) -> "RemoteRun":
        number = next(number for number in count(1) if f"{stem}-{number}" not in self._listing)
        target = RemoteRun(self.path / f"{stem}-{number}")
        for name in names:  # move the latest last, so that a crash midway does not roll the run back
            objects.remove(self.path / name, objects.copy(self.path / name, target.path / name))
        self._look_again()
        target.track(names[-1])
        return target

    # Saving

    @contextmanager
    def locked(self, resuming: bool = False) -> Iterator[None]:
        with uploading(self.path) as self._uploads:
            self._uploads.is_logged = True
            self._taken = set(ranks.run_on_rank_0(self._recover))
            if resuming:
                self._uploads.remedy = _REMEDY
            while resuming and self._upload_leftover(self._uploads):
                pass
            self._kept = self._clear_leftovers(self._uploads)
            yield

    def _clear_leftovers(self, uploads: Uploads) -> list[Leftover]:
        """Delete earlier jobs' local checkpoints that are incomplete or outdated, and return the rest."""
        latest = ranks.run_on_rank_0(lambda: [(tag.run, tag.iteration) for tag in self.checkpoints()[-1:]])
        reached = {run and RunId(*run): iteration for run, iteration in latest}
        kept = []
        for leftover in find_leftovers(uploads.folder):
            note = leftover.note
            if note and (note["iteration"] or 0) > reached.get(RunId.of(note["run"]), -1):
                kept.append(leftover)
            else:
                leftover.delete()
        ranks.all_sum(0)  # a barrier, so that no rank lists the folder while another is deleting
        return kept

    def _recover(self) -> list[str]:
        """Finish or undo interrupted changes. Return the numbered subfolders that are not checkpoints."""
        self._look_again()
        if manifest.FILE_NAME in self._listing[""]:
            raise CheckpointError(f"{self.path} is a checkpoint, not a run's folder. Change --experiment-name.")
        for name, files in self._listing.items():
            # A subfolder with a lease of its own belongs to another job.
            if name and objects.UNFINISHED in files and not any(file.startswith(f"{lease.FOLDER}/") for file in files):
                with suppress(MastercopyError):  # an old checkpoint may be unreadable; loading works without this
                    objects.tidy(self.path / name)
                self._look_again()
        numbers = filter(str.isdecimal, self.entry_names())
        return [name for name in numbers if self.describe(name) is None and not self._is_stray(name)]

    def _upload_leftover(self, uploads: Uploads) -> bool:
        """Upload the next checkpoint that an earlier job left on disk, unless damaged. Return False if none is left."""
        candidates = [each for each in find_leftovers(uploads.folder) if each.files_by_rank()]
        latest = ranks.run_on_rank_0(self._latest_digest) if candidates else None
        following = [each for each in candidates if each.note["follows"] == latest]
        if not following:
            return False
        leftover = following[0]
        name = leftover.note["tag"]
        own = [file for file, rank in (leftover.files_by_rank() or {}).items() if rank == ranks.rank()]
        try:
            leftover.check(own)
        except DamagedCheckpoint as error:
            ranks.warn(f"a checkpoint that an earlier job left is not uploaded: {error}")
            leftover.abandon()
            return True
        ranks.log(f"Notice: {leftover.folder} was left by an earlier job, and is uploaded now.")
        draft = BucketDraft(uploads, self.path / name, leftover.folder)
        draft.own_files = own
        draft.manifest = leftover.manifest.encode()

        def publish_and_track() -> None:
            draft.on_rank_0(self.make_room, name, RunId.of(leftover.note["run"]))
            draft.publish()
            draft.on_rank_0(self.track, name)

        draft.submit(publish_and_track)
        uploads.wait()
        with ranks.all_or_fail():
            leftover.delete()
        return True

    def _latest_digest(self) -> str | None:
        tags = self.tags()
        data = (self.path / tags[-1] / manifest.FILE_NAME).read() if tags else None
        return xxhash.xxh3_128_hexdigest(data or b"") if tags else None

    def begin(self, continued: OwnCheckpoint | None) -> None:
        assert self._uploads is not None
        self._uploads.remedy = _REMEDY
        if self.path.text.startswith("memory:"):
            ranks.warn(f"{self.path} is in this process's memory, so no checkpoint will outlast it.")
        for leftover in self._kept:
            leftover.abandon()
            kept = f"{leftover.folder} was never uploaded, and this run does not continue it"
            ranks.warn(f"{kept}. Delete it, unless you need it.")
        if continued:
            self._uploads.last_digest = xxhash.xxh3_128_hexdigest(manifest.encode(continued.manifest))
            self._uploads.trust(Url(continued.location), continued.files, continued.listed)

    def new_draft(self, name: str) -> BucketDraft:
        if self._uploads is None:
            raise MastercopyError(f"{self.path} must be locked before a checkpoint is saved there.")
        return self._uploads.new_draft(self.path / name)

    def has_failed(self) -> bool:
        return bool(self._uploads and self._uploads.failure)

    def wait(self) -> None:
        if self._uploads:
            self._uploads.wait()

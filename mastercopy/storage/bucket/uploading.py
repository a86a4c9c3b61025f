"""Saving to a URL: each rank writes its files on its own disk, and a thread uploads them while training goes on."""

import json
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects, staging
from mastercopy.storage.bucket.lease import Lease
from mastercopy.storage.disk import CHECKSUM, check_writable, checksum, make_private, sync_folder
from mastercopy.storage.draft import Draft
from mastercopy.storage.location import Listed, Url

# The most checkpoints that may await upload. An epoch may end with two: `best` and a numbered one.
MAX_BACKLOG = 2
NOTE = ".upload-{rank}.json"  # each rank writes this beside its files, once the whole checkpoint is written


class Uploads:
    """The queue of one job's uploads to a prefix. Each rank runs them in order, on one background thread."""

    def __init__(self, prefix: Url, lease: Lease) -> None:
        self.lease = lease
        self.folder = staging.root() / "uploads" / ranks.digest([str(prefix), os.environ.get("AWS_ENDPOINT_URL")])
        self.last_digest: str | None = None  # the checksum of the previous checkpoint's manifest; rank 0 only
        self.remedy = "Mend that and save again, or copy its files there, with manifest.json last."
        self.is_logged = False
        self.failure: CheckpointError | None = None
        self._thread = ThreadPoolExecutor(1, "mastercopy-upload")
        self._backlog: deque[Future[None]] = deque()
        self._uploaded: deque[Path] = deque()  # uploaded folders, kept so that the next save can hard-link shared files
        self._whole: dict[Url, tuple[str, Listed]] = {}  # each intact shared file's URL -> (checksum, metadata)

    def new_draft(self, place: Url) -> "BucketDraft":
        """Wait for room in the upload queue, then return a new draft. Every rank must call this."""
        while self._backlog and (len(self._backlog) >= MAX_BACKLOG or self._backlog[0].done()):
            if not self._backlog[0].done():
                ranks.warn_once("training waits for an upload, as saves come faster than those. Save less often.")
            self._backlog.popleft().result()
        return BucketDraft(self, place, self.folder / f"{place.name}-{ranks.run_on_rank_0(lambda: token_hex(4))}")

    def enqueue(self, draft: "BucketDraft", steps: Callable[[], None]) -> None:
        self._backlog.append(self._thread.submit(self._run, draft, steps))

    def _run(self, draft: "BucketDraft", steps: Callable[[], None]) -> None:
        """Run the steps that publish a draft. Delete its local copy only if they succeed."""
        if self.failure:  # after one failed upload, later checkpoints also stay on the local disk
            raise self.failure
        started = time.monotonic()
        try:
            steps()
        except MastercopyError as error:
            kept = f"It is kept in {draft.folder}{' of each node' if ranks.world_size() > 1 else ''}."
            self.failure = CheckpointError(f"the upload of {draft.place} did not finish: {error} {kept} {self.remedy}")
            raise self.failure from error
        with suppress(OSError):
            for name in (NOTE.format(rank=ranks.rank()), *{*draft.own_files, manifest.FILE_NAME} - set(draft.shared)):
                (draft.folder / name).unlink(missing_ok=True)
        ranks.gather(None, ranks.UPLOAD)  # a barrier, since the ranks of a node share the folder
        if ranks.rank() == 0 and draft.shared:
            self._uploaded.append(draft.folder)
        with suppress(OSError):
            draft.folder.rmdir()
        if self.is_logged:
            ranks.log(f"Uploaded {draft.place} in {time.monotonic() - started:.1f} s")

    def wait(self) -> None:
        while self._backlog:
            self._backlog.popleft().result()

    def trust(self, url: Url, files: objects.Files, listed: Mapping[str, Listed]) -> None:
        """Record that these shared files were intact under `url` when the listing `listed` was taken."""
        self._whole |= {url / name: (files[name][CHECKSUM], listed[name]) for name in files.keys() & listed.keys()}

    def whole_copy(self, target: Url, digest: str) -> Url | None:
        """Return an uploaded object with this checksum that is unchanged since `trust` recorded it. Prefer `target`."""
        newest_first = [url for url, (known, _) in reversed(self._whole.items()) if known == digest]
        for url in sorted(newest_first, key=lambda url: url != target):
            if url.parent.listing().get(url.name) == self._whole[url][1]:
                return url
            del self._whole[url]
        return None

    def delete_uploaded(self) -> None:
        while self._uploaded:
            shutil.rmtree(self._uploaded.popleft(), ignore_errors=True)

    def close(self) -> None:
        self._thread.shutdown()
        self.delete_uploaded()
        with suppress(OSError):  # fails if the folder still holds a checkpoint that was not uploaded
            self.folder.rmdir()


@contextmanager
def uploading(prefix: Url) -> Iterator[Uploads]:
    """Lease `prefix` and yield its upload queue. On exit, wait for all uploads. Every rank must call this."""
    with ExitStack() as stack:
        holder = ranks.run_on_rank_0(lambda: stack.enter_context(Lease(prefix)).holder)
        uploads = Uploads(prefix, Lease(prefix, holder))
        ranks.open_channel(ranks.UPLOAD)
        with ranks.all_or_fail(), staging.reporting_os_errors():
            uploads.lease.check_access()
            make_private(uploads.folder)
            check_writable(uploads.folder, ranks.rank())
        stack.callback(uploads.close)
        yield uploads
        uploads.wait()


class BucketDraft(Draft):
    """A checkpoint that the ranks write to their local disks and then upload, with the manifest last."""

    place: Url
    is_shared = False

    def __init__(self, uploads: Uploads, place: Url, folder: Path) -> None:
        self.place = place
        self.folder = folder
        self.remedy = f"It is first written to {folder}. {staging.REMEDY}"
        self.own_files: list[str] = []
        self.manifest = b""  # only rank 0 holds the manifest
        self.shared: list[str] = []  # files that stay on the disk after the upload, for the next save to link
        self._uploads = uploads
        self._is_sealed = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        def delete_unless_sealed() -> None:
            if not self._is_sealed:
                shutil.rmtree(self.folder, ignore_errors=True)

        with at_sudden_exit(delete_unless_sealed), ExitStack() as stack:
            stack.callback(delete_unless_sealed)
            with ranks.all_or_fail(self.channel), self.reporting_os_errors():
                make_private(self.folder)
            yield

    def seal(self, own_files: list[str], record: Mapping[str, Any]) -> None:
        """Mark the local files as complete with a JSON note, so that a later job can finish the upload."""
        self.own_files = own_files
        note = {"tag": self.place.name, "run": record.get("run"), "iteration": record.get("iteration")}
        with ranks.all_or_fail(self.channel), self.reporting_os_errors():
            if ranks.rank() == 0:
                sync_folder(self.folder)
                self._uploads.delete_uploaded()
                self.manifest = (self.folder / manifest.FILE_NAME).read_bytes()
                note["follows"] = self._uploads.last_digest
                self._uploads.last_digest = checksum(self.folder / manifest.FILE_NAME)
            (self.folder / NOTE.format(rank=ranks.rank())).write_text(json.dumps(note))
        self._is_sealed = True

    def submit(self, steps: Callable[[], None]) -> None:
        self._uploads.enqueue(self, steps)

    def publish(self) -> None:
        names, copied, self.shared = self.on_rank_0(self._begin)
        own = {name: names[name] for name in self.own_files if name not in copied}
        ranks.run_patiently(partial(self._send, own), ranks.UPLOAD)
        self.on_rank_0(self._commit, names)

    def on_rank_0(self, step: Callable[..., object], *args: Any) -> Any:
        def under_lease() -> object:
            self._uploads.lease.confirm()
            return step(*args)

        result = ranks.run_patiently(lambda: None if ranks.rank() else under_lease(), ranks.UPLOAD)
        return ranks.gather(result, ranks.UPLOAD)[0]

    def _begin(self) -> tuple[dict[str, str], list[str], list[str]]:
        """Start an upload. Return each file's object name, the files that need no upload, and the shared files."""
        content = json.loads(self.manifest)
        names = objects.begin(self.place, content["files"])
        shared = content.get("shared", [])
        copied = []
        for name in shared:
            source = self._uploads.whole_copy(self.place / name, content["files"][name][CHECKSUM])
            if source == self.place / name:
                names[name] = name
            elif source:
                (self.place / names[name]).copy_from(source)
            copied += [name] if source else []
        return names, copied, shared

    def _send(self, names: Mapping[str, str]) -> None:
        for name, remote_name in names.items():
            self._uploads.lease.confirm()  # without the lease, this could overwrite another job's file
            (self.place / remote_name).upload(self.folder / name)

    def _commit(self, names: dict[str, str]) -> None:
        listed = objects.commit(self.place, self.manifest, names)
        files = json.loads(self.manifest)["files"]
        self._uploads.trust(self.place, {name: files[name] for name in self.shared}, listed)


@dataclass
class Leftover:
    """A checkpoint left on the ranks' local disks by an earlier job that ended before uploading it."""

    folder: Path
    # Keys: tag, run, iteration, and follows (the previous manifest's digest). Empty for an unfinished save.
    note: dict[str, Any] = field(default_factory=dict)
    manifest: str = ""
    holders: dict[tuple[str, int], int] = field(default_factory=dict)  # a file's name and size -> a rank that has it

    def files_by_rank(self) -> dict[str, int] | None:
        """Map each file to the rank that should upload it. Return None if the checkpoint is incomplete or abandoned."""
        if not self.manifest or "follows" not in self.note or "abandoned" in self.note:
            return None
        files = [(name, entry["bytes"]) for name, entry in json.loads(self.manifest)["files"].items()]
        return {file[0]: self.holders[file] for file in files} if set(files) <= self.holders.keys() else None

    def check(self, own_files: list[str]) -> None:
        """Check this rank's files against their checksums, and raise on all ranks. Every rank must call this."""
        entries = json.loads(self.manifest)["files"]
        with ranks.all_or_fail():
            for name in own_files:
                manifest.check_file(self.folder / name, entries[name])

    def abandon(self) -> None:
        """Keep the files, but mark them so that no later resume uploads them. Every rank must call this."""
        with ranks.all_or_fail(), suppress(FileNotFoundError):  # this rank has none of the files
            (self.folder / NOTE.format(rank=f"abandoned-{ranks.rank()}")).write_text('{"abandoned": true}')

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def find_leftovers(parent: Path) -> list[Leftover]:
    """Find the checkpoints left in `parent` on any rank's disk, not yet uploaded. Every rank must call this."""
    found: dict[str, Leftover] = {}
    with ranks.all_or_fail():
        own = {folder.name: _describe_leftover(folder) for folder in sorted(parent.glob("*")) if folder.is_dir()}
    for rank, folders in enumerate(ranks.gather(own)):
        for name, (note, text, sizes) in folders.items():
            leftover = found.setdefault(name, Leftover(parent / name))
            leftover.note |= note
            leftover.manifest = leftover.manifest or text
            leftover.holders = dict.fromkeys(sizes.items(), rank) | leftover.holders
    return list(found.values())


def _describe_leftover(folder: Path) -> tuple[dict[str, Any], str, dict[str, int]]:
    note: dict[str, Any] = {}
    for path in folder.glob(NOTE.format(rank="*")):
        with suppress(ValueError):  # a crash cut the note short
            note |= json.loads(path.read_bytes())
    text = ""
    with suppress(MastercopyError):
        text = manifest.encode(manifest.read(folder)).decode()
    return note, text, {path.name: path.stat().st_size for path in folder.iterdir()}

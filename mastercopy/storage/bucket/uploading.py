"""Saving to a URL: each rank writes its files on its own disk, and a thread uploads them while training goes on."""

import json
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.checkpoint import manifest
from mastercopy.checkpoint.saving import Save
from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.storage.bucket import objects, staging
from mastercopy.storage.bucket.lease import Lease
from mastercopy.storage.bucket.url import Listed, Url
from mastercopy.storage.disk import CHECKSUM, checksum, make_private, sync_folder

MAX_BACKLOG = 2  # checkpoints on the local disk. An epoch may end with two: `best` and a numbered one
NOTE = ".upload-{rank}.json"  # beside a rank's files, once the whole checkpoint is written


@dataclass
class Upload:
    """A checkpoint that is whole on the ranks' disks, as one rank sees it."""

    url: Url
    folder: Path
    own_files: list[str]
    manifest: bytes = b""  # on rank 0
    # These two run on rank 0, before the upload and once the checkpoint exists.
    make_room: Callable[[], None] = lambda: None
    once_published: Callable[[], None] = lambda: None


class Uploads:
    """One job's uploads under a prefix, one after another. Every rank must call each method but `has_failed`."""

    def __init__(self, prefix: Url, lease: Lease) -> None:
        self.folder = staging.root() / "uploads" / ranks.digest([str(prefix), os.environ.get("AWS_ENDPOINT_URL")])
        self.last_digest: str | None = None  # on rank 0: of the manifest that the next checkpoint follows
        self.remedy = "Mend that and save again, or copy its files there, with manifest.json last."
        self.report: Callable[[str], None] = lambda _: None
        self._lease = lease
        self._thread = ThreadPoolExecutor(1, "mastercopy-upload")
        self._backlog: deque[Future[None]] = deque()
        self._failure: CheckpointError | None = None
        self._uploaded: deque[Path] = deque()  # folders that hold at most shared files, for the next save to link
        self._whole: dict[Url, tuple[str, Listed]] = {}  # objects of shared files, with their checksums
        ranks.open_channel(ranks.UPLOAD)
        with ranks.all_or_fail(), staging.reporting_os_errors():
            lease.check_access()
            make_private(self.folder)
            probe = self.folder / f".probe-{ranks.rank()}"
            probe.touch()
            probe.unlink()

    def next_folder(self, name: str) -> Path:
        """Wait until the backlog has room, and return the local folder for one more checkpoint."""
        while self._backlog and (len(self._backlog) >= MAX_BACKLOG or self._backlog[0].done()):
            if not self._backlog[0].done():
                ranks.warn_once("training waits for an upload, as saves come faster than those. Save less often.")
            self._backlog.popleft().result()
        return self.folder / f"{name}-{ranks.run_on_rank_0(lambda: secrets.token_hex(4))}"

    def add(self, upload: Upload) -> None:
        self._backlog.append(self._thread.submit(self._upload, upload))

    def has_failed(self) -> bool:
        return self._failure is not None

    def wait(self) -> None:
        """Wait for all uploads, and raise the error of the first that failed."""
        while self._backlog:
            self._backlog.popleft().result()

    def trust(self, url: Url, files: objects.Files, listed: Mapping[str, Listed]) -> None:
        """Note that the objects of these shared files were whole when they were `listed`."""
        self._whole |= {url / name: (files[name][CHECKSUM], listed[name]) for name in files.keys() & listed.keys()}

    def delete_uploaded(self) -> None:
        while self._uploaded:
            shutil.rmtree(self._uploaded.popleft(), ignore_errors=True)

    def close(self) -> None:
        self._thread.shutdown()
        self.delete_uploaded()
        with suppress(OSError):  # it holds a checkpoint that was not uploaded
            self.folder.rmdir()

    def _upload(self, upload: Upload) -> None:
        if self._failure:  # a later checkpoint stays on the disk too
            raise self._failure
        started = time.monotonic()
        try:
            names, copied, shared = _patiently_on_rank_0(partial(self._begin, upload))
            own = {name: names[name] for name in upload.own_files if name not in copied}
            ranks.run_patiently(partial(self._send, upload, own), ranks.UPLOAD)
            _patiently_on_rank_0(partial(self._commit, upload, names))
        except MastercopyError as error:
            kept = f"It is kept in {upload.folder}{' of each node' if ranks.world_size() > 1 else ''}."
            self._failure = CheckpointError(f"the upload of {upload.url} did not finish: {error} {kept} {self.remedy}")
            raise self._failure from error
        with suppress(OSError):
            (upload.folder / NOTE.format(rank=ranks.rank())).unlink(missing_ok=True)
            for name in {*upload.own_files, manifest.FILE_NAME} - set(shared):
                (upload.folder / name).unlink(missing_ok=True)
        ranks.gather(None, ranks.UPLOAD)  # the ranks of a node share the folder
        if ranks.rank() == 0 and shared:
            self._uploaded.append(upload.folder)
        with suppress(OSError):
            upload.folder.rmdir()
        self.report(f"Uploaded {upload.url} in {time.monotonic() - started:.1f} s")

    def _begin(self, upload: Upload) -> tuple[dict[str, str], list[str], list[str]]:
        """Return where each file goes, which of them the store has supplied itself, and which are shared."""
        self._lease.confirm()
        upload.make_room()
        content = json.loads(upload.manifest)
        names = objects.begin(upload.url, content["files"])
        shared = content.get("shared", [])
        copied = []
        for name in shared:
            source = self._whole_copy(upload.url / name, content["files"][name][CHECKSUM])
            if source == upload.url / name:
                names[name] = name
            elif source:
                (upload.url / names[name]).copy_from(source)
            copied += [name] if source else []
        return names, copied, shared

    def _send(self, upload: Upload, names: Mapping[str, str]) -> None:
        for name, remote_name in names.items():
            self._lease.confirm()  # the name may by now be that of another job's file
            (upload.url / remote_name).upload(upload.folder / name)

    def _whole_copy(self, target: Url, digest: str) -> Url | None:
        """Return an object that has this checksum and has not been written since: `target` itself, if it is one."""
        newest_first = [url for url, (known, _) in reversed(self._whole.items()) if known == digest]
        for url in sorted(newest_first, key=lambda url: url != target):
            if url.parent.listing().get(url.name) == self._whole[url][1]:
                return url
            del self._whole[url]
        return None

    def _commit(self, upload: Upload, names: dict[str, str]) -> None:
        self._lease.confirm()
        listed = objects.commit(upload.url, upload.manifest, names)
        content = json.loads(upload.manifest)
        self.trust(upload.url, {name: content["files"][name] for name in content.get("shared", ())}, listed)
        self._lease.confirm()
        upload.once_published()


def _patiently_on_rank_0(function: Callable[[], Any]) -> Any:
    result = ranks.run_patiently(lambda: None if ranks.rank() else function(), ranks.UPLOAD)
    return ranks.gather(result, ranks.UPLOAD)[0]


@contextmanager
def uploading(prefix: Url) -> Iterator[Uploads]:
    """Lease a prefix, and yield its uploads. The block ends once all are done. Every rank must call this."""
    with ExitStack() as stack:
        holder = ranks.run_on_rank_0(lambda: stack.enter_context(Lease(prefix)).holder)
        uploads = Uploads(prefix, Lease(prefix, holder))
        stack.callback(uploads.close)
        yield uploads
        uploads.wait()


@dataclass
class RemoteSave(Save):
    """A save whose `folder` is a URL. It ends when the checkpoint is on the ranks' disks, and its upload is queued."""

    uploads: Uploads = field(kw_only=True)

    def _staging_folder(self) -> Path:
        return self.uploads.next_folder(self.folder.name)

    def _writer(self, index: int, file: str) -> int:
        return 0 if file in self._shareable else super()._writer(index, file)  # the rank that links it next time

    def _open_staging(self, stack: ExitStack, channel: str) -> None:
        def delete_if_failed(error: object, *_: object) -> None:
            if error:
                shutil.rmtree(self._staging, ignore_errors=True)

        stack.push(delete_if_failed)
        stack.enter_context(at_sudden_exit(partial(shutil.rmtree, self._staging)))
        with ranks.all_or_fail(channel), self._reporting_os_errors():
            make_private(self._staging)
            self._place_links()

    def _files_here(self) -> Iterable[str]:
        return self._own_files

    def _put_in_place(self) -> Path:
        sync_folder(self._staging)
        self.uploads.delete_uploaded()
        return self._staging

    def _write(self, wholes: Iterable[Tensor | None], channel: str) -> None:
        assert isinstance(self.folder, Url)
        super()._write(wholes, channel)
        upload = Upload(self.folder, self._staging, list(self._own_files), once_published=self.once_published)
        upload.make_room = self.make_room or upload.make_room
        note: dict[str, Any] = {"tag": self.folder.name, **{key: self.record.get(key) for key in ("run", "iteration")}}
        with ranks.all_or_fail(channel), self._reporting_os_errors():
            if ranks.rank() == 0:
                upload.own_files += [*self._small_files, *(link.path.name for link in self._links)]
                upload.manifest = (self._staging / manifest.FILE_NAME).read_bytes()
                note["follows"] = self.uploads.last_digest
                self.uploads.last_digest = checksum(self._staging / manifest.FILE_NAME)
            else:
                self._check_readable(self._own_files)
            (self._staging / NOTE.format(rank=ranks.rank())).write_text(json.dumps(note))
        self.uploads.add(upload)

    def _remedy_for_disk(self) -> str:
        return f"It is first written to {self._staging}. {staging.REMEDY}"

"""Writing a run's frozen tensors once: later checkpoints share their files by hard links.

A file is linked only while it is known to be intact. It is hashed when written or loaded, and again if its size,
inode or times have changed. A disk fault can corrupt a file without changing those, so a background thread also
hashes it periodically.
"""

import os
import threading
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.checkpoint.tensorfile import Layout
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.disk import ChecksummedFile, Stamp

SECONDS_BETWEEN_SCRUBS = 900.0
_COPIED_AT_ONCE = 8 << 20


@dataclass
class _SharedFile:
    """Rank 0's record of one file that several checkpoints share by hard links."""

    entry: dict[str, Any]  # the size and checksum, as the manifests list them
    content: Mapping[str, TensorInfo] | bytes  # the file's tensors, or a small file's bytes
    paths: list[Path]  # the file's path in each checkpoint, oldest first
    stamp: Stamp | None  # the file's inode, size and times when it was last known to be intact
    hashed_at: float = field(default_factory=time.monotonic)
    is_suspect: bool = False  # whether the file failed a check in the background


@dataclass
class Link:
    """A file that a save will hard-link. It is held open, so that it can still be copied if pruning deletes it."""

    path: Path
    handle: BinaryIO
    entry: dict[str, Any]

    def place(self, target: Path) -> None:
        """Link the file as `target`, or copy it where that fails, as on a file system without hard links."""
        with self.handle:
            with suppress(OSError):
                os.link(self.path.resolve(), target)  # resolve first: a hard link to a symlink would be a symlink too
                return
            with ChecksummedFile(target) as copy:
                while chunk := self.handle.read(_COPIED_AT_ONCE):
                    copy.write(chunk)
                if copy.finish() != self.entry:
                    raise CheckpointError(f"{self.path} changed while it was being copied. Save again.")


class SharedFiles:
    """Tracks the files that a run's checkpoints share by hard links: frozen tensors, and unchanged attachments."""

    def __init__(self, never: Container[str] = ()) -> None:
        self.never = never  # names of small files that are never shared, even if unchanged
        self._files: dict[str, _SharedFile] = {}
        self._fingerprint: str | None = None  # a digest of this rank's frozen values at the last save or load
        self._widened: set[str] = set()
        self._scrubber: threading.Thread | None = None

    def adopt(self, checkpoint: OwnCheckpoint, live: Source) -> None:
        """Let saves reuse the shared files of `checkpoint`, just loaded into `live`. Every rank must call this."""
        self._fingerprint = live.frozen_fingerprint()
        self._widened = checkpoint.widened & live.frozen
        for path, entry, content, stamp in checkpoint.shared_files() if ranks.rank() == 0 else ():
            self._files[path.name] = _SharedFile(entry, content, [path], stamp)

    def find_links(self, source: Source, layout: Layout, small: dict[str, bytes]) -> tuple[list[str], dict[str, Link]]:
        """Return the names of the files that need not be written again, and on rank 0 their links.

        Every rank must call this. `layout` holds the files of frozen tensors.
        """
        fingerprint = source.frozen_fingerprint()
        if ranks.all_sum(fingerprint != self._fingerprint)[0]:
            self._files.clear()
        self._fingerprint = fingerprint
        contents: dict[str, Any] = {**layout, **small}
        links: dict[str, Link] = {}

        def find() -> list[str]:
            known = [name for name in contents if name in self._files and self._files[name].content == contents[name]]
            links.update((name, link) for name in known if (link := self._link(name)))
            return list(links)

        names = ranks.run_on_rank_0(find)
        source.widened |= {tensor for name in names for tensor in layout.get(name, ()) if tensor in self._widened}
        return names, links

    def _link(self, name: str) -> Link | None:
        """Open the newest copy of a shared file. Return None if no copy is left, or the newest is damaged."""
        file = self._files[name]
        file.paths = list(filter(os.path.isfile, file.paths))
        if not file.paths:
            return None
        path = file.paths[-1]
        try:
            stamp = Stamp.of(path)
            if file.is_suspect or stamp is None or stamp != file.stamp:
                manifest.check_file(path, file.entry)
                file.stamp = stamp
                file.is_suspect = False
            return Link(path, path.open("rb"), file.entry)
        except DamagedCheckpoint:
            remedy = f"To mend the checkpoints that share it, copy the new checkpoint's {name} over it."
            ranks.warn(f"{path} is damaged, so it is written afresh and not linked. {remedy}")
        except (OSError, MastercopyError):  # an unreadable file is written afresh too
            pass
        del self._files[name]
        return None

    def remember(self, folder: Path, saved: dict[str, Any], contents: dict[str, Any], linked: Iterable[str]) -> None:
        """Record the shared files of the new checkpoint, whose manifest is `saved`. Call on rank 0, after pruning."""
        self._widened = set(saved["widened"])
        self._files = {name: self._files[name] for name in linked}
        for name, content in contents.items():
            path = folder / name
            stamp = Stamp.of(path)
            file = self._files.setdefault(name, _SharedFile(saved["files"][name], content, [], stamp))
            file.paths = [*(each for each in file.paths if each != path), path]
            # Linking and pruning change the ctime. A copy is a new file, which was hashed as it was made.
            if file.stamp and stamp and (stamp.inode != file.stamp.inode or stamp.is_same_data(file.stamp)):
                file.stamp = stamp
        due = [file for file in self._files.values() if time.monotonic() - file.hashed_at >= SECONDS_BETWEEN_SCRUBS]
        if due and not (self._scrubber and self._scrubber.is_alive()):
            self._scrubber = threading.Thread(target=_scrub, args=(due,), name="mastercopy-scrub", daemon=True)
            self._scrubber.start()


def _scrub(files: list[_SharedFile]) -> None:
    """Mark each file that fails its checksum, so that the next save checks it before linking."""
    for file in files:
        try:
            manifest.check_file(file.paths[-1], file.entry)
        except (MastercopyError, IndexError):  # the file may only have been pruned meanwhile
            file.is_suspect = True
        file.hashed_at = time.monotonic()

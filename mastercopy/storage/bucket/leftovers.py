"""Checkpoints that an earlier job left on the ranks' disks, because it ended before their upload did."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.bucket.uploading import NOTE


@dataclass
class Leftover:
    """The files of one checkpoint that was never uploaded, over all ranks' disks."""

    folder: Path
    # Its "tag", "run" and "iteration", and the digest of the manifest that it "follows". Empty if it was never whole.
    note: dict[str, Any] = field(default_factory=dict)
    manifest: str = ""
    holders: dict[tuple[str, int], int] = field(default_factory=dict)  # a file's name and size -> a rank that has it

    def files_by_rank(self) -> dict[str, int] | None:
        """Return the rank that should upload each file, or None if some file is on none of their disks."""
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
        with ranks.all_or_fail(), suppress(FileNotFoundError):  # this rank has no part of it
            (self.folder / NOTE.format(rank=f"abandoned-{ranks.rank()}")).write_text('{"abandoned": true}')

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def find(parent: Path) -> list[Leftover]:
    """Return the leftovers in every rank's `parent`. Every rank must call this."""
    found: dict[str, Leftover] = {}
    with ranks.all_or_fail():
        own = {folder.name: _describe(folder) for folder in sorted(parent.glob("*")) if folder.is_dir()}
    for rank, folders in enumerate(ranks.gather(own)):
        for name, (note, text, sizes) in folders.items():
            leftover = found.setdefault(name, Leftover(parent / name))
            leftover.note |= note
            leftover.manifest = leftover.manifest or text
            leftover.holders = dict.fromkeys(sizes.items(), rank) | leftover.holders
    return list(found.values())


def _describe(folder: Path) -> tuple[dict[str, Any], str, dict[str, int]]:
    note: dict[str, Any] = {}
    for path in folder.glob(NOTE.format(rank="*")):
        with suppress(ValueError):  # a crash cut it short
            note |= json.loads(path.read_bytes())
    text = ""
    with suppress(MastercopyError):
        text = manifest.encode(manifest.read(folder)).decode()
    return note, text, {path.name: path.stat().st_size for path in folder.iterdir()}

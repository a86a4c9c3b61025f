"""The layout of a `checkpoint-N` folder of `mastercopy.hf.Trainer`.

The folder holds Transformers' own files, plus a mastercopy checkpoint in a subfolder. The subfolder is written last
and lists the checksums of the other files, so it also shows whether the folder is complete.
"""

import os
from pathlib import Path
from typing import Any

from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage import atomic_folder, manifest
from mastercopy.storage.disk import CHECKSUM, checksum, sync_folder

STATE = "mastercopy"
PLAIN = "plain PyTorch or DDP"
ZERO = "DeepSpeed"
FSDP = "FSDP"
_STOCK_OPTIMIZER_FILES = {"optimizer.pt": PLAIN, "global_step*": ZERO, "optimizer.bin": FSDP, "optimizer_0": FSDP}


def is_ours(folder: Path) -> bool:
    """Return whether a Trainer's folder has a mastercopy subfolder, finished or not."""
    return atomic_folder.readable(folder / STATE).is_dir()


def stock_optimizer_files(folder: Path) -> dict[str, str]:
    """Find the optimizer state that Transformers' own code saved in `folder`. Return {engine: file name}."""
    return {engine: path.name for pattern, engine in _STOCK_OPTIMIZER_FILES.items() for path in folder.glob(pattern)}


def sync_and_checksum(folder: Path) -> dict[str, Any]:
    entries = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
            entries[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, CHECKSUM: checksum(path)}
    sync_folder(folder.parent)
    return entries


def open_state(folder: Path) -> OwnCheckpoint:
    """Open the mastercopy checkpoint in a Trainer's folder, and check the other files. Every rank must call this."""
    state = open_native(atomic_folder.readable(folder / STATE))
    listed = state.record.get("trainer_files", {}) if ranks.rank() == 0 else {}
    with ranks.all_or_fail():
        for name, entry in listed.items():
            if not all(map(manifest.is_plain_name, name.split("/"))):
                raise CheckpointError(f"{state.location} lists {name!r}, which is not a file of {folder}.")
            manifest.check_file(folder / name, entry)
    return state

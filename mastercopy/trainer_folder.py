"""A `checkpoint-N` folder of `mastercopy.hf.Trainer`.

It is Transformers' own, plus a checkpoint of ours in a subfolder. That is published last and lists the
checksums of the other files, so it also tells whether the folder is whole.
"""

import os
from pathlib import Path
from typing import Any

from mastercopy import manifest, publishing, ranks
from mastercopy.disk import CHECKSUM, checksum, sync_folder
from mastercopy.errors import CheckpointError
from mastercopy.sources.native import NativeCheckpoint

STATE = "mastercopy"
PLAIN, ZERO, FSDP = "plain PyTorch or DDP", "DeepSpeed", "FSDP"
_STOCK_OPTIMIZER_FILES = {PLAIN: ("optimizer.pt",), ZERO: ("global_step*",), FSDP: ("optimizer.bin", "optimizer_0")}


def is_ours(folder: Path) -> bool:
    return publishing.readable(folder / STATE).is_dir()


def stock_optimizer_files(folder: Path) -> dict[str, str]:
    """Where Transformers' own code saved an optimizer in this folder, by the engine that it ran under."""
    return {
        engine: path.name
        for engine, patterns in _STOCK_OPTIMIZER_FILES.items()
        for pattern in patterns
        for path in folder.glob(pattern)
    }


def seal(folder: Path) -> dict[str, Any]:
    """Make Transformers' files durable, and give their checksums."""
    entries = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
            entries[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, CHECKSUM: checksum(path)}
    sync_folder(folder.parent)
    return entries


def open_state(folder: Path) -> NativeCheckpoint:
    """All ranks call."""
    state = NativeCheckpoint(publishing.readable(folder / STATE))

    def check_the_rest() -> None:
        for name, entry in state.record.get("trainer_files", {}).items():
            if not all(map(manifest.is_plain_name, name.split("/"))):
                raise CheckpointError(f"{state.location} lists {name!r}, which is not a file of {folder}.")
            manifest.check_file(folder / name, entry)

    ranks.run_on_rank_0(check_the_rest)
    return state

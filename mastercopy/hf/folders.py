"""Choosing, opening and beginning a Trainer's `checkpoint-N` folders."""

import os
import re
from pathlib import Path

from mastercopy import ranks, trainer_folder
from mastercopy.disk import unused_name
from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.sources.base import Source
from mastercopy.sources.opening import DEEPSPEED, identify, open_identified

PLAIN, ZERO, FSDP = "plain PyTorch or DDP", "DeepSpeed", "FSDP"
_STOCK_OPTIMIZER_FILES = {PLAIN: ("optimizer.pt",), ZERO: ("global_step*",), FSDP: ("optimizer.bin", "optimizer_0")}


def stock_optimizer_engine(folder: Path) -> str | None:
    """The engine whose optimizer the stock code saved in this folder, if it did."""
    for engine, patterns in _STOCK_OPTIMIZER_FILES.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return engine
    return None


def portable_state(folder: Path) -> Source | None:
    """The masters and moments of our folder, or of the stock Trainer's under ZeRO. None leaves it to the stock code."""
    if not (folder / "trainer_state.json").exists():
        raise DamagedCheckpoint(f"{folder} has no trainer_state.json. Give a whole checkpoint-N folder of a Trainer.")
    if trainer_folder.is_ours(folder):
        return trainer_folder.open_state(folder)
    if stock_optimizer_engine(folder) != ZERO:
        return None
    try:
        with ranks.together():
            kind, where = identify(str(folder), prefer_masters=True)
            source = open_identified(kind, where) if kind == DEEPSPEED else None
    except Unsupported:
        return None
    return source if source and source.moments and not source.unread_state else None


def newest_whole(run: Path) -> tuple[Path, Source | None]:
    """The folder to resume from, and its state. Damaged ones are renamed; any other fault stops the run."""

    def listed() -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run.glob("checkpoint-*"))
        return sorted(((int(match[1]), str(run / match[0])) for match in matches if match), reverse=True)

    for _, name in ranks.decided_once(listed):
        folder = Path(name)
        try:
            return folder, portable_state(folder)
        except DamagedCheckpoint as error:
            ranks.warn(f"resuming passes over {folder}: {error}")
            _set_aside(folder, "damaged")
    raise CheckpointError(
        f"{run} holds no whole checkpoint to resume from. Leave resume_from_checkpoint out to start afresh."
    )


def _set_aside(folder: Path, reason: str) -> None:
    def rename() -> None:
        if folder.exists():
            os.rename(folder, unused_name(folder.parent, f"{reason}-{folder.name}"))

    ranks.decided_once(rename)


def begin(folder: Path, is_ours: bool) -> None:
    """All ranks call. A folder of that name from an earlier run is kept under another."""
    _set_aside(folder, "superseded")
    if is_ours:  # empty, this marks the folder as unfinished
        ranks.decided_once(lambda: (folder / trainer_folder.STATE).mkdir(parents=True))

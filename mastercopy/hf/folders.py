"""Choosing, opening and beginning a Trainer's `checkpoint-N` folders."""

import os
import re
from pathlib import Path

from mastercopy import ranks, trainer_folder
from mastercopy.disk import unused_name
from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.runfolder import open_first_whole
from mastercopy.sources.base import Source
from mastercopy.sources.opening import DEEPSPEED, identify, open_identified


def check_stock_engine(folder: Path, engine: str) -> None:
    """Under another engine, the stock code would go on without the optimizer's state, or fail to find it."""
    saved_under = list(trainer_folder.stock_optimizer_files(folder))
    if saved_under and engine not in saved_under:
        raise CheckpointError(
            f"the optimizer state in {folder} was saved by Transformers' own code under {saved_under[0]}, "
            f"and does not load under {engine}. Resume it under the layout that saved it."
        )


def portable_state(folder: Path) -> Source | None:
    """The masters and moments of our folder, or of the stock Trainer's under ZeRO. None leaves it to the stock code."""
    if not (folder / "trainer_state.json").exists():
        raise DamagedCheckpoint(f"{folder} has no trainer_state.json. Give a whole checkpoint-N folder of a Trainer.")
    if trainer_folder.is_ours(folder):
        return trainer_folder.open_state(folder)
    if trainer_folder.ZERO not in trainer_folder.stock_optimizer_files(folder):
        return None
    try:
        with ranks.all_or_fail():
            kind, where = identify(str(folder), prefer_masters=True)
            source = open_identified(kind, where) if kind == DEEPSPEED else None
    except Unsupported:
        return None
    return source if source and source.moments and not (source.unread_state or source.unread_other) else None


def newest_whole(run: Path) -> tuple[Path, Source | None]:
    """The folder to resume from, and its state. Damaged ones are renamed; any other fault stops the run."""

    def listed() -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run.glob("checkpoint-*"))
        return sorted(((int(match[1]), str(run / match[0])) for match in matches if match), reverse=True)

    folders = [Path(name) for _, name in ranks.run_on_rank_0(listed)]
    if found := open_first_whole(folders, portable_state, lambda folder, _: _set_aside(folder, "damaged")):
        return found
    raise CheckpointError(
        f"{run} holds no whole checkpoint to resume from. Leave resume_from_checkpoint out to start afresh."
    )


def _set_aside(folder: Path, reason: str) -> None:
    def rename() -> None:
        if folder.exists():
            os.rename(folder, unused_name(folder.parent, f"{reason}-{folder.name}"))

    ranks.run_on_rank_0(rename)


def begin(folder: Path, is_ours: bool) -> None:
    """All ranks call. A folder of that name from an earlier run is kept under another."""
    _set_aside(folder, "superseded")
    if is_ours:  # empty, this marks the folder as unfinished
        ranks.run_on_rank_0(lambda: (folder / trainer_folder.STATE).mkdir(parents=True))

"""Choosing, opening and preparing a Trainer's `checkpoint-N` folders."""

import os
import re
from pathlib import Path

from transformers.trainer_utils import get_last_checkpoint

from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.formats import trainer_folder
from mastercopy.formats.imports.opening import DEEPSPEED, identify, open_identified
from mastercopy.runtime import ranks
from mastercopy.storage.disk import unused_name

_START_AFRESH = "Leave resume_from_checkpoint out to start afresh."


def check_stock_engine(folder: Path, engine: str) -> None:
    """Raise if Transformers saved the folder's optimizer state under another engine, as it would not be loaded."""
    saved_under = list(trainer_folder.stock_optimizer_files(folder))
    if saved_under and engine not in saved_under:
        raise CheckpointError(
            f"the optimizer state in {folder} was saved by Transformers' own code under {saved_under[0]}, "
            f"and does not load under {engine}. Resume it under the layout that saved it."
        )


def open_portable_state(folder: Path) -> Source | None:
    """Open the fp32 masters and moments that mastercopy's Trainer, or Transformers' under ZeRO, saved in `folder`.

    Return None if only Transformers' own code can resume from the folder. Every rank must call this.
    """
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


def find_on_each_node(given: bool | str | Path, output_dir: str) -> Path:
    """Return the checkpoint folder to resume from under `save_on_each_node`, where nodes share no disk."""
    with ranks.all_or_fail():
        found = get_last_checkpoint(output_dir) if given is True and os.path.isdir(output_dir) else given
        if not found or found is True:
            raise CheckpointError(f"{output_dir} holds no checkpoint. {_START_AFRESH}")
        folder = Path(found)
        if trainer_folder.is_ours(folder) and not trainer_folder.stock_optimizer_files(folder):
            raise CheckpointError(f"{folder} was saved without save_on_each_node, and resumes only without it.")
    if len(ranks.distinct(folder.name)) > 1:
        raise CheckpointError(f"the nodes' latest checkpoints in {output_dir} differ. Name one that all of them have.")
    return folder


def open_latest(run: Path) -> tuple[Path, Source | None]:
    """Return the newest complete `checkpoint-N` folder, and the result of `open_portable_state` for it.

    Damaged folders are skipped and renamed. Any other error stops the run.
    """

    def listed() -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run.glob("checkpoint-*"))
        return sorted(((int(match[1]), str(run / match[0])) for match in matches if match), reverse=True)

    for folder in [Path(name) for _, name in ranks.run_on_rank_0(listed)]:
        try:
            return folder, open_portable_state(folder)
        except DamagedCheckpoint as error:
            ranks.warn(f"resuming skips the checkpoint {folder}: {error}")
            _set_aside(folder, "damaged")
    raise CheckpointError(f"{run} holds no whole checkpoint. {_START_AFRESH}")


def _set_aside(folder: Path, reason: str) -> None:
    """Rename `folder` to `<reason>-<name>-N` if it exists. Every rank must call this."""
    with ranks.all_or_fail():
        if ranks.rank() == 0 and folder.exists():
            os.rename(folder, unused_name(folder.parent, f"{reason}-{folder.name}"))


def prepare_for_saving(folder: Path, is_ours: bool) -> None:
    """Move an existing `folder` aside, so that a save does not overwrite it. Every rank must call this."""
    _set_aside(folder, "superseded")
    if is_ours:  # an empty subfolder marks the checkpoint as unfinished
        ranks.run_on_rank_0(lambda: (folder / trainer_folder.STATE).mkdir(parents=True))

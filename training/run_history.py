"""Choosing the checkpoint that `--resume` continues, and moving aside the others in the run's folder."""

import secrets
from contextlib import closing

from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError
from mastercopy.runs.store import TRACKER, RunStore
from mastercopy.runs.tags import BEST, TAG_NAME, RunId, Tag
from mastercopy.runtime import ranks
from mastercopy.storage.location import Location
from utils import open_source

_AFRESH = "To start afresh, replace --resume by --overwrite."


def latest_checkpoint(folder: RunStore, base: str | None, verifies_first: bool = True) -> Source | None:
    """Open the run's latest undamaged checkpoint, or return None if it has none. Every rank must call this.

    Without `verifies_first`, damage inside a tensor is left for the load to find.
    """
    is_own_by_name = ranks.run_on_rank_0(lambda: _candidates(folder))
    damage: list[DamagedCheckpoint] = []
    for name, is_own in reversed(is_own_by_name.items()):
        try:
            source = open_source(str(folder.folder(name)), base=base, verifies_first=verifies_first or bool(damage))
        except DamagedCheckpoint as error:  # other errors propagate, as the checkpoint may be intact
            ranks.warn(f"resuming skips the checkpoint {folder.folder(name)}: {error}")
            damage.append(error)
            continue
        if not is_own:
            raise _other_run_error(folder, name)
        return source
    if damage:
        problem = f"none of the {len(damage)} checkpoint(s) in {folder.path} can be resumed"
        raise CheckpointError(f"{problem}. The newest: {damage[0]} {_AFRESH}")
    return None


def _candidates(folder: RunStore) -> dict[str, bool]:
    """Map each checkpoint's name, oldest first, to whether this run saved it. Raise if the latest is unclear."""
    tags = folder.checkpoints()
    tracked = folder.tracked()
    for tag in tags:
        may_be_latest = tag in (tracked, tags[-1]) or not TAG_NAME.fullmatch(tag.name)
        if tag.problem and may_be_latest:
            raise CheckpointError(tag.problem)
    readable = [tag for tag in tags if tag.has_manifest]
    run = _run_of(folder, tags) or _unnamed_run(tracked, readable)
    for tag in readable:
        if not (tag.belongs_to(run) or tag.predates(run)):
            raise _other_run_error(folder, tag.name)
        if tag.name.isdecimal() and tag.is_renamed:
            ranks.log(f"Notice: {folder.path / tag.name} holds iteration {tag.iteration}, and counts as that.")
    _check_tracker(folder, tags)
    return {tag.name: tag.belongs_to(run) for tag in tags}


def _unnamed_run(tracked: Tag | None, readable: list[Tag]) -> RunId:
    """Build a run id for release 0.1.0 checkpoints, which record none, from their recorded settings."""
    known = [tracked] if tracked and tracked.settings else readable
    settings = {tag.settings for tag in known if tag.settings}
    return RunId("", readable[-1].iteration if readable else -1, settings.pop() if len(settings) == 1 else "")


def _run_of(folder: RunStore, tags: list[Tag]) -> RunId | None:
    return folder.identity() or next((tag.run for tag in reversed(tags) if tag.run), None)


def _check_tracker(folder: RunStore, tags: list[Tag]) -> None:
    """Report if the tracker file does not name the latest checkpoint. Raise if it is unclear what to resume."""
    named = folder.read_tracker(TRACKER)
    tracked = folder.tracked()
    if tracked and tags and tags[-1].iteration > tracked.iteration:
        if tags[-1].is_renamed and tracked.has_manifest:
            raise CheckpointError(
                f"{folder.path / TRACKER} names {tracked.name}, but {folder.path / tags[-1].name} holds the later "
                f"iteration {tags[-1].iteration}. Move that out of the folder, or name it in that file."
            )
        ranks.log(
            f"Notice: {folder.path / TRACKER} names {tracked.name}, but {tags[-1].name} is later. "
            "To go back to a checkpoint, replace --resume by --load and its folder."
        )
    if named is None or tracked:
        return
    missing = f"{folder.path / TRACKER} names the checkpoint {named[:40]!r}, which is not there"
    if not tags:
        raise CheckpointError(f"{missing}, and the folder holds no other. Put it back. {_AFRESH}")
    ranks.warn(f"{missing}. The latest that is there is {tags[-1].name}.")


def _other_run_error(folder: RunStore, name: str) -> CheckpointError:
    return CheckpointError(
        f"{folder.path / name} was saved by another run, so it is unclear what --resume should continue. "
        "Move it out of that folder, or replace --resume by --load and the checkpoint to continue."
    )


def archive_old_checkpoints(folder: RunStore, continued: Location | None, stem: str) -> tuple[RunId, bool]:
    """Move checkpoints that are later than `continued`, or belong to another run, into `<stem>-N`.

    If `continued` is elsewhere, all checkpoints move. Return the run's id, and whether `continued` is in `folder`.
    Only rank 0 calls this, once loading has succeeded.
    """
    tags = folder.checkpoints()
    own = [tag for tag in tags if continued and folder.folder(tag.name).resolve() == continued.resolve()]
    if not own:
        # A checkpoint that the user renamed stays in place. The new run id marks it as another run's.
        move_aside(folder, [tag.name for tag in tags if TAG_NAME.fullmatch(tag.name)], stem)
        folder.forget()
        return RunId(secrets.token_hex(8)), False
    start = own[-1]
    run = _run_of(folder, tags)
    if run is None or not start.belongs_to(run):
        run = start.run or RunId(secrets.token_hex(8), start.iteration, start.settings)
    later = tags[tags.index(start) + 1 :]
    named = [tag for tag in tags if tag.has_manifest and TAG_NAME.fullmatch(tag.name)]
    foreign = [tag for tag in named if not (tag.belongs_to(run) or tag.predates(run))]
    move_aside(folder, [tag.name for tag in tags if tag in later or tag in foreign], stem)
    if folder.identity() not in (None, run):
        folder.forget()
    folder.track(start.name)
    return run, True


def move_aside(folder: RunStore, names: list[str], stem: str) -> None:
    if names:
        ranks.log(f"Notice: moved the earlier checkpoint(s) {', '.join(names)} to {folder.set_aside(names, stem)}.")


def check_best(folder: RunStore, continued: Location, base: str | None) -> None:
    """Move `best` aside if it is damaged, so that the run makes a new one. Every rank must call this."""
    best = folder.folder(BEST)
    if not ranks.run_on_rank_0(lambda: folder.describe(BEST) is not None and best.resolve() != continued.resolve()):
        return
    try:
        _verify(best, base)
    except DamagedCheckpoint as error:
        ranks.warn(f"the best checkpoint is lost, and the next validation will make a new one: {error}")
        ranks.run_on_rank_0(lambda: move_aside(folder, [BEST], "damaged"))
    except CheckpointError:
        raise
    except MastercopyError as error:  # the checkpoint may be intact, so it is kept as the best
        ranks.warn(f"the final evaluation needs the best checkpoint, unless a later epoch beats it: {error}")


def _verify(checkpoint: Location, base: str | None) -> None:
    """Verify a checkpoint without downloading it. If it is damaged, try to mend it."""
    try:
        source = open_source(str(checkpoint), base=base, verifies_first=False)
        with closing(source):
            source.verify()
    except DamagedCheckpoint:
        open_source(str(checkpoint), base=base).discard()

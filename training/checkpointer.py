"""Saving a run's checkpoints, one at a time, and keeping its best weights for the final evaluation."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from arguments import Settings
from engines import random_state
from mastercopy import CheckpointError
from mastercopy.checkpoint.frozen_files import SharedFiles
from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.reading import OwnCheckpoint
from mastercopy.checkpoint.saving import CheckpointWriter, write_and_publish
from mastercopy.live.loading import load_weights
from mastercopy.live.state import LiveState
from mastercopy.runs.record import Progress, RunRecord
from mastercopy.runs.store import RunStore
from mastercopy.runs.tags import BEST, RunId
from mastercopy.runtime import ranks
from mastercopy.storage import atomic_folder
from mastercopy.storage.location import Location
from training.run_log import format_metrics, summary_folder
from utils import RunState, save_run

new_shared_files = partial(SharedFiles, never=[random_state.FILE_NAME])


@dataclass
class Checkpointer:
    """Saves checkpoints. Every rank must call each method but `has_failed`, `is_overdue`, `discard_unsaved_best`."""

    args: Settings
    state: RunState
    progress: Progress
    record: RunRecord  # the fields that all of this run's checkpoints share
    run: RunId | None  # None if the run saves nothing
    folder: RunStore | None  # None with --no-save
    saved_iteration: int | None = None  # the last iteration that has a numbered checkpoint
    _saved_at: float = field(default_factory=time.monotonic)
    _pending: Future[None] | None = None
    _shared: SharedFiles = field(default_factory=new_shared_files)

    def share_files_of(self, checkpoint: OwnCheckpoint) -> None:
        """Let later saves hard-link the frozen tensors' files in `checkpoint`, and not write them again."""
        self._shared.adopt(checkpoint, self._live())

    def _live(self) -> LiveState:
        return LiveState(self.state.model, self.state.optimizer)

    def save(self, tag: str, rolling: bool = False) -> None:
        """Save under `tag`, once any earlier save has ended. `--async-save` writes in the background.

        Earlier uploads to a bucket keep running, and delay this save only if their queue is full.
        """
        assert self.folder is not None
        self._wait_for_writing()
        progress = self.progress
        record = replace(self.record, iteration=progress.iteration, progress=progress, rolling=rolling, tag=tag)
        is_diverging = self.state.scaler and self.state.scaler.consecutive_overflows
        keep_last = None if is_diverging else self.args.keep_last or None  # the last good checkpoint must stay
        background = self.args.async_save
        place, self._pending = save_run(
            self.folder, self.state, record, self.args, self.run, keep_last, background, self._shared
        )
        self._saved_at = time.monotonic()
        ranks.log(f"{'Saving' if self._pending or self.folder.saves_in_background else 'Saved'} {place}")

    def save_iteration(self, rolling: bool = False) -> None:
        """Save a checkpoint named after the iteration, unless it is already saved or saving is off."""
        if self.args.save and self.saved_iteration != self.progress.iteration:
            self.save(str(self.progress.iteration), rolling)
            self.saved_iteration = self.progress.iteration

    def is_overdue(self) -> bool:
        """Return whether `--save-minutes` have passed since the last save, by this rank's clock."""
        return bool(self.args.save) and 0 < 60 * self.args.save_minutes <= time.monotonic() - self._saved_at

    def has_failed(self) -> bool:
        """Return whether a background save or an upload has ended in an error, which `wait` would raise."""
        if self.folder and self.folder.has_failed():
            return True
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Wait for all background saves and uploads, and raise the error of any that failed."""
        self._wait_for_writing()
        if self.folder:
            self.folder.wait()

    def _wait_for_writing(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    @property
    def _unsaved_best(self) -> Path:
        """The temporary folder that holds the best weights under `--no-save`."""
        return summary_folder(self.args) / ".best"

    @property
    def _best_folder(self) -> Location:
        return self.folder.path / BEST if self.folder else self._unsaved_best

    def save_best(self) -> None:
        if self.args.save:
            self.save(BEST)
        else:
            draft = atomic_folder.FolderDraft(self._unsaved_best)
            write_and_publish(CheckpointWriter(draft, self._live(), {}, with_optimizer=False, shared=self._shared))

    def load_best(self) -> None:
        best = self.progress.best
        if best and best["iteration"] != self.progress.iteration:
            source = open_native(self._best_folder, needs_optimizer=False, verifies_first=False)
            load_weights(self._live(), source)
            source.discard()

    def discard_unsaved_best(self) -> None:
        """Delete the temporary best weights of `--no-save`. This uses no collective, so is safe after an error."""
        if ranks.rank() == 0 and not self.args.save and self._unsaved_best.exists():
            atomic_folder.remove(self._unsaved_best)

    def carry_over_best(self, earlier: RunStore) -> None:
        """Copy the best checkpoint from the `earlier` run folder. If that fails, reset `progress.best`."""
        best = self.progress.best
        if not best or ranks.run_on_rank_0(lambda: self._holds_best(best["iteration"])):
            return
        try:
            self._copy_best(earlier, best["iteration"])
        except CheckpointError as error:
            ranks.warn(f"the best so far ({format_metrics(best['metrics'])}) is forgotten: {error}")
            self.progress.best = None
            self.progress.validations_since_best = 0

    def _holds_best(self, iteration: int) -> bool:
        present = self.folder.describe(BEST) if self.folder else None
        if present and present.iteration != iteration and not present.problem:
            raise CheckpointError(
                f"{self._best_folder} holds iteration {present.iteration}, but this run's best is that of {iteration}. "
                "Put that one back, or move this one out of the folder."
            )
        return present is not None

    def _copy_best(self, folder: RunStore, iteration: int) -> None:
        def find() -> list[str]:
            run = folder.identity()
            own = [tag for tag in folder.checkpoints() if tag.name == BEST or tag.belongs_to(run)]
            return [tag.name for tag in own if tag.iteration == iteration]

        names = ranks.run_on_rank_0(find)
        if not names:
            raise CheckpointError(f"{folder.path} no longer holds its iteration, {iteration}.")
        source = open_native(folder.folder(BEST if BEST in names else names[-1]))
        record = source.record | {"run": self.run and self.run._asdict(), "tag": BEST, "rolling": False}
        draft = self.folder.new_draft(BEST) if self.folder else atomic_folder.FolderDraft(self._unsaved_best)
        write_and_publish(CheckpointWriter(draft, source, record, source.attachments(), shared=new_shared_files()))
        source.discard()

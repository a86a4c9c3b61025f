"""The training loop for both pretraining and finetuning. `training.build` makes the `Trainer`."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from arguments import Settings
from engines import random_state
from engines.engine import MAX_FAILED_STEPS, Engine, retry_overflows
from engines.stop_points import Interrupted, StopPoints
from mastercopy import MastercopyError
from mastercopy.functions import Result
from mastercopy.runs.record import Progress
from mastercopy.runs.tags import BEST
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.evaluation import interruptible
from train_utils import run_step
from training import signals
from training.batches import Batches
from training.checkpointer import Checkpointer
from training.job import Job
from training.run_log import RunLog, Work

LONG_STEP_SECONDS = 4.0  # a signal interrupts only longer steps; shorter ones run to their end


@dataclass
class Trainer:
    """Runs a job from `progress` to its end: training steps, validations and saves."""

    args: Settings
    spec: ModelSpec
    job: Job
    batches: Batches
    engine: Engine
    schedule: Any  # an `AnnealingLR`, or None if the job only evaluates
    progress: Progress
    checkpointer: Checkpointer
    log: RunLog
    _stop_points: StopPoints = field(default_factory=lambda: StopPoints(signals.received))  # for stopping mid-step
    _step_seconds: float = math.inf  # how long the last step took on this rank
    _steps_are_long: bool = True  # whether any rank's last step exceeded LONG_STEP_SECONDS
    _step_votes: tuple[float, ...] = ()  # the ranks' `_own_votes` as the last step summed them, while they are recent
    _skipped_steps: int = 0
    _empty_steps: int = 0  # consecutive steps with no target tokens

    def __post_init__(self) -> None:
        self.engine.model.train()  # only once, as it visits every layer. An evaluation restores the mode

    def train(self) -> bool:
        """Run the job. Return True when it is finished, and False if the run stopped early with a checkpoint."""
        with signals.deferred(), self.log.progress_bar():
            while self.progress.owes_validation or not self.job.is_finished(self.progress):
                with suppress(Interrupted):
                    if not self.progress.owes_validation:
                        self.step()
                    self.validate_and_save()
                cause, is_time_to_save = self._vote()
                if cause:
                    self._stop_early(cause)
                    return False
                if is_time_to_save and not self.job.is_finished(self.progress):
                    self.save(rolling=True)
            self.checkpointer.wait()
        self._warn_if_nothing_was_learnt()
        advice = "with --resume to finish it" if self.checkpointer.run else "again"
        signals.begin_phase(f"the run in its final evaluation. Run the same command {advice}.")
        return True

    def validate_and_save(self) -> None:
        """Validate and save, if due. An interrupted validation is run first when the run resumes."""
        job, progress = self.job, self.progress
        if job.validation_is_due(progress):
            progress.owes_validation = True
            self.validate()
        progress.owes_validation = False
        if job.save_is_due(progress):
            self.save()
        elif job.rolling_save_is_due(progress):
            self.save(rolling=True)

    def step(self) -> Work:
        """Train on the job's next batch, and log the step."""
        started = time.perf_counter()
        lr = self.schedule.get_lr()
        samples, microbatches, own_counts = self.batches.at(self.progress)
        look_ahead = partial(self.batches.build_next, self.progress, samples)
        is_interruptible = self._steps_are_long and len(microbatches) > 1
        stop_point = self._stop_points.reach if is_interruptible else lambda: None
        callbacks = look_ahead, stop_point, lambda: self._own_votes(time.perf_counter() - started)
        attempt = partial(run_step, self.engine, self.schedule, microbatches, own_counts, *callbacks)
        with self.engine.stepping(self.progress), self._undone_if_interrupted() if is_interruptible else nullcontext():
            result = retry_overflows(attempt, self.engine.scaler) if self.args.on_overflow == "retry" else attempt()
        self._step_votes = result.votes
        self._fail_if_steps_stay_empty(result.counts.targets)

        self.progress.iteration += 1
        self.progress.samples += samples
        self.progress.updates += int(lr > 0 and not result.skipped)
        self._skipped_steps += int(result.skipped)
        if result.skipped and result.retries:
            ranks.warn(f"iteration {self.progress.iteration} is skipped: it is not finite even at --min-scale.")
        if not result.counts.targets:
            result = result._replace(loss=math.nan)
        work = Work(result.counts.tokens, result.counts.flops, time.perf_counter() - started)
        self._step_seconds = work.seconds
        self.log.step(result, lr, work)
        self._fail_if_it_ends_diverged(result.loss)
        return work

    @contextmanager
    def _undone_if_interrupted(self) -> Iterator[None]:
        """If the step is interrupted, restore the RNG state and loss scale, so that a resume repeats it."""
        rewind = random_state.bookmark()
        loss_scale = self.engine.scaler.state_dict()
        try:
            yield
        except Interrupted:
            rewind()
            self.engine.scaler.load_state_dict(loss_scale)
            raise

    def validate(self) -> None:
        """Validate, log the metrics, and save the weights as `best` if they beat all earlier ones."""
        self._step_votes = ()
        with interruptible(StopPoints(signals.received)):
            title, metrics = self.job.validate(self.engine.model, self.progress)
        self.progress.owes_validation = False
        self.log.validation(title, metrics)
        has_skipped = self.schedule.num_iters < self.progress.iteration  # skips do not advance the schedule
        if best := self.job.new_best(metrics, self.progress, has_skipped):
            self.progress.best = best
            self.progress.validations_since_best = 0
            self.checkpointer.save_best()
            self.log.best_results()
        elif self.progress.best:
            self.progress.validations_since_best += 1

    def save(self, rolling: bool = False) -> None:
        """Save a numbered checkpoint, unless the last step overflowed and the run is unfinished."""
        if self.args.save:
            self._step_votes = ()
        is_diverging = self.engine.scaler.consecutive_overflows > 0
        if self.args.save and is_diverging and not self.job.is_finished(self.progress):
            ranks.warn(f"iteration {self.progress.iteration} is not saved, as its gradients were not finite.")
        else:
            self.checkpointer.save_iteration(rolling)

    def _own_votes(self, seconds_into_step: float = 0) -> tuple[bool, ...]:
        """Return whether this rank has a Ctrl-C, any signal, a failed save, an overdue save and long steps."""
        received = signals.received()
        saves = self.checkpointer.has_failed(), self.checkpointer.is_overdue()
        is_slow = max(self._step_seconds, seconds_into_step) > LONG_STEP_SECONDS
        return received == signal.SIGINT, received != 0, *saves, is_slow

    def _vote(self) -> tuple[str | None, bool]:
        """Return the reason to stop (or None), and whether `--save-minutes` makes a checkpoint due.

        The answers are summed, since ranks see signals, failed saves and the clock at different times.
        A short step has summed them already. The ranks vote again only if the next step's end may be far off,
        or after other work. A single rank always does, at no cost.
        """
        votes, self._step_votes = self._step_votes, ()
        if not votes or votes[-1] or ranks.world_size() == 1:
            votes = tuple(ranks.all_sum(*self._own_votes()))
        interrupts, signalled, failures, overdue, slow = votes
        self._steps_are_long = bool(slow)
        if failures:
            self.checkpointer.wait()  # raises the failed save's error
        if signalled:
            return "Ctrl-C" if interrupts else "A signal", False
        at_interval = self.args.exit_interval and self.progress.iteration % self.args.exit_interval == 0
        stops = at_interval and not self.job.is_finished(self.progress)
        return "--exit-interval" if stops else None, bool(overdue)

    def _stop_early(self, cause: str) -> None:
        self.checkpointer.save_iteration()
        self.checkpointer.wait()
        advice = "Run the same command with --resume to continue."
        if not self.args.save:
            advice = "With --no-save, nothing is kept."
        ranks.log(f"{cause} stopped the run after iteration {self.progress.iteration}. {advice}")
        if cause == "Ctrl-C" or (cause == "A signal" and not signals.is_listening()):
            raise signals.stopped_error(signal.SIGINT if cause == "Ctrl-C" else signal.SIGTERM)

    def result(self, metrics: dict[str, float]) -> Result:
        """Return the metrics and a checkpoint's path: the best of a finished run, or else the latest."""
        folder = self.checkpointer.folder if self.job.trains else None
        tag = BEST if self.progress.best and self.job.is_finished(self.progress) else str(self.progress.iteration)
        is_saved = folder and tag in ranks.run_on_rank_0(folder.tags)
        return Result(metrics, str((folder.path / tag).resolve()) if folder and is_saved else None)

    def _fail_if_steps_stay_empty(self, num_targets: float) -> None:
        self._empty_steps = 0 if num_targets else self._empty_steps + 1
        if self._empty_steps >= min(MAX_FAILED_STEPS, self.job.iterations):
            raise MastercopyError(
                f"{self._empty_steps} steps in a row had no token to learn from: the texts are too short for their "
                "spans. Raise --seq-length, or mask shorter spans."
            )

    def _fail_if_it_ends_diverged(self, loss: float) -> None:
        """Fail if the run's last step overflowed, and either its loss is not finite or no update was ever applied."""
        ends_on_overflow = self.job.is_finished(self.progress) and self.engine.scaler.consecutive_overflows
        if ends_on_overflow and not (self.schedule.num_iters and math.isfinite(loss)):
            raise self.engine.divergence_error()

    def _warn_if_nothing_was_learnt(self) -> None:
        if self._skipped_steps and not self.progress.updates:
            ranks.warn("the steps overflowed and were skipped, so nothing was learnt. Lower the loss scale.")
        elif self.progress.iteration and not self.progress.updates:
            ranks.warn("every step had a rate of 0, so nothing was learnt. Train longer, or change --warmup or --lr.")

"""The one training loop."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any

from torch import Tensor, nn

import mpu
from arguments import FINETUNE, PRETRAIN
from arguments.parser import note_idle_flags
from mastercopy import ranks
from mastercopy.device import current_device
from mastercopy.errors import MastercopyError
from mastercopy.tags import RunId
from model.flops import training_flops
from train_utils import get_model, load_pretrained, setup_model_and_optimizer, train_step
from training import run_history, signals
from training.blueprint import Blueprint
from training.continuation import continued_progress, follow_the_global_batch, updates_made
from training.engine import PATIENCE, Update
from training.engines import engine_of
from training.job import Job, Pass, global_batch_size
from training.origin import Origin, open_source, run_folder
from training.overflow import step_with_retries
from training.run_log import RunLog, Work
from utils import load_checkpoint, save_checkpoint


class Trainer:
    """A model with its optimizer, loaded from its origin and ready for `job`. Use it as a context manager."""

    def __init__(self, blueprint: Blueprint, origin: Origin, job: Job) -> None:
        self.args = args = replace(blueprint.args, train_iters=job.iterations)
        self._job, self._config = job, blueprint.config
        self._saving: Future[None] | None = None
        note_idle_flags(args)
        self.progress = continued_progress(args, origin, job)
        self.updates = updates_made(origin)  # those that changed the weights: at a rate above 0, and not skipped
        self._skipped_steps = 0
        left = job.steps_left(self.progress)
        self.log = RunLog(args, self.progress, self.progress.iteration + left if left else job.iterations)
        self._last_loss, self._empty_steps = 0.0, 0
        has_weights = bool(origin.pretrained or origin.loaded)
        self.optimizer: Any = None
        self.schedule: Any = None
        if args.program == FINETUNE and not args.epochs and has_weights:  # it only evaluates, and needs no masters
            self.model = get_model(args, for_inference=blueprint)
        else:
            self.model, self.optimizer, self.schedule = setup_model_and_optimizer(
                args, blueprint=blueprint, fresh_weights=not has_weights
            )
        if origin.pretrained:
            load_pretrained(self.model, origin.pretrained, args)
        if origin.loaded:
            load_checkpoint(
                self.model, self.optimizer, self.schedule, args, source=origin.loaded, exactly=origin.continues
            )
        if origin.loaded and origin.continues and self.schedule and not job.is_finished(self.progress):
            follow_the_global_batch(args, origin.loaded, job, self.progress, self.schedule)
        for source in filter(None, (origin.pretrained, origin.loaded)):
            source.close()
        self.run: RunId | None = None
        own_past = origin.resumed
        if args.save and (job.iterations or args.program == PRETRAIN):
            folder = run_folder(args)
            stem = "damaged" if origin.resumed else "superseded"
            self.run, own_past = run_history.archive_old_checkpoints(folder, origin.continued, stem)
            if origin.resumed and origin.continued:
                run_history.check_best(folder, origin.continued, open_source)
        self._saved_at = self.progress.iteration if own_past and job.is_finished(self.progress) else None
        self.log.begin(args, own_past, job.is_finished(self.progress))
        if origin.continues and job.is_finished(self.progress):
            ranks.log("Notice: nothing is left to train. --train-iters and --epochs count from the start of the run.")

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.log.close()
        # A checkpoint on its way is worth having, whatever failed.
        with suppress(Exception) if error else nullcontext():
            self.wait_for_save()

    def train(self) -> bool:
        """Gives True when the job is finished, and False when the run stopped early with a checkpoint."""
        args, job, progress = self.args, self._job, self.progress
        with signals.deferred() as received, self.log.showing_progress():
            while not job.is_finished(progress):
                self.step()
                if job.is_finished(progress):
                    self._refuse_a_diverged_end()
                job.after_step(self)
                # Signals and background failures reach the ranks at different times, so they vote.
                failed = self._saving is not None and self._saving.done() and self._saving.exception() is not None
                interrupts, stops, failures = ranks.all_sum(received() == signal.SIGINT, received() != 0, failed)
                if failures:
                    self.wait_for_save()
                at_exit_interval = args.exit_interval and progress.iteration % args.exit_interval == 0
                if interrupts:
                    self._stop_early("Ctrl-C")
                    raise KeyboardInterrupt
                if stops or (at_exit_interval and not job.is_finished(progress)):
                    self._stop_early("A signal" if stops else "--exit-interval")
                    return False
            self.wait_for_save()
        if self._skipped_steps and not self.updates:
            ranks.warn("the steps overflowed and were skipped, so nothing was learnt. Lower the loss scale.")
        elif progress.iteration and not self.updates:
            ranks.warn(
                "every step had a rate of 0, so nothing was learnt. Take more steps, or change --warmup or --lr."
            )
        advice = "with --resume to finish it" if self.run else "again"
        signals.begin_phase(f"in its final evaluation. Run the same command {advice}.")
        return True

    def _refuse_a_diverged_end(self) -> None:
        """A run may end before the engine's patience does."""
        engine = engine_of(self.model, self.optimizer)
        if engine.scaler.consecutive_overflows and not (self.schedule.num_iters and math.isfinite(self._last_loss)):
            raise engine.divergence()

    def step(self) -> Work:
        started, lr = time.perf_counter(), self.schedule.get_lr()
        samples, passes = self._job.next_step(self.progress)
        batches = [each.batch for each in passes if each.terms]
        totals = ranks.all_sum(
            sum(each.terms for each in passes),
            sum(len(batch.tokens) for batch in batches),
            sum(training_flops(self._config, batch) for batch in batches),
        )
        count, tokens, flops = (total / mpu.get_model_parallel_world_size() for total in totals)
        self._empty_steps = 0 if count else self._empty_steps + 1
        if self._empty_steps >= min(PATIENCE, self._job.iterations):
            raise MastercopyError(
                f"{self._empty_steps} steps in a row had no token to learn from: the texts are too short for their "
                "spans. Raise --seq-length, or hide shorter spans."
            )
        # The engines average over passes and ranks; this turns that into the mean over the global batch.
        weight = len(passes) * mpu.get_data_parallel_world_size() / max(count, 1)

        def forward_step(queue: Iterator[Pass], model: nn.Module, *_: Any) -> tuple[Tensor, None, None]:
            batch, loss, _terms = next(queue)
            return loss(model(batch.to(current_device())).float()) * weight, None, None

        def run_batch() -> float:
            result = train_step(iter(passes), self.model, self.optimizer, self.schedule, self.args, None, forward_step)
            return float(result[0])

        self.model.train()
        loss, update = self._update(run_batch)
        self.progress.iteration += 1
        self.progress.samples += samples
        self.updates += lr > 0 and not update.skipped
        self._skipped_steps += update.skipped
        self._last_loss = loss if count else math.nan
        work = Work(tokens, flops, time.perf_counter() - started)
        self.log.step(self._last_loss, lr, update, work)
        return work

    def _update(self, run_batch: Callable[[], float]) -> tuple[float, Update]:
        engine = engine_of(self.model, self.optimizer)
        if self.args.on_overflow == "skip":
            return run_batch(), engine.last_update
        loss, update = step_with_retries(engine, run_batch)
        if update.skipped and update.retries:
            ranks.warn(f"iteration {self.progress.iteration + 1} is skipped: it is not finite even at --min-scale.")
        return loss, update

    def _stop_early(self, cause: str) -> None:
        self.save(even_if_diverging=True)
        self.wait_for_save()
        advice = (
            "Run the same command with --resume to continue." if self.args.save else "Without --save, nothing is kept."
        )
        ranks.log(f"{cause} stopped the run after iteration {self.progress.iteration}. {advice}")

    def save(self, tag: str | None = None, *, rolling: bool = False, even_if_diverging: bool = False) -> None:
        """Save under `tag`, or the iteration's number. A rolling checkpoint lasts until the next numbered one."""
        iteration = self.progress.iteration
        if not self.args.save or (tag is None and self._saved_at == iteration):
            return
        diverging = engine_of(self.model, self.optimizer).scaler.consecutive_overflows > 0
        if diverging and tag is None and not (even_if_diverging or self._job.is_finished(self.progress)):
            ranks.warn(f"iteration {iteration} is not saved, as its gradients were not finite.")
            return
        self.wait_for_save()
        folder = run_folder(self.args)
        name = ranks.run_on_rank_0(lambda: folder.prepare(tag or str(iteration), self.run))
        progress = {"progress": asdict(self.progress), "data": self._job.data, "rolling": rolling}
        progress |= {"updates": self.updates, "global_batch_size": global_batch_size(self.args)}
        self._saving = save_checkpoint(
            iteration,
            self.model,
            self.optimizer,
            self.schedule,
            replace(self.args, keep_last=None) if diverging else self.args,  # the last good one must stay
            name,
            progress=progress,
            run=self.run,
            background=self.args.async_save,
        )
        if tag is None:
            self._saved_at = iteration
        ranks.log(f"{'Saving' if self._saving else 'Saved'} {folder.path / name}")

    def wait_for_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

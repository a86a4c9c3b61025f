"""The one training loop."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future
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
from model.flops import training_flops
from train_utils import get_model, load_pretrained, setup_model_and_optimizer, train_step
from training.blueprint import Blueprint
from training.continuation import continued_progress
from training.engine import PATIENCE
from training.engines import engine_of
from training.job import Job, Pass
from training.origin import Origin, clear_the_way, run_folder
from training.process import stop_signals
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
        self.log = RunLog(args, self.progress, job.iterations)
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
        writes = args.save and (job.iterations or args.program == PRETRAIN)
        own_past = clear_the_way(args, origin) if writes else origin.resumed
        self._saved_at = self.progress.iteration if own_past and job.is_finished(self.progress) else None
        self.log.begin(args, own_past, job.is_finished(self.progress))
        if origin.continues and job.is_finished(self.progress):
            ranks.say("Notice: nothing is left to train. --train-iters and --epochs count from the start of the run.")

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.log.close()
        if error is None:
            self.wait_for_save()

    def train(self) -> bool:
        """Gives True when the job is finished, and False when the run stopped early with a checkpoint."""
        args, job, progress = self.args, self._job, self.progress
        with stop_signals() as signalled, self.log.showing_progress():
            while not job.is_finished(progress):
                self.step()
                if job.is_finished(progress):
                    self._refuse_a_diverged_end()
                job.after_step(self)
                # Signals and background failures reach the ranks at different times, so they vote.
                failed = self._saving is not None and self._saving.done() and self._saving.exception() is not None
                signals, failures = ranks.total(signalled.is_set(), failed)
                if failures:
                    self.wait_for_save()
                at_exit_interval = args.exit_interval and progress.iteration % args.exit_interval == 0
                if signals or (at_exit_interval and not job.is_finished(progress)):
                    self._stop_early("A signal" if signals else "--exit-interval")
                    return False
            self.wait_for_save()
        if progress.iteration and self.schedule and not self.schedule.num_iters and not args.no_load_lr_scheduler:
            ranks.warn("every step overflowed and was skipped, so nothing was learnt. Lower --initial-loss-scale.")
        return True

    def _refuse_a_diverged_end(self) -> None:
        """A run may end before the engine's patience does."""
        engine = engine_of(self.model, self.optimizer)
        if engine.scaler.futile_steps and not (self.schedule.num_iters and math.isfinite(self._last_loss)):
            raise engine.divergence()

    def step(self) -> Work:
        started, lr = time.perf_counter(), self.schedule.get_lr()
        samples, passes = self._job.next_step(self.progress)
        batches = [each.batch for each in passes if each.terms]
        totals = ranks.total(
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

        self.model.train()
        loss, _, _ = train_step(iter(passes), self.model, self.optimizer, self.schedule, self.args, None, forward_step)
        self.progress.iteration += 1
        self.progress.samples += samples
        update = engine_of(self.model, self.optimizer).last_update
        self._last_loss = float(loss) if count else math.nan
        work = Work(tokens, flops, time.perf_counter() - started)
        self.log.step(self._last_loss, lr, update, work)
        return work

    def _stop_early(self, cause: str) -> None:
        self.save(even_if_diverging=True)
        self.wait_for_save()
        advice = (
            "Run the same command with --resume to continue." if self.args.save else "Without --save, nothing is kept."
        )
        ranks.say(f"{cause} stopped the run after iteration {self.progress.iteration}. {advice}")

    def save(self, tag: str | None = None, *, rolling: bool = False, even_if_diverging: bool = False) -> None:
        """Save under `tag`, or the iteration's number. A rolling checkpoint lasts until the next numbered one."""
        iteration = self.progress.iteration
        if not self.args.save or (tag is None and self._saved_at == iteration):
            return
        diverging = engine_of(self.model, self.optimizer).scaler.futile_steps > 0
        if diverging and tag is None and not (even_if_diverging or self._job.is_finished(self.progress)):
            ranks.warn(f"iteration {iteration} is not saved, as its gradients were not finite.")
            return
        self.wait_for_save()
        progress = {"progress": asdict(self.progress), "data": self._job.data, "rolling": rolling}
        self._saving = save_checkpoint(
            iteration,
            self.model,
            self.optimizer,
            self.schedule,
            replace(self.args, keep_last=None) if diverging else self.args,  # the last good one must stay
            tag,
            progress=progress,
            background=self.args.async_save,
        )
        if tag is None:
            self._saved_at = iteration
        ranks.say(f"{'Saving' if self._saving else 'Saved'} {run_folder(self.args).path / (tag or str(iteration))}")

    def wait_for_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

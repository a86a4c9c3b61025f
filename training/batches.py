"""Prefetching the next step's batch while the device is busy with the current step."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from engines.microbatch import Counts, Microbatch
from mastercopy import MastercopyError
from mastercopy.runs.record import Progress
from model.spec import ModelSpec
from training.job import Job


class StepBatch(NamedTuple):
    samples: int  # the step's samples on all ranks together
    microbatches: list[Microbatch]  # in pinned memory
    counts: Counts


class Batches:
    """Builds a job's batches and caches the latest, so that a batch can be prefetched.

    There is no background thread: it would compete with kernel launches for the GIL.
    """

    def __init__(self, job: Job, spec: ModelSpec) -> None:
        self._job = job
        self._spec = spec
        self._kept: dict[tuple[int, int], StepBatch] = {}

    def at(self, progress: Progress) -> StepBatch:
        """Return the batch of the step that follows `progress`."""
        position = progress.iteration, progress.samples
        if position not in self._kept:
            self._kept = {position: self._build(progress)}
        return self._kept[position]

    def build_next(self, progress: Progress, samples: int) -> None:
        """Build the next step's batch, if there is one. `samples` is the size of the present step."""
        later = replace(progress, iteration=progress.iteration + 1, samples=progress.samples + samples)
        if not self._job.is_finished(later):
            with suppress(MastercopyError):  # bad data raises at its own step, after the current step is saved
                self.at(later)

    def _build(self, progress: Progress) -> StepBatch:
        samples, microbatches = self._job.next_batch(progress)
        scored = [each.batch for each in microbatches if each.num_targets]
        counts = Counts(
            targets=sum(each.num_targets for each in microbatches),
            tokens=sum(len(batch.tokens) for batch in scored),
            flops=sum(self._spec.family.training_flops(self._spec.config, batch) for batch in scored),
        )
        return StepBatch(samples, [each._replace(batch=each.batch.pinned()) for each in microbatches], counts)

"""`Job`, the interface through which the loop runs pretraining or finetuning."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

from torch import nn

from arguments.settings import FLAGS
from engines.microbatch import Microbatch
from mastercopy.runs.record import Best, Progress, RunRecord


class Job(ABC):
    """A run's data, and when to validate and save. The training loop calls a job, and never the reverse."""

    iterations: int  # the total number of steps in the run
    data: dict[str, str]  # fingerprints of what must not change when a run is resumed
    trains = True  # False if the job only evaluates
    task_flags: Container[str] = FLAGS  # the task-dependent flags that this job reads
    label_tokens: Sequence[int] = ()  # the tokens of a cloze task's label words
    task_file: dict[str, Any] | None = None  # the content of a user's task file, which checkpoints record
    targets: dict[str, Any] | None = None  # what the head of a table's task predicts, which checkpoints record
    keeps_head: bool = True  # whether a starting model's head of the right size is trained further
    blend: dict[str, Any] | None = None  # pretraining only: the read position in each corpus

    def flag_values(self) -> dict[str, Any]:
        """Return the flag values that the job derives, such as `train_iters`."""
        return {"train_iters": self.iterations}

    def changed_data(self, record: RunRecord) -> list[str]:
        """Return the keys of `data` whose fingerprints differ from the checkpoint's."""
        recorded = record.data or {}
        if record.run is None:  # release 0.1.0 recorded fewer fingerprints
            recorded = self.data | recorded
        return [name for name, fingerprint in self.data.items() if recorded.get(name) != fingerprint]

    @abstractmethod
    def next_batch(self, progress: Progress) -> tuple[int, list[Microbatch]]:
        """Return the next step's global batch size, and this rank's microbatches."""

    @abstractmethod
    def save_is_due(self, progress: Progress) -> bool:
        """Return whether to save a numbered checkpoint after this step."""

    def rolling_save_is_due(self, progress: Progress) -> bool:
        """Return whether to save a rolling checkpoint, which the next save replaces."""
        return False

    def validation_is_due(self, progress: Progress) -> bool:
        return False

    def validate(self, model: nn.Module, progress: Progress) -> tuple[str, dict[str, float]]:
        """Run the validation, and return its title for the log and its metrics."""
        raise NotImplementedError

    def new_best(self, metrics: dict[str, float], progress: Progress, has_skipped: bool) -> Best | None:
        """Return a new `Best` if `metrics` beat `progress.best`. Return None otherwise, or if the job keeps no best."""
        return None

    def steps_left(self, progress: Progress) -> int:
        return max(0, self.iterations - progress.iteration)

    def is_finished(self, progress: Progress) -> bool:
        return self.steps_left(progress) == 0

    def fraction_done(self, progress: Progress) -> float | None:
        """Return the fraction of its samples that the run has seen, if its length is counted in samples."""
        return None

"""The interface that every finetuning task implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import nn

from arguments import Settings
from engines.microbatch import Microbatch
from mastercopy import MastercopyError
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.backbone import PromptConfig
from model.spec import ModelSpec
from tasks.evaluation import map_batches, run_model
from tasks.metrics import Metric

TRAIN, DEV, TEST = "train", "dev", "test"
STEMS = {TRAIN: ("train",), DEV: ("val", "dev", "validation", "valid"), TEST: ("test",)}  # accepted file stems


class Report(Protocol):
    """What a run's final evaluation says beyond its metrics."""

    def summary(self) -> list[str]:
        """Return the lines for the log."""

    def files(self) -> dict[str, str | bytes]:
        """Return the content of the report's files, by name."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # empty for a split without labels
    files: dict[str, str]  # predictions, by file name
    report: Report | None = None


def default_batch(args: Settings, size: int) -> dict[str, Any]:
    """Return `size` as the default global batch, or more if the ranks or their given microbatches need that."""
    if args.is_set("gradient_accumulation_steps"):
        return {}
    replicas = 1 if args.is_rank_invariant else max(1, ranks.launched_size() // args.model_parallel_size)
    per_rank = args.batch_size if args.is_set("batch_size") else 1
    return {"global_batch_size": max(size, per_rank * replicas)}


class Task(ABC):
    """A finetuning task: it reads its splits, turns examples into microbatches, and evaluates a model."""

    scored_by: Sequence[Metric]  # the task's metrics; the first one selects the best epoch
    breaks_ties_by: Sequence[Metric] = ()  # otherwise the earlier of two equally good validations stays the best
    num_classes: int | None = None  # outputs of a classifier head, if the task needs one
    label_tokens: Sequence[int] = ()  # the tokens of a cloze pattern's label words
    prompt: PromptConfig | None = None  # the continuous prompt, if the task's pattern uses one
    trains = True
    has_report = False  # whether the evaluation of a labelled split comes with a `Report`
    own_flags: Sequence[str] = ()  # the `per_task` flags that this task reads
    holds_out = False  # whether the validation split is a share of the training files
    task_file: dict[str, Any] | None = None  # the parsed JSON of a user-defined task, if any

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        self.args = args
        self.spec = spec
        self.tokenizer = spec.tokenizer
        self.framing = spec.framing
        self.eval_batch_size = args.eval_batch_size or args.batch_size

    @staticmethod
    def defaults(args: Settings, has_lora: bool) -> dict[str, Any]:
        """Return the task's own defaults for training flags, such as its learning rate."""
        return {}

    @abstractmethod
    def files(self, split: str) -> list[Path]:
        """Return the files that a split is read from, whether or not they exist."""

    @abstractmethod
    def load(self, split: str) -> int:
        """Read and check a split, before any model is built. Return the number of its examples."""

    @abstractmethod
    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        """Score the model on a loaded split. Every rank must call this."""

    def fit_lengths(self) -> None:  # noqa: B027
        """Derive from the data any sequence lengths that no flag sets. Call this after loading all splits."""

    def flag_values(self) -> dict[str, Any]:
        """Return the flag values that the task derived itself, to be saved in the checkpoint."""
        return {}

    def identity(self) -> str:
        """Return a string of the task settings that must not change when a run resumes."""
        return str(self.args.task).lower()

    def fingerprints(self, split: str) -> dict[str, str]:
        """Return named fingerprints of anything besides `identity()` and the files that affects a split's examples."""
        return {}

    def recorded_targets(self) -> dict[str, Any] | None:
        """Return what the task has learnt of its targets from the data, for a checkpoint to record."""
        return None

    def keeps_head(self, start: RunRecord) -> bool:
        """Return whether to train the starting model's head further, if it has the right size."""
        return True

    def is_labelled(self, split: str) -> bool:
        return True

    def majority_metrics(self, split: str) -> dict[str, float]:
        """Return the metrics of always predicting the split's commonest label, or {} without fixed labels."""
        return {}

    def training_length(self, example: int) -> int:
        """Estimate a training example's length in tokens, to balance each batch across the ranks."""
        return 1

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        """Build a microbatch from the examples at these indices, as for training. `examples` may be empty."""
        raise NotImplementedError

    def trainable_examples(self, split: str) -> int:
        """Make a loaded, labelled split ready for `microbatch`, and return the number of its examples there."""
        raise NotImplementedError

    def mean_loss(self, model: nn.Module, split: str) -> float:
        """Return training's loss on a held-out split, without dropout. Every rank must call this."""

        def summed(examples: Sequence[int]) -> list[tuple[float, int]]:
            batch, loss, num_targets = self.microbatch(examples, 0, split)
            return [(float(loss(run_model(model, batch))), num_targets)]

        sums = map_batches(model, range(self.trainable_examples(split)), self.eval_batch_size, summed)
        total, count = (sum(each[part] for each in sums) for part in (0, 1))
        if not count:
            raise MastercopyError(f"{self.files(split)[0]} has no target to take a loss on. Use other data.")
        if not math.isfinite(total):
            raise MastercopyError("the held-out loss is not finite. Lower --lr; in fp16, try --bf16 or --fp32-modules.")
        return total / count

    @property
    def metric_names(self) -> list[str]:
        return [metric.key for metric in self.scored_by]

    @property
    def model_spec(self) -> ModelSpec:
        return self.spec.with_head(self.num_classes).with_prompt(self.prompt)

    @property
    def data_dir(self) -> Path:
        if not self.args.data_dir:
            raise MastercopyError(f"--data-dir is missing. Give the folder of the data of {self.args.task}.")
        if not Path(self.args.data_dir).is_dir():
            raise MastercopyError(f"--data-dir {self.args.data_dir} is not a folder.")
        return Path(self.args.data_dir)

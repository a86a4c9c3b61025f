"""What finetuning needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from arguments import Settings
from data_utils.tokenizer import Tokenizer
from mastercopy.errors import MastercopyError
from training.job import Pass

TRAIN, DEV, TEST = "train", "dev", "test"
STEMS = {TRAIN: ("train",), DEV: ("val", "dev", "validation", "valid"), TEST: ("test",)}  # of a split's files


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # empty for a split without labels
    files: dict[str, str]  # predictions, by file name


class Task(ABC):
    metric_names: Sequence[str]  # the first picks the best epoch
    num_classes: int | None = None  # outputs of a classifier head, if the task needs one
    trains = True
    own_flags: Sequence[str] = ()  # of the flags that only some tasks read, those that this one does

    def __init__(self, args: Settings, tokenizer: Tokenizer) -> None:
        self.args, self.tokenizer = args, tokenizer

    @abstractmethod
    def files(self, split: str) -> list[Path]:
        """The files that a split is read from, whether or not they exist."""

    @abstractmethod
    def load(self, split: str) -> int:
        """Read and check a split, before any model is built. Gives the number of its examples."""

    @abstractmethod
    def evaluate(self, model: nn.Module, split: str) -> Evaluation: ...

    def identity(self) -> str:
        """What, beside its data, must stay the same for a run to be continued."""
        return str(self.args.task).lower()

    def fingerprints(self, split: str) -> dict[str, str]:
        """Of what decides a loaded split's examples, beside `identity` and the `files`. The keys name them."""
        return {}

    def is_labelled(self, split: str) -> bool:
        return True

    def training_length(self, example: int) -> int:
        """Roughly its tokens, by which the ranks' shares of a batch are balanced."""
        return 1

    def training_pass(self, examples: Sequence[int], epoch: int) -> Pass:
        raise NotImplementedError

    @property
    def data_dir(self) -> Path:
        if not self.args.data_dir:
            raise MastercopyError(f"--data-dir is missing. Give the folder of the data of {self.args.task}.")
        if not Path(self.args.data_dir).is_dir():
            raise MastercopyError(f"--data-dir {self.args.data_dir} is not a folder.")
        return Path(self.args.data_dir)

    @property
    def eval_batch_size(self) -> int:
        return self.args.eval_batch_size or self.args.batch_size

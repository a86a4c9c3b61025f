"""The Python functions `pretrain`, `finetune` and `predict`. They import the trainer on first use."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """The final metrics and checkpoint of a training run."""

    metrics: dict[str, float]  # the checkpoint's validation metrics, plus test metrics prefixed with "test_"
    checkpoint: str | None  # path or URL of the best checkpoint (or the last, if no best); None if none was saved


def _trainer() -> Any:
    return importlib.import_module("mastercopy.trainer.commands.functions")


def pretrain(**flags: Any) -> Result:
    """Run `mastercopy pretrain`. Pass `--train-iters 100` as `train_iters=100`. Every rank must call this."""
    return _trainer().pretrain(flags)


def finetune(**flags: Any) -> Result:
    """Run `mastercopy finetune`. Pass `--cloze-eval` as `cloze_eval=True`. Every rank must call this."""
    return _trainer().finetune(flags)


def predict(
    checkpoint: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]], **flags: Any
) -> Iterator[dict[str, Any]]:
    """Yield each row with the columns that `mastercopy predict` adds. The calling process does all the work."""
    return _trainer().predict(checkpoint, rows, flags)

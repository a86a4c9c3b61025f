"""`pretrain`, `finetune` and `predict`. The trainer is imported when the first of them is called."""

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """What a run has left."""

    metrics: dict[str, float]  # of the checkpoint's validation, and with the prefix "test_" those of the test split
    checkpoint: str | None  # the path or URL of the best checkpoint, else of the last, or None if none was saved


def _trainer() -> Any:
    return importlib.import_module("mastercopy.trainer.commands.functions")


def pretrain(**flags: Any) -> Result:
    """Run `mastercopy pretrain`, with `train_iters=100` for `--train-iters 100`. Every rank must call this."""
    return _trainer().pretrain(flags)


def finetune(**flags: Any) -> Result:
    """Run `mastercopy finetune`, with `cloze_eval=True` for `--cloze-eval`. Every rank must call this."""
    return _trainer().finetune(flags)


def predict(
    checkpoint: str | os.PathLike[str], rows: Iterable[Mapping[str, Any]], **flags: Any
) -> Iterator[dict[str, Any]]:
    """Yield each row with the columns that `mastercopy predict` adds. The calling process does all the work."""
    return _trainer().predict(checkpoint, rows, flags)

"""What a table's head predicts: one label, a set of labels or a number. Each has its loss, decision and scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_utils.batching import Ids
from data_utils.readers.row import Row
from tasks.choices.row_task import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activated
from tasks.metrics import Metric
from tasks.table.cells import Cells, LabelCells, LabelSetCells, NumberCells
from tasks.table.holding_out import quantile_strata
from tasks.table.labels import check_label_sets, check_numbers, labels_of
from tasks.table.reading import Table
from tasks.table.scores import LabelScores, NumberScores, Scores, Target

_DIGITS = 6  # of a predicted number, counted from the first digit of the targets' standard deviation


@dataclass
class Targets(ABC):
    name: ClassVar[str]  # the value of --task
    problem_type: ClassVar[str]
    scored_by: ClassVar[Sequence[Metric]]
    cells: ClassVar[type[Cells]]

    labels: list[str]  # one for each of the head's outputs. A regression has its column's name
    mean: float = 0.0  # the head predicts (number - mean) / scale
    scale: float = 1.0
    _indices: dict[str, int] = field(default_factory=dict)  # of the labels' spellings that have been met

    @staticmethod
    @abstractmethod
    def labels_of(table: Table) -> list[str]:
        """Check the targets of a training table, and name the head's outputs."""

    def _index(self, spelling: str, where: str) -> int:
        """Find a label in any file. A file other than the training table may spell it a little differently."""
        self._indices = self._indices or {label: index for index, label in enumerate(self.labels)}
        if spelling not in self._indices:
            self._indices[spelling] = Row([("label", spelling)], where).choice("label", self.labels)
        return self._indices[spelling]

    def adopt(self, table: Table) -> None:
        """Make a table's targets indices into `labels`."""
        if table.spellings:
            indices = np.array([self._index(*each) for each in table.spellings.items()])
            table.targets.items[:] = indices[table.targets.items.astype(int)]

    def target_of(self, found: list[Any] | None, where: str) -> Target | None:
        """Convert what `cells` has read from one row."""
        return found and [self._index(each, where) if isinstance(each, str) else each for each in found]

    def strata(self, table: Table) -> Ids:
        """Return the stratum of each usable row, which is its rarest label."""
        labels = table.targets.items.astype(int)
        rarity = np.argsort(np.bincount(labels), kind="stable").argsort()
        strata = np.full(len(table.keys), len(self.labels))
        np.minimum.at(strata, table.targets.owners, rarity[labels])
        return strata[table.usable_rows()]

    def fit(self, values: np.ndarray) -> None:  # noqa: B027
        """Learn what is needed from all of the training rows' targets."""

    def balancing_weights(self, values: np.ndarray, rows: int) -> Tensor:
        """Return the weight of each label under `--class-weights balanced`."""
        raise NotImplementedError

    def _counts(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.bincount(values.astype(int), minlength=len(self.labels))).float().clamp(min=1)

    @abstractmethod
    def as_tensor(self, targets: Sequence[Target]) -> Tensor:
        """Return the rows' targets in the form that `losses` takes."""

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return each row's loss, given `logits` of [rows, outputs]."""

    def outputs(self, logits: Tensor) -> Tensor:
        """Return probabilities, or numbers in their own units."""
        return activated(logits.double(), self.problem_type) * self.scale + self.mean

    @abstractmethod
    def decide(self, outputs: Sequence[float]) -> Target:
        """Return the prediction that one row's `outputs` stand for."""

    @abstractmethod
    def shown(self, target: Target) -> Any:
        """Return a target as a user's file has it."""

    def new_scores(self) -> Scores:
        return LabelScores(self.labels, self.scored_by)


class Classes(Targets):
    name = "classify"
    problem_type = SINGLE_LABEL
    scored_by = (Metric.MACRO_F1, Metric.ACCURACY)
    cells = LabelCells
    labels_of = staticmethod(labels_of)

    def balancing_weights(self, values: np.ndarray, rows: int) -> Tensor:
        return rows / (len(self.labels) * self._counts(values))

    def as_tensor(self, targets: Sequence[Target]) -> Tensor:
        return torch.tensor([int(label) for (label,) in targets])

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return F.cross_entropy(logits.float(), targets, weights, reduction="none")

    def decide(self, outputs: Sequence[float]) -> Target:
        return [outputs.index(max(outputs))]

    def shown(self, target: Target) -> str:
        return self.labels[int(target[0])]


class LabelSets(Targets):
    name = "multilabel"
    problem_type = MULTI_LABEL
    scored_by = (Metric.MACRO_F1, Metric.MICRO_F1, Metric.ACCURACY)
    cells = LabelSetCells

    @staticmethod
    def labels_of(table: Table) -> list[str]:
        labels = labels_of(table)
        check_label_sets(table, labels)
        return labels

    def balancing_weights(self, values: np.ndarray, rows: int) -> Tensor:
        """The rows that have a label then count as much for it as those that lack it."""
        counts = self._counts(values)
        return (rows - counts).clamp(min=1) / counts

    def as_tensor(self, targets: Sequence[Target]) -> Tensor:
        marks = np.zeros((len(targets), len(self.labels)), np.float32)
        for row, labels in zip(marks, targets, strict=True):
            row[list(map(int, labels))] = 1
        return torch.from_numpy(marks)

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none", pos_weight=weights).mean(1)

    def decide(self, outputs: Sequence[float]) -> Target:
        return [index for index, probability in enumerate(outputs) if probability > 0.5]

    def shown(self, target: Target) -> list[str]:
        return [self.labels[int(index)] for index in sorted(target)]


class Numbers(Targets):
    name = "regress"
    problem_type = REGRESSION
    scored_by = (Metric.RMSE, Metric.MAE, Metric.PEARSON, Metric.SPEARMAN)
    cells = NumberCells

    @staticmethod
    def labels_of(table: Table) -> list[str]:
        check_numbers(table)
        return list(table.columns.labels)

    def strata(self, table: Table) -> Ids:
        return quantile_strata(table.targets.items)

    def fit(self, values: np.ndarray) -> None:
        # Exact sums give the same bits on every machine, and for the rows in any order.
        self.mean = math.fsum(values) / len(values)
        self.scale = math.sqrt(math.fsum((values - self.mean) ** 2) / len(values)) or 1.0

    def as_tensor(self, targets: Sequence[Target]) -> Tensor:
        return torch.tensor([(value - self.mean) / self.scale for (value,) in targets])

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return (logits.float().squeeze(1) - targets).square()

    def decide(self, outputs: Sequence[float]) -> Target:
        return [round(outputs[0], _DIGITS - math.floor(math.log10(self.scale)))]

    def shown(self, target: Target) -> float:
        return target[0]

    def new_scores(self) -> Scores:
        return NumberScores(self.labels[0])


KINDS: dict[str, type[Targets]] = {kind.name: kind for kind in (Classes, Numbers, LabelSets)}

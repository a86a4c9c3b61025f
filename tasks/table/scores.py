"""Scoring a table's predictions. The metrics are those of scikit-learn and SciPy."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tasks.metrics import Metric

Target = Sequence[float]  # the indices of a row's labels, or its one number
Outcomes = Counter[tuple[frozenset[int], frozenset[int]]]  # counts of (true labels, predicted labels)


class ClassScores(NamedTuple):
    hits: int
    rows: int  # that have the label
    predicted: int

    @property
    def precision(self) -> float:
        return self.hits / max(1, self.predicted)

    @property
    def recall(self) -> float:
        return self.hits / max(1, self.rows)

    @property
    def f1(self) -> float:
        return 2 * self.hits / max(1, self.rows + self.predicted)


class LabelScores:
    """Scores rows that each have a set of labels. In plain classification, every set has one."""

    def __init__(self, labels: Sequence[str], scored_by: Sequence[Metric]) -> None:
        self.labels = labels
        self._scored_by = scored_by
        self._outcomes: Outcomes = Counter()

    def add(self, true: Target, predicted: Target) -> None:
        self._outcomes[frozenset(map(int, true)), frozenset(map(int, predicted))] += 1

    def by_class(self) -> dict[int, ClassScores]:
        """Score each label that some row has, or is given."""
        hits, rows, predictions = (Counter[int]() for _ in range(3))
        for (true, predicted), count in self._outcomes.items():
            for counter, labels in ((hits, true & predicted), (rows, true), (predictions, predicted)):
                counter.update(dict.fromkeys(labels, count))
        return {each: ClassScores(hits[each], rows[each], predictions[each]) for each in sorted(rows | predictions)}

    def confusions(self) -> Counter[tuple[int, int]]:
        """Count the rows that miss one label and wrongly get another, by that pair."""
        pairs: Counter[tuple[int, int]] = Counter()
        for (true, predicted), count in self._outcomes.items():
            pairs.update(dict.fromkeys(product(true - predicted, predicted - true), count))
        return pairs

    def metrics(self) -> dict[str, float]:
        classes = list(self.by_class().values()) or [ClassScores(0, 0, 0)]
        exact = sum(count for (true, predicted), count in self._outcomes.items() if true == predicted)
        values = {
            Metric.MACRO_F1: fmean(each.f1 for each in classes),
            Metric.MICRO_F1: ClassScores(*map(sum, zip(*classes, strict=True))).f1,
            Metric.ACCURACY: 100 * exact / self._outcomes.total(),
        }
        return {metric.key: values[metric] for metric in self._scored_by}

    def baseline(self) -> dict[str, float]:
        """Return the metrics of giving every row the commonest label."""
        classes = self.by_class()
        commonest = frozenset(sorted(classes, key=lambda label: -classes[label].rows)[:1])
        constant = LabelScores(self.labels, self._scored_by)
        for (true, _), count in self._outcomes.items():
            constant._outcomes[true, commonest] += count
        return constant.metrics()


class NumberScores:
    def __init__(self, name: str) -> None:
        self.name = name
        self.true = array("d")
        self.predicted = array("d")

    def add(self, true: Target, predicted: Target) -> None:
        self.true.extend(true)
        self.predicted.extend(predicted)

    def metrics(self) -> dict[str, float]:
        true, predicted = np.array(self.true), np.array(self.predicted)
        by_rank = _correlation(_ranks(true), _ranks(predicted))
        return _errors(predicted - true) | {
            Metric.PEARSON.key: _correlation(true, predicted),
            Metric.SPEARMAN.key: by_rank,
        }

    def baseline(self) -> dict[str, float]:
        """Return the errors of giving every row the mean."""
        true = np.array(self.true)
        return _errors(true.mean() - true)


Scores = LabelScores | NumberScores


def _errors(differences: np.ndarray) -> dict[str, float]:
    return {Metric.RMSE.key: float(np.sqrt(np.mean(differences**2))), Metric.MAE.key: float(np.abs(differences).mean())}


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either side is constant."""
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank the values. Equal ones share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]

"""Metric names, whether higher or lower is better, and the functions that compute SuperGLUE's metrics."""

import math
import re
import string
import unicodedata
from collections import Counter
from enum import Enum
from typing import Any

Tally = Counter[tuple[Any, Any]]  # counts of (true label, prediction) pairs
LOWER_IS_BETTER = True
_OTHER_PROGRAMS_LOSSES = ("loss", "ppl", "perplexity")  # suffixes of lower-is-better metrics in external results


class Metric(Enum):
    """A metric's key in the results, and whether lower is better. Add a member to declare a new metric."""

    ACCURACY = "accuracy"
    MACRO_F1 = "f1-macro"
    MICRO_F1 = "f1-micro"
    RMSE = "rmse", LOWER_IS_BETTER
    MAE = "mae", LOWER_IS_BETTER
    PEARSON, SPEARMAN = "pearson", "spearman"
    MULTIRC_F1, MULTIRC_EXACT, MULTIRC_ACCURACY = "f1a", "em", "acc"
    RECORD_EXACT, RECORD_F1 = "EM", "F1"
    ROUGE_1, ROUGE_2, ROUGE_L = "rouge-1", "rouge-2", "rouge-l"
    LOSS = "loss", LOWER_IS_BETTER
    MEAN_LOSS = "avg loss", LOWER_IS_BETTER
    PERPLEXITY = "ppl", LOWER_IS_BETTER
    ADJUSTED_PERPLEXITY = "adjusted ppl", LOWER_IS_BETTER

    def __init__(self, key: str, lower_is_better: bool = False) -> None:
        self.key = key
        self.lower_is_better = lower_is_better


def merit(key: str, value: float) -> float:
    """Return a sort key for a metric's value: higher is better, and NaN is worst. Use it for every ranking."""
    if math.isnan(value):
        return -math.inf
    declared = {metric.key: metric.lower_is_better for metric in Metric}
    return -value if declared.get(key, key.endswith(_OTHER_PROGRAMS_LOSSES)) else value


def format_score(value: float) -> str:
    """Give a score four decimals. An error in very small units gets four digits instead."""
    return f"{value:.4g}" if 0 < abs(value) < 1e-4 else f"{value:.4f}"


def baseline_answer(key: str) -> str:
    """Name the constant answer that a metric's baseline gives."""
    return "the mean" if key in (Metric.RMSE.key, Metric.MAE.key) else "the commonest label"


def accuracy(tally: Tally) -> float:
    return 100.0 * sum(count for (gold, predicted), count in tally.items() if gold == predicted) / tally.total()


def f1(tally: Tally, positive: object) -> float:
    """Return the F1 score of the class `positive`, from 0 to 1."""
    hits = tally[positive, positive]
    return 2 * hits / sum(count * pair.count(positive) for pair, count in tally.items()) if hits else 0.0


def macro_f1(tally: Tally) -> float:
    """Return the mean F1 score of the classes that occur in the labels or the predictions."""
    classes = dict.fromkeys(pair[side] for side in (0, 1) for pair in tally)
    return sum(f1(tally, each) for each in classes) / len(classes)


def answer_words(text: str) -> list[str]:
    """Split an answer into lower-case words, without accents, punctuation and articles."""
    letters = (c for c in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(c))
    return re.sub(r"\b(a|an|the)\b", " ", "".join(c for c in letters if c not in string.punctuation)).split()


def word_f1(gold: str, predicted: str) -> float:
    """Return the F1 score of the overlap between two answers' words, from 0 to 1."""
    gold_words, predicted_words = answer_words(gold), answer_words(predicted)
    hits = sum((Counter(gold_words) & Counter(predicted_words)).values())
    return 2 * hits / (len(gold_words) + len(predicted_words)) if hits else 0.0

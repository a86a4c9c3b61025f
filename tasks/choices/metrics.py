"""The metrics of SuperGLUE."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence


def accuracy(gold: Sequence[object], predicted: Sequence[object]) -> float:
    """Return the percentage of predictions that are right."""
    return 100.0 * sum(g == p for g, p in zip(gold, predicted, strict=True)) / len(gold)


def f1(gold: Sequence[object], predicted: Sequence[object], positive: object) -> float:
    """Return the F1 score of the class `positive`, from 0 to 1."""
    hits = sum(g == p == positive for g, p in zip(gold, predicted, strict=True))
    return 2 * hits / (gold.count(positive) + predicted.count(positive)) if hits else 0.0


def macro_f1(gold: Sequence[object], predicted: Sequence[object]) -> float:
    """Return the mean F1 score of the classes that occur in the labels or the predictions."""
    classes = dict.fromkeys([*gold, *predicted])
    return sum(f1(gold, predicted, each) for each in classes) / len(classes)


def answer_words(text: str) -> list[str]:
    """Split an answer into lower-case words, without accents, punctuation and articles."""
    letters = (c for c in unicodedata.normalize("NFKD", text.lower()) if not unicodedata.combining(c))
    return re.sub(r"\b(a|an|the)\b", " ", "".join(c for c in letters if c not in string.punctuation)).split()


def word_f1(gold: str, predicted: str) -> float:
    """Return the F1 score of the overlap between two answers' words, from 0 to 1."""
    gold_words, predicted_words = answer_words(gold), answer_words(predicted)
    hits = sum((Counter(gold_words) & Counter(predicted_words)).values())
    return 2 * hits / (len(gold_words) + len(predicted_words)) if hits else 0.0

"""The metrics of SuperGLUE."""

import re
import string
import unicodedata
from collections import Counter
from typing import Any

Tally = Counter[tuple[Any, Any]]  # how often each label got each prediction


def accuracy(tally: Tally) -> float:
    """Return the percentage of predictions that are right."""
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

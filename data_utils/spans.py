"""Choosing the spans that blank infilling masks. A span is a half-open range of token positions."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from data_utils.batching import Ids
from data_utils.tokenizer import Tokenizer

Span = tuple[int, int]
MASK_RATIO = 0.15
LONGEST_SHORT_SPAN = 39


def _documents(text: Ids, tokenizer: Tokenizer, stop: int) -> list[Span]:
    """Return the spans of `text[:stop]` between its CLS and EOS tokens."""
    borders = np.flatnonzero((text[:stop] == tokenizer["ENC"]) | (text[:stop] == tokenizer["eos"])).tolist()
    return [(left + 1, right) for left, right in pairwise([-1, *borders, stop]) if right > left + 1]


@cache
def _length_distribution(mean: float) -> np.ndarray:
    """Return the cumulative Poisson distribution over the lengths 1 to LONGEST_SHORT_SPAN."""
    weights = np.cumsum([mean**k / math.factorial(k) for k in range(1, LONGEST_SHORT_SPAN + 1)])
    return weights / weights[-1]


def draw_lengths(total: int, mean: float, rng: Generator) -> list[int]:
    """Draw Poisson span lengths until they add up to at least `total`, and return them in random order."""
    lengths = np.searchsorted(_length_distribution(mean), rng.random(total)) + 1
    return rng.permutation(lengths[: np.searchsorted(lengths.cumsum(), total) + 1]).tolist()


def place_randomly(lengths: Sequence[int], text: Ids, tokenizer: Tokenizer, rng: Generator) -> list[Span]:
    """Place spans of the given lengths at random, without touching each other or crossing a document boundary.

    Each document is masked up to MASK_RATIO of its length. The longest document takes all remaining spans.
    The result is sorted, and empty if the spans do not fit.
    """
    documents = sorted(_documents(text, tokenizer, len(text) - 1), key=lambda span: span[1] - span[0])
    spans: list[Span] = []
    unplaced = np.array(lengths, dtype=np.int64)
    for start, stop in documents:
        quota = int((stop - start) * MASK_RATIO)
        is_longest = (start, stop) == documents[-1]
        count = len(unplaced) if is_longest else int(np.searchsorted(unplaced.cumsum(), quota, "right"))
        here, unplaced = unplaced[:count], unplaced[count:]
        free = stop - start - int(here.sum()) - (count - 1)
        if free < 0:
            return []
        taken_before = (here + 1).cumsum() - (here + 1)  # tokens used by earlier spans, plus a gap after each
        starts = start + np.sort(rng.integers(free + 1, size=count)) + taken_before
        spans += zip(starts.tolist(), (starts + here).tolist(), strict=True)
    return sorted(spans)


def choose_sentences(text: Ids, ratio: float, tokenizer: Tokenizer, rng: Generator) -> list[Span]:
    """Choose random sentences until they cover `ratio` of the text, and return their spans in order."""
    found: list[Span] = []
    for start, stop in _documents(text, tokenizer, len(text)):
        ends = (start + 1 + np.flatnonzero(tokenizer.ends_sentence[text[start : stop - 1]])).tolist()
        found += pairwise([start, *ends, stop])
    shuffled = [found[index] for index in rng.permutation(len(found))]
    totals = np.cumsum([stop - start for start, stop in shuffled])
    return sorted(shuffled[: np.searchsorted(totals, int(ratio * len(text))) + 1])

"""Choosing the spans that blank infilling hides. A span is a half-open range of places."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.random import Generator

from data_utils.batching import Ids
from data_utils.tokenizer import Tokenizer

Span = tuple[int, int]
MASKED_SHARE = 0.15
LONGEST_SHORT_SPAN = 39


def _documents(text: Ids, tokenizer: Tokenizer, stop: int) -> list[Span]:
    """The runs of ordinary tokens before `stop`."""
    frames = np.flatnonzero((text[:stop] == tokenizer["ENC"]) | (text[:stop] == tokenizer["eos"])).tolist()
    return [(a + 1, b) for a, b in zip([-1, *frames], [*frames, stop], strict=True) if b > a + 1]


@cache
def _length_distribution(mean: float) -> np.ndarray:
    """Cumulative Poisson probabilities of 1 to LONGEST_SHORT_SPAN."""
    weights = np.cumsum([mean**k / math.factorial(k) for k in range(1, LONGEST_SHORT_SPAN + 1)])
    return weights / weights[-1]


def short_lengths(total: int, mean: float, rng: Generator) -> list[int]:
    """Lengths drawn until they reach `total`, in random order."""
    lengths = np.searchsorted(_length_distribution(mean), rng.random(total)) + 1
    return rng.permutation(lengths[: np.searchsorted(lengths.cumsum(), total) + 1]).tolist()


def placed(lengths: Sequence[int], text: Ids, tokenizer: Tokenizer, rng: Generator) -> list[Span]:
    """Spans that neither touch each other nor leave their document. None at all if they do not fit."""
    documents = sorted(_documents(text, tokenizer, len(text) - 1), key=lambda span: span[1] - span[0])
    spans: list[Span] = []
    waiting = np.array(lengths, dtype=np.int64)
    for start, stop in documents:
        quota = int((stop - start) * MASKED_SHARE)
        count = (
            len(waiting) if (start, stop) == documents[-1] else int(np.searchsorted(waiting.cumsum(), quota, "right"))
        )
        here, waiting = waiting[:count], waiting[count:]
        free = stop - start - int(here.sum()) - (count - 1)
        if free < 0:
            return []
        starts = start + np.sort(rng.integers(free + 1, size=count)) + (here + 1).cumsum() - (here + 1)
        spans += zip(starts.tolist(), (starts + here).tolist(), strict=True)
    return sorted(spans)


def sentences(text: Ids, share: float, tokenizer: Tokenizer, rng: Generator) -> list[Span]:
    found: list[Span] = []
    for start, stop in _documents(text, tokenizer, len(text)):
        ends = (start + 1 + np.flatnonzero(tokenizer.ends_sentence[text[start : stop - 1]])).tolist()
        found += zip([start, *ends], [*ends, stop], strict=True)
    shuffled = [found[index] for index in rng.permutation(len(found))]
    totals = np.cumsum([stop - start for start, stop in shuffled])
    return sorted(shuffled[: np.searchsorted(totals, int(share * len(text))) + 1])

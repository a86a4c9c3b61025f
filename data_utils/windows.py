"""The text of pretraining samples. Each depends on the seed and its own number alone."""

import numpy as np
import xxhash
from numpy.random import Generator

from data_utils.batching import Ids, Sample, ids
from data_utils.corpus import Corpus
from data_utils.tokenizer import Tokenizer


def permuted(index: int, count: int, key: int) -> int:
    """Entry `index` of a keyed permutation of range(count), with no table: a Feistel network."""
    half = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(f"{key}/{turn}/{right}".encode()) & mask)
        index = left << half | right
        if index < count:
            return index


class LeftToRight:
    """Each pass cuts the corpus into windows from a new offset, and visits each once in a new order."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, length: int, seed: int, one_document: bool) -> None:
        self._corpus, self._end, self._length, self._seed = corpus, tokenizer["eos"], length, seed
        self._one_document = one_document

    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        return [sample for number in own for sample in self._window(number)]

    def _window(self, number: int) -> list[Sample]:
        count = -(-self._corpus.size // self._length)
        lap, index = divmod(number, count)
        key = xxhash.xxh3_64_intdigest(f"{self._seed}/{lap}".encode())
        start = (key + permuted(index, count, key) * self._length) % self._corpus.size
        text = self._corpus.stream(start, self._length + 1, self._end)
        borders = np.flatnonzero((text[1:-1] == self._end) & self._one_document) + 1
        return [
            Sample.left_to_right(text[a : b + 1]) for a, b in zip([0, *borders], [*borders, len(text)], strict=True)
        ]


class FramedText:
    """GLM's text: documents drawn in proportion to their length, each between CLS and EOS, cut at sentences."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, length: int, one_document: bool, non_sentence_start: float
    ) -> None:
        self._corpus, self._tokenizer, self._length = corpus, tokenizer, length
        self._one_document, self._non_sentence_start = one_document, non_sentence_start

    def draw(self, rng: Generator) -> Ids:
        start, end = [self._tokenizer["ENC"]], [self._tokenizer["eos"]]
        parts: list[Ids] = []
        room = self._length
        while room > 1:
            document = self._corpus.document(self._corpus.document_at(int(rng.integers(self._corpus.size))))
            whole = len(document) + 2 <= room
            if not whole and not parts:
                document = document[window_start(document, room - 1, self._tokenizer, rng, self._non_sentence_start) :]
            parts.append(cut_back(ids(np.concatenate([start, document[:room], end])), room, self._tokenizer))
            room -= len(parts[-1])
            if self._one_document or not whole:
                break
        return np.concatenate(parts)


def window_start(text: np.ndarray, length: int, tokenizer: Tokenizer, rng: Generator, anywhere: float = 0.0) -> int:
    """A random start for a window, moved to a nearby start of a sentence except with probability `anywhere`."""
    start = int(rng.integers(max(0, len(text) - length) + 1))
    if rng.random() < anywhere or start == 0:
        return start
    if rng.random() < 0.5:
        ahead = np.flatnonzero(tokenizer.ends_sentence[text[start - 1 : start - 1 + length // 2]])
        return start + int(ahead[0]) if len(ahead) else start
    earliest = max(0, start - length // 2)
    behind = np.flatnonzero(tokenizer.ends_sentence[text[earliest:start]])
    return earliest + int(behind[-1]) + 1 if len(behind) else start if earliest else 0


def cut_back(text: Ids, length: int, tokenizer: Tokenizer) -> Ids:
    """At most `length` tokens, ending with a sentence unless that leaves under half."""
    if len(text) <= length:
        return text
    ends = np.flatnonzero(tokenizer.ends_sentence[text[:length]]) + 1
    return text[: ends[-1] if len(ends) and ends[-1] >= length // 2 else length]

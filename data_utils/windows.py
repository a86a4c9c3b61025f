"""Choosing the text of each pretraining sample, from only the seed and the sample's number."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import xxhash
from numpy.random import Generator

from data_utils.batching import Ids, Sample, ids
from data_utils.blend import BlendPosition
from data_utils.corpus import Corpus
from data_utils.corpus_cache import Document
from data_utils.tokenizer import Tokenizer


class Sampler(Protocol):
    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        """Return this rank's samples. `own` holds their numbers, and `everyone` the step's numbers on all ranks."""


def permuted_index(index: int, count: int, key: int) -> int:
    """Return entry `index` of a pseudorandom permutation of range(count), using a Feistel network seeded by `key`."""
    half = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_number in range(4):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(f"{key}/{round_number}/{right}".encode()) & mask)
        index = left << half | right
        if index < count:
            return index


@dataclass
class CausalSampler:
    """Draws fixed-length token windows from one corpus, for causal pretraining.

    Each epoch cuts the corpus into windows from a new offset, and visits each window once, in a new order.
    """

    corpus: Corpus
    tokenizer: Tokenizer
    length: int
    seed: int
    one_document: bool  # whether to split each window into one sample per document
    at_every_end_token: bool = False  # whether to also split windows at end tokens inside a document

    def window(self, number: int) -> list[Sample]:
        eos = self.tokenizer["eos"]
        count = -(-self.corpus.size // self.length)  # rounded up
        epoch, index = divmod(number, count)
        key = xxhash.xxh3_64_intdigest(f"{self.seed}/{epoch}".encode())
        start = (key + permuted_index(index, count, key) * self.length) % self.corpus.size
        text, ends = self.corpus.stream(start, self.length + 1, eos)
        ends = np.flatnonzero(text == eos).tolist() if self.at_every_end_token else ends
        borders = [end for end in ends if 0 < end < self.length] if self.one_document else []
        return [Sample.left_to_right(text[first : last + 1]) for first, last in pairwise([0, *borders, len(text)])]


@dataclass
class CausalBlend:
    """Draws causal pretraining samples from a weighted blend, with one `CausalSampler` per corpus."""

    samplers: Sequence[CausalSampler]
    order: BlendPosition

    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        turns = (self.order[number] for number in own)
        return [sample for corpus, ordinal in turns for sample in self.samplers[corpus].window(ordinal)]


@dataclass
class DocumentSampler:
    """Draws texts for GLM pretraining: whole documents where they fit, each between CLS and EOS."""

    corpus: Corpus
    tokenizer: Tokenizer
    length: int
    one_document: bool
    non_sentence_start: float  # the probability that a window may start in the middle of a sentence

    def draw(self, rng: Generator) -> Ids:
        """Draw documents, weighted by length, to fill up to `length` tokens. Cuts prefer sentence boundaries."""
        cls, eos = self.tokenizer["ENC"], self.tokenizer["eos"]
        parts: list[Ids] = []
        room = self.length
        while room > 1:
            document = self.corpus.document(self.corpus.document_at(int(rng.integers(self.corpus.size))))
            fits = len(document) + 2 <= room
            start = 0
            if not (fits or parts):
                start = window_start(document, room - 1, self.tokenizer, rng, self.non_sentence_start)
            framed = ids(np.concatenate([[cls], document[start : start + room], [eos]]))
            parts.append(truncate_at_sentence(framed, room, self.tokenizer))
            room -= len(parts[-1])
            if self.one_document or not fits:
                break
        return np.concatenate(parts)


def window_start(text: Document, length: int, tokenizer: Tokenizer, rng: Generator, anywhere: float = 0.0) -> int:
    """Draw a window's start and snap it to a nearby sentence start. `anywhere` is the chance of not snapping."""
    start = int(rng.integers(max(0, len(text) - length) + 1))
    if rng.random() < anywhere or start == 0:
        return start
    if rng.random() < 0.5:
        ahead = np.flatnonzero(tokenizer.ends_sentence[text[start - 1 : start - 1 + length // 2]])
        return start + int(ahead[0]) if len(ahead) else start
    earliest = max(0, start - length // 2)
    behind = np.flatnonzero(tokenizer.ends_sentence[text[earliest:start]])
    if len(behind):
        return earliest + int(behind[-1]) + 1
    return start if earliest else 0  # the start of the text is also the start of a sentence


def truncate_at_sentence(text: Ids, length: int, tokenizer: Tokenizer) -> Ids:
    """Truncate to at most `length` tokens. Cut at a sentence end if that keeps at least half of `length`."""
    if len(text) <= length:
        return text
    ends = np.flatnonzero(tokenizer.ends_sentence[text[:length]]) + 1
    return text[: ends[-1] if len(ends) and ends[-1] >= length // 2 else length]

"""Reading Megatron's .bin/.idx corpora, with a spot check that the ids match the run's tokenizer."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import Excerpt, TokenisedFile
from data_utils.megatron_index import map_pair
from data_utils.tokenizer import Tokenizer
from mastercopy import MastercopyError
from mastercopy.runtime import ranks

_SAMPLES = 128  # the tokenizer check reads this many windows, and this many document endings
_WINDOW = 256
_FEWEST_ENDINGS = 8  # an unknown id counts as an end token only if this many documents end in it
_EDGE = 3  # tokens ignored at each end of a window, which may cut a word or a character
_MOST_RETOKENISED = 0.01
_LEAST_SKEW = 20  # in natural text, the top token count is at least this many times the median count
_UNKNOWN_PIECE = "\u2047"  # what SentencePiece decodes an unknown character to
_REMEDY = "Give the --tokenizer-type and --tokenizer-model-type that it was made with"


@dataclass(frozen=True)
class IndexedFile(TokenisedFile):
    """A Megatron .bin/.idx corpus. `read` range-checks the ids lazily, because a full scan would be slow."""

    path: str = ""
    vocabulary_size: int = 0
    end_token: int = -1  # `document` strips this id from the end of each document

    def document(self, index: int) -> Excerpt:
        start, stop = self.bounds(index)
        return Excerpt(self.read, range(start, stop - int(self.tokens[stop - 1] == self.end_token)))

    def read(self, part: slice) -> Ids:
        tokens = ids(self.tokens[part])
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self.vocabulary_size:
            place = part.start + int(((tokens < 0) | (tokens >= self.vocabulary_size)).argmax())
            where = f"token {place:,}, in document {int(np.searchsorted(self.ends, place, 'right')):,}"
            found = f"{self.path} holds the id {self.tokens[place]} ({where}, from 0)"
            problem = f"{found}, but the tokenizer has only {self.vocabulary_size:,} tokens"
            raise MastercopyError(f"{problem}. {_REMEDY} or, if those are right, a copy that is not damaged.")
        return tokens


def open_indexed(prefix: str, tokenizer: Tokenizer, judge_vocabulary: bool = True) -> IndexedFile:
    """Memory-map a .bin/.idx pair. Refuse a damaged pair, or one whose ids seem to come from another tokenizer."""
    tokens, ends = map_pair(prefix)
    file = IndexedFile(tokens, ends, "", path=f"{prefix}.bin", vocabulary_size=tokenizer.min_vocab_size)
    starts = _spaced(len(tokens), len(tokens) // _WINDOW + 1)
    windows = [file.read(slice(start, start + _WINDOW)) for start in starts]
    last_places = ends[_spaced(len(ends), len(ends))] - 1
    endings = [int(file.read(slice(place, place + 1))[0]) for place in last_places]
    texts = [text for start, window in zip(starts, windows, strict=True) for text in _texts(window, start, ends)]
    end_token = _end_token(endings, texts, tokenizer)
    has_foreign_end = end_token not in (None, *tokenizer.end_ids)
    if judge_vocabulary:
        _judge_vocabulary(prefix, texts, tokenizer, has_foreign_end)
    if has_foreign_end:
        ends_in = f"the documents of {prefix} end in id {end_token}, which is not the tokenizer's end token"
        advice = "Check that the tokenizer is the right one"
        ranks.warn_once(f"{ends_in}, {tokenizer['eos']}, and is read as that. {advice}.")
    digest = xxhash.xxh3_128(ends.data)
    digest.update(np.concatenate(windows).data)
    end = tokenizer["eos"] if end_token is None else end_token
    return replace(file, fingerprint=digest.hexdigest(), has_end_tokens=end_token is not None, end_token=end)


def _spaced(count: int, wanted: int) -> list[int]:
    """Return `min(wanted, _SAMPLES)` evenly spaced indices in range(count)."""
    chosen = min(wanted, _SAMPLES)
    return [index * count // chosen for index in range(chosen)]


def _texts(window: Ids, start: int, ends: np.ndarray) -> list[Ids]:
    """Split a window of tokens at document boundaries, and drop the last token of each piece."""
    first, last = np.searchsorted(ends, [start, start + len(window)], "right")
    return [part[:-1] for part in np.split(window, ends[first:last] - start) if len(part) > 1]


def _end_token(endings: list[int], texts: list[Ids], tokenizer: Tokenizer) -> int | None:
    """Return the end-of-document id that Megatron's preprocessor appended, or None if there is none."""
    token, count = Counter(endings).most_common(1)[0]
    if token in tokenizer.end_ids:
        return token if 2 * count > len(endings) else None
    is_only_at_ends = count == len(endings) >= _FEWEST_ENDINGS and not any(token in text for text in texts)
    # Every document may also end in a full stop, which must not be taken for an end token.
    is_last_id = all(text.max() < token for text in texts)
    return token if is_only_at_ends and texts and (is_last_id or not tokenizer.ends_sentence[token]) else None


def _judge_vocabulary(prefix: str, texts: list[Ids], tokenizer: Tokenizer, has_foreign_end: bool) -> None:
    """Check the tokenizer by decoding and re-encoding the texts. Only the right tokenizer reproduces the ids.

    Ids above the sample's highest are ignored: the corpus may have been made with a prefix of this vocabulary.
    """
    if not texts:
        return
    sample = np.concatenate(texts)
    highest = sample.max()
    decoded = [tokenizer.decode(text.tolist()) for text in texts]
    changed = 0
    for text, words, again in zip(texts, decoded, tokenizer.encode_batch(decoded, continuing=True), strict=True):
        if _UNKNOWN_PIECE not in words:
            counted = Counter(token for token in again[_EDGE:-_EDGE] if token < highest)
            changed += (counted - Counter(text.tolist())).total()
    if changed <= _MOST_RETOKENISED * len(sample):
        return
    example = max(decoded, key=len)[:60]
    problem = f"{prefix} seems to be of another vocabulary: {tokenizer.spec.type} would not have given these ids"
    problem += f", which it reads as {example!r}"
    counts = np.unique(sample, return_counts=True)[1]
    if has_foreign_end or counts.max() >= _LEAST_SKEW * np.median(counts):
        raise MastercopyError(f"{problem}. {_REMEDY}, or add --ignore-vocabulary.")
    ranks.warn_once(f"{problem}. It is taken all the same, as they may be made-up ids that are no text.")

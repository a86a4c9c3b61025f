"""Training on Megatron's .bin and .idx pairs. A sample is checked against the run's tokenizer."""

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

_SAMPLES = 128  # the check reads this many windows, and as many ends of documents
_WINDOW = 256
_FEWEST_ENDINGS = 8  # an unknown id counts as an end token only if this many documents end in it
_EDGE = 3  # tokens at each end of a window, where it may cut a word or a character
_MOST_RETOKENISED = 0.01
_LEAST_SKEW = 20  # natural text's commonest token occurs at least this many times as often as its median
_UNKNOWN_PIECE = "\u2047"  # SentencePiece's text for a character that it lacks
_REMEDY = "Give the --tokenizer-type and --tokenizer-model-type that it was made with"


@dataclass(frozen=True)
class IndexedFile(TokenisedFile):
    """The ids of a pair. Checking all at the start would be slow, so `read` checks them."""

    path: str = ""
    vocabulary_size: int = 0
    end_token: int = -1  # `document` leaves out this token at a document's end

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
    """Map a pair. Refuse it if it is cut or damaged, or if a sample shows it to be of another vocabulary."""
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
    """Return `wanted` numbers below `count`, evenly spaced from 0, or `_SAMPLES` if that is fewer."""
    chosen = min(wanted, _SAMPLES)
    return [index * count // chosen for index in range(chosen)]


def _texts(window: Ids, start: int, ends: np.ndarray) -> list[Ids]:
    """Cut a window into its documents' parts, each without its last token."""
    first, last = np.searchsorted(ends, [start, start + len(window)], "right")
    return [part[:-1] for part in np.split(window, ends[first:last] - start) if len(part) > 1]


def _end_token(endings: list[int], texts: list[Ids], tokenizer: Tokenizer) -> int | None:
    """Return the id that the preprocessor put after each document, or None if it put none."""
    token, count = Counter(endings).most_common(1)[0]
    if token in tokenizer.end_ids:
        return token if 2 * count > len(endings) else None
    is_only_at_ends = count == len(endings) >= _FEWEST_ENDINGS and not any(token in text for text in texts)
    # A full stop may be the last token of every document too.
    is_last_id = all(text.max() < token for text in texts)
    return token if is_only_at_ends and texts and (is_last_id or not tokenizer.ends_sentence[token]) else None


def _judge_vocabulary(prefix: str, texts: list[Ids], tokenizer: Tokenizer, has_foreign_end: bool) -> None:
    """Decode the texts and encode them again. The right tokenizer gives the same ids, and another does not.

    New ids above the corpus's highest do not count: it may have been made with only the first part of this vocabulary.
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

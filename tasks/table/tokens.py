"""A table's texts as tokens. They are made once, into the cache, so that memory does not grow with them."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import Parts, TokenCache, TokenisedFile
from mastercopy.runtime.messages import quiet
from tasks.choices.dataset import Example
from tasks.choices.encoding import NO_TOKENS, Encoding, Text
from tasks.table.columns import Columns

_RULES_VERSION = 1  # raise it when a row would get other tokens, so that no old cache entry is used
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 4096
_SAMPLED_ROWS = 1000
_HEAD = 3  # a stored row begins with `Text.truncated`, `Text.is_pair` and its first text's length


@dataclass(frozen=True)
class RowTokens:
    file: TokenisedFile

    def __len__(self) -> int:
        return len(self.file.ends)

    def __getitem__(self, row: int) -> Text:
        stored = ids(self.file.document(row))
        truncated, is_pair, first_length = stored[:_HEAD].tolist()
        pieces = np.split(stored[_HEAD:], [first_length])
        return Text(pieces, -1, NO_TOKENS, bool(truncated), NO_TOKENS, bool(is_pair))

    def length(self, row: int) -> int:
        start, stop = self.file.bounds(row)
        return stop - start

    def share_of(self, token: int | None) -> float:
        """Estimate which share of the tokens is `token`, from evenly spaced rows."""
        rows = range(0, len(self), max(1, len(self) // _SAMPLED_ROWS))
        sampled = np.concatenate([piece for row in rows for piece in self[row].pieces])
        return np.count_nonzero(sampled == token) / max(1, len(sampled))

    def count_truncated(self, rows: Ids) -> int:
        starts = np.concatenate([[0], self.file.ends[:-1]])
        return int(self.file.tokens[starts[rows]].sum())


def cached_tokens(paths: Sequence[Path], columns: Columns, needs_labels: bool, encoding: Encoding) -> RowTokens:
    """Return the tokens of every row in `paths`, labelled or not."""
    spec, dataset = encoding.spec, encoding.dataset
    reading = list(columns.texts), list(columns.labels), list(columns.names), codecs.lookup(columns.encoding).name
    fitting = type(encoding).__name__, spec.seq_length, encoding.added_tokens(), spec.framing.tokenizer_frames
    settings = "table", _RULES_VERSION, spec.tokenizer.fingerprint, reading, needs_labels, fitting, dataset.folds_quotes

    def parts() -> Parts:
        rows = (row for path in paths for row in columns.rows(path, needs_labels))
        with quiet():  # the first pass has logged the files' notices
            for examples in _in_batches(dataset.examples(rows, training=False)):
                stored = [_stored(text) for (text,) in encoding.encode(examples)]
                yield np.concatenate(stored, dtype=np.int32), np.cumsum(list(map(len, stored)))

    cache = TokenCache(dataset.args.cache_folder)
    return RowTokens(cache.tokens(", ".join(map(str, paths)), paths, settings, parts()))


def _stored(text: Text) -> Ids:
    return np.concatenate([[text.truncated, text.is_pair, len(text.pieces[0])], *text.pieces])


def _in_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        if size >= _CHARACTERS_AT_ONCE or len(batch) == _ROWS_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(example)
        size += sum(map(len, example.fields.values()))
    yield batch

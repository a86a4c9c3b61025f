"""Cloze patterns: filling them in, and shortening them to fit.

A pattern is a tuple of pieces, each tokenised on its own. In a piece, `{name}` is a field of the example and
`{name-}` is that field without its trailing punctuation.
"""

import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Cut(str):
    """A piece that may be shortened."""


class _Marker(str):
    pass


BLANK = _Marker("[MASK]")
SEGMENT = _Marker("")  # divides the two segments that the 2021 truncation rule weighs against each other
Pattern = tuple[str, ...]


class Filled(NamedTuple):
    texts: list[str]  # the blank's is empty
    blank: int
    cuttable: list[tuple[int, int]]  # index of the piece, and its segment


class _Fields(dict[str, str]):
    def __missing__(self, name: str) -> str:
        if not name.endswith("-"):
            raise KeyError(name)
        return self[name[:-1]].rstrip(string.punctuation)


def fill(pattern: Pattern, fields: Mapping[str, str]) -> Filled:
    values, segment = _Fields(fields), 0
    texts: list[str] = []
    cuttable, blank = [], -1
    for piece in pattern:
        segment += piece is SEGMENT
        if piece is BLANK:
            blank = len(texts)
        elif isinstance(piece, Cut):
            cuttable.append((len(texts), segment))
        texts.append("" if isinstance(piece, _Marker) else piece.format_map(values))
    return Filled(texts, blank, cuttable)


def shortened(lengths: Sequence[int], cuttable: Sequence[tuple[int, int]], room: int, rule: str) -> list[int] | None:
    """The lengths of the pieces once they total at most `room`, or None if they cannot."""
    kept = list(lengths)
    for _ in range(sum(kept) - room):
        left = [(index, segment) for index, segment in cuttable if kept[index]]
        if not left:
            return None
        if rule == "longest":
            kept[max((index for index, _ in left), key=kept.__getitem__)] -= 1
        else:
            first, second = (sum(kept[index] for index, segment in left if segment == which) for which in (0, 1))
            kept[[index for index, segment in left if segment == (first <= second)][-1]] -= 1
    return kept

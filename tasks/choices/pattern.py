"""Cloze patterns: filling them in, and shortening them to fit.

A pattern is a tuple of pieces, each tokenised on its own. In a piece, `{name}` is a field of the example and
`{name-}` is that field without its trailing punctuation.

This file is copied into exported models, so it may import only the standard library.
"""

import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Cut(str):
    """A piece of a pattern that may be truncated to fit the sequence length."""


class _Marker(str):
    """A piece that marks a position in the pattern, and has no text of its own."""


BLANK = _Marker("[MASK]")
SEGMENT = _Marker("")  # splits a pattern in two; the 2021 truncation rule shortens the longer segment
SLOT = _Marker("[SLOT]")  # a place for continuous-prompt vectors; a pattern has three slots or none
_MARKERS: dict[str, str] = {"blank": BLANK, "segment": SEGMENT, "slot": SLOT}
Pattern = tuple[str, ...]


class Filled(NamedTuple):
    texts: list[str]  # the filled-in text of each pattern piece; markers such as BLANK give ""
    blank: int  # the index of BLANK, or -1
    cuttable: list[tuple[int, int]]  # (piece index, segment number) of each piece that may be truncated


def pattern_to_json(pattern: Pattern) -> list[list[str]]:
    """Serialise a pattern as a list of [kind, text] pairs, one per piece."""
    markers = {id(marker): kind for kind, marker in _MARKERS.items()}
    return [[markers.get(id(piece), "cut" if isinstance(piece, Cut) else "text"), str(piece)] for piece in pattern]


def pattern_from_json(pieces: Sequence[Sequence[str]]) -> Pattern:
    return tuple(_MARKERS.get(kind, Cut(text) if kind == "cut" else text) for kind, text in pieces)


def without_slots(pattern: Pattern) -> Pattern:
    return tuple(piece for piece in pattern if piece is not SLOT)


def slot_indices(pattern: Pattern) -> list[int]:
    return [index for index, piece in enumerate(pattern) if piece is SLOT]


def fill(pattern: Pattern, fields: Mapping[str, str]) -> Filled:
    """Substitute an example's fields into a pattern."""
    values = dict(fields) | {f"{name}-": text.rstrip(string.punctuation) for name, text in fields.items()}
    texts = ["" if isinstance(piece, _Marker) else piece.format_map(values) for piece in pattern]
    cuttable = []
    blank = -1
    segment = 0
    for index, piece in enumerate(pattern):
        if piece is SEGMENT:
            segment += 1
        elif piece is BLANK:
            blank = index
        elif isinstance(piece, Cut):
            cuttable.append((index, segment))
    return Filled(texts, blank, cuttable)


def shortened(lengths: Sequence[int], cuttable: Sequence[tuple[int, int]], room: int, rule: str) -> list[int] | None:
    """Return the pieces' lengths after cutting them to a total of at most `room`, or None if that is impossible.

    Tokens are removed one at a time. If `rule` is "longest", they come from the longest cuttable piece.
    Otherwise they come from the last cuttable piece of the segment with more cuttable tokens, as in the 2021 code.
    """
    kept = list(lengths)
    for _ in range(sum(kept) - room):
        left = [(index, segment) for index, segment in cuttable if kept[index]]
        if not left:
            return None
        if rule == "longest":
            kept[max((index for index, _ in left), key=kept.__getitem__)] -= 1
        else:
            first, second = (sum(kept[index] for index, segment in left if segment == which) for which in (0, 1))
            longer = 0 if first > second else 1
            kept[max(index for index, segment in left if segment == longer)] -= 1
    return kept

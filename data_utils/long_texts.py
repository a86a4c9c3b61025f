"""Tokenising a long text in overlapping windows, since tokenizers need about 100 bytes of memory per character.

Ids near a window's edge may differ from the whole text's ids, so two windows are joined in the middle of their
overlap. The overlap is also tokenised alone. Its ids must match the first window's end and the second's start.
A match shows that neither edge affects the middle. It also locates the middle without character offsets.
"""

from collections.abc import Callable, Iterator

WINDOW = 1 << 20  # the most characters that a tokenizer gets at once
_OVERLAP = 1 << 12  # the fewest characters that two consecutive windows share
_MOST_SHIFTS = 1 << 8  # the most overlap lengths to try: covers the longest repeating token, such as dashes
_MOST_TRIMMED = 16  # an overlap must start with the same ids after up to this many characters are cut off its end
_FEW_IDS = 8

Encode = Callable[[str], list[int]]


def is_long(text: str) -> bool:
    return len(text) > WINDOW


def encode_in_windows(encode: Encode, text: str, start: int, stop: int) -> Iterator[list[int]]:
    """Yield the ids of `text[start:stop]` in chunks. A window doubles in size if it cannot join the next window."""
    end = min(start + WINDOW, stop)
    ids = encode(text[start:end])
    done = 0  # how many of this window's ids were already yielded
    while end < stop:
        if found := _find_overlap(encode, text[start:end], ids):
            characters, overlap = found
            next_start = end - characters
            next_end = min(next_start + WINDOW, stop)
            next_ids = encode(text[next_start:next_end])
            middle = (len(overlap) + 1) // 2
            cut = len(ids) - len(overlap) + middle
            if cut >= done and _starts_alike(next_ids, overlap):
                yield ids[done:cut]
                start = next_start
                end = next_end
                ids = next_ids
                done = middle
                continue
        end = min(2 * end - start, stop)
        ids = encode(text[start:end])
    yield ids[done:]


def _find_overlap(encode: Encode, window: str, ids: list[int]) -> tuple[int, list[int]] | None:
    """Find a suffix of `window` that can overlap the next window. Return its length and ids, or None.

    In repetitive text such as "aaaa", the ids match only if the suffix starts on a token, so several are tried.
    """
    for characters in range(_OVERLAP, _OVERLAP + _MOST_SHIFTS):
        tail = window[-characters:]
        overlap = encode(tail)
        skipped = (len(overlap) + 3) // 4
        if _ends_with(ids, overlap[skipped:]):
            break
    else:
        return None
    # Whitespace or one unknown word gives too few ids to compare, so append a letter and compare again.
    if len(overlap) < _FEW_IDS and not _ends_with(encode(f"{window}a"), encode(f"{tail}a")[skipped:]):
        return None
    # A unigram model splits a repeated letter according to where the repeats end, so try several ends.
    if not all(_starts_alike(encode(tail[:-trimmed]), overlap) for trimmed in range(1, _MOST_TRIMMED + 1)):
        return None
    return characters, overlap


def _starts_alike(ids: list[int], overlap: list[int]) -> bool:
    count = len(overlap) - len(overlap) // 4
    return ids[:count] == overlap[:count]


def _ends_with(ids: list[int], suffix: list[int]) -> bool:
    return ids[len(ids) - len(suffix) :] == suffix

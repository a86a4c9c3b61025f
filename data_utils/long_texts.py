"""Encoding a long text in overlapping windows, since a tokenizer takes about 100 bytes for each character it is given.

The ids near a window's edges may differ from those of the whole text, so two windows are joined in the middle of their
overlap. The overlap is encoded on its own too. Its ids must end as the first window's do, and start as the second's do.
That shows that neither edge reaches the middle, and where the middle is in both windows, without character offsets.
"""

from collections.abc import Callable, Iterator

WINDOW = 1 << 20  # the most characters that a tokenizer gets at once
_OVERLAP = 1 << 12  # characters
_MOST_SHIFTS = 1 << 8  # characters in the longest token that repeats, as in a run of dashes
_MOST_TRIMMED = 16  # characters
_FEW_IDS = 8

Encode = Callable[[str], list[int]]


def is_long(text: str) -> bool:
    return len(text) > WINDOW


def encode_in_windows(encode: Encode, text: str, start: int, stop: int) -> Iterator[list[int]]:
    """Yield `encode(text[start:stop])` in parts. A window that cannot be joined to the next one is doubled."""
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
    """Return the length and the ids of a tail of the window at which it can be joined, or None if there is none.

    In text that repeats, such as "aaaa", only a tail that starts where a token does will agree, so several are tried.
    """
    for characters in range(_OVERLAP, _OVERLAP + _MOST_SHIFTS):
        tail = window[-characters:]
        overlap = encode(tail)
        skipped = (len(overlap) + 3) // 4
        if _ends_with(ids, overlap[skipped:]):
            break
    else:
        return None
    # White space, or one unknown word, has too few ids to show whether the next letter would begin a word.
    if len(overlap) < _FEW_IDS and not _ends_with(encode(f"{window}a"), encode(f"{tail}a")[skipped:]):
        return None
    # How a unigram model cuts the start of a run of one letter depends on where the run ends.
    if not all(_starts_alike(encode(tail[:-trimmed]), overlap) for trimmed in range(1, _MOST_TRIMMED + 1)):
        return None
    return characters, overlap


def _starts_alike(ids: list[int], overlap: list[int]) -> bool:
    count = len(overlap) - len(overlap) // 4
    return ids[:count] == overlap[:count]


def _ends_with(ids: list[int], suffix: list[int]) -> bool:
    return ids[len(ids) - len(suffix) :] == suffix

"""A set of documents from tokenised files, and its division into training, validation and test."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import Document, Excerpt, TokenisedFile
from mastercopy import MastercopyError

_NEAR = 0.25  # a held-out split may grow or shrink by this fraction to end on a document boundary
_FEWEST_HELD_OUT = 128  # a held-out split has at least this many tokens, or 1% of a small corpus
_STRETCH = 256  # tokens in each window that `share_of` samples
_TRAIN_ON_ALL = "Use --split 1,0,0 to train on all."
WHOLE = slice(0, None)


class Corpus:
    """The documents of several tokenised files. If given, `subset` selects and orders them by index."""

    def __init__(
        self, files: Sequence[TokenisedFile], subset: Ids | None = None, ends: Ids | None = None, cut: slice = WHOLE
    ) -> None:
        """With `subset`, also pass `ends`: each document's end offset, counting one end token per document.

        `cut` says where the corpus begins in its first document, and where it stops in its last.
        """
        self._files = files
        self._first_of_file = np.cumsum([0, *(len(file.ends) for file in files)])
        self._subset = np.arange(self._first_of_file[-1]) if subset is None else subset
        self.ends = _joined_ends(files) if ends is None else ends
        self.size = int(self.ends[-1])  # in tokens, counting an end token after each document
        self._cut = cut

    def __len__(self) -> int:
        return len(self._subset)

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128("".join(file.fingerprint for file in self._files).encode())
        digest.update(self._subset.data)
        digest.update(b"" if self._cut == WHOLE else repr((self._cut.start, self._cut.stop)).encode())
        return digest.hexdigest()

    def document(self, index: int) -> Document:
        """Return a document's tokens as a view of the mapped file, so that only the part that is used is read."""
        number = self._subset[index]
        file_index = int(np.searchsorted(self._first_of_file, number, "right")) - 1
        document = self._files[file_index].document(number - self._first_of_file[file_index])
        cut = slice(self._cut.start if index == 0 else 0, self._cut.stop if index == len(self) - 1 else None)
        return document if cut == WHOLE else Excerpt(document.__getitem__, range(len(document))[cut])

    def document_at(self, position: int) -> int:
        """Return the index of the document that holds token `position` of the concatenated corpus."""
        return int(np.searchsorted(self.ends, position, "right"))

    def stream(self, start: int, length: int, end_token: int) -> tuple[Ids, list[int]]:
        """Return `length` tokens of the concatenated documents from `start` on, wrapping around at the end.

        Each document is followed by `end_token`. Also return the indices of these end tokens.
        """
        parts: list[np.ndarray] = []
        places = []
        index = self.document_at(start)
        offset = start - self._start_of(index)
        taken = 0
        while taken < length:
            text = self.document(index)[offset : offset + length - taken]
            parts += [text, ids([end_token])]
            taken += len(text) + 1
            places.append(taken - 1)
            index = (index + 1) % len(self)
            offset = 0
        return ids(np.concatenate(parts)[:length]), [place for place in places if place < length]

    def share_of(self, token: int) -> float:
        """Estimate the fraction of the corpus's tokens that equal `token`, from 256 evenly spaced windows."""
        starts = range(0, self.size, max(_STRETCH, self.size // 256))
        stretches = [self.stream(start, min(_STRETCH, self.size - start), -1)[0] for start in starts]
        return float(np.mean(np.concatenate(stretches) == token))

    def _start_of(self, index: int) -> int:
        return int(self.ends[index - 1]) if index else 0

    def shuffled(self, seed: int) -> "Corpus":
        order = np.random.default_rng(seed).permutation(len(self))
        return Corpus(self._files, self._subset[order], np.diff(self.ends, prepend=0)[order].cumsum())

    def split_by_documents(self, shares: Sequence[float], name: str = "the corpus") -> list["Corpus | None"]:
        """Split the documents in proportion to `shares`. The first share is the training split.

        A held-out split is None if its share is zero. Otherwise it gets at least one document.
        """
        counts = [max(1, round(len(self) * share / sum(shares))) if share else 0 for share in shares[1:]]
        if sum(counts) >= len(self):
            problem = f"--split leaves none of {name}'s {len(self)} document(s) for training"
            raise MastercopyError(f"{problem}. A document is a line of text or a row. {_TRAIN_ON_ALL}")
        return self._parts([self._start_of(index) for index in np.cumsum([0, len(self) - sum(counts), *counts])])

    def split_by_tokens(self, shares: Sequence[float], name: str = "the corpus") -> list["Corpus | None"]:
        """Split the tokens in proportion to `shares`, at a document boundary whenever one is near."""
        least = max(2, min(_FEWEST_HELD_OUT, self.size // 100))
        borders = [self.size]
        for share in reversed(shares[1:]):
            wanted = max(least, round(self.size * share / sum(shares))) if share else 0
            if wanted and borders[0] - wanted < 2:
                problem = f"--split leaves none of {name}'s {self.size} tokens for training"
                raise MastercopyError(f"{problem}. {_TRAIN_ON_ALL}")
            position = borders[0] - wanted
            slack = max(_NEAR * wanted, least)
            borders.insert(0, self._border_near(position, slack, borders[0] - least) if wanted else position)
        return self._parts([0, *borders])

    def _border_near(self, position: int, slack: float, latest: int) -> int:
        """Snap `position` to a document boundary, if one is within `slack` tokens and not after `latest`."""
        index = self.document_at(position)
        start, end = self._start_of(index), int(self.ends[index])
        near = [each for each in (start, end) if 0 < each <= latest and abs(each - position) <= slack]
        # When cutting inside a document, never start a split on the end token.
        return min(near, key=lambda each: abs(each - position), default=min(position, max(start, end - 2)))

    def _parts(self, borders: Sequence[int]) -> list["Corpus | None"]:
        return [self._part(start, stop) if start < stop else None for start, stop in pairwise(borders)]

    def _part(self, start: int, stop: int) -> "Corpus":
        """Return tokens `start` to `stop` as a corpus. A document that `stop` cuts gets an extra end token."""
        first, last = self.document_at(start), self.document_at(stop - 1)
        ends = self.ends[first : last + 1]
        is_cut = stop < ends[-1]
        if start or is_cut:  # avoids copying a large `ends` array when no offset changes
            ends = np.minimum(ends, stop + 1) - start
        cut = slice(start - self._start_of(first), stop - self._start_of(last) if is_cut else None)
        return Corpus(self._files, self._subset[first : last + 1], ends, cut)


def _joined_ends(files: Sequence[TokenisedFile]) -> Ids:
    """Return each document's end offset in the concatenated files, counting one end token per document."""
    parts: list[Ids] = []
    for file in files:
        ends = file.ends if file.has_end_tokens else file.ends + np.arange(1, len(file.ends) + 1)
        parts.append(ends + parts[-1][-1] if parts else ends)
    return np.concatenate(parts) if len(parts) > 1 else parts[0]

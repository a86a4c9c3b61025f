"""A set of documents from tokenised files, and its division into training, validation and test."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import Document, TokenisedFile
from mastercopy import MastercopyError


class Corpus:
    """The documents of some tokenised files: all of them, or those whose indices `subset` lists, in its order."""

    def __init__(self, files: Sequence[TokenisedFile], subset: Ids | None = None, ends: Ids | None = None) -> None:
        """`subset` comes with `ends`: where its documents end, if each is followed by an end token."""
        self._files = files
        self._first_of_file = np.cumsum([0, *(len(file.ends) for file in files)])
        self._subset = np.arange(self._first_of_file[-1]) if subset is None else subset
        self.ends = _joined_ends(files) if ends is None else ends

    def __len__(self) -> int:
        return len(self._subset)

    @property
    def size(self) -> int:
        """Return the number of tokens, counting an end token after each document."""
        return int(self.ends[-1])

    @property
    def fingerprint(self) -> str:
        """Return a hash of the files, and of which documents are used in which order."""
        digest = xxhash.xxh3_128("".join(file.fingerprint for file in self._files).encode())
        digest.update(self._subset.data)
        return digest.hexdigest()

    def document(self, index: int) -> Document:
        """Return a document's tokens as a view of the mapped file, so that only the part that is used is read."""
        number = self._subset[index]
        file_index = int(np.searchsorted(self._first_of_file, number, "right")) - 1
        return self._files[file_index].document(number - self._first_of_file[file_index])

    def document_at(self, position: int) -> int:
        """Return the index of the document that holds token `position` of the concatenated corpus."""
        return int(np.searchsorted(self.ends, position, "right"))

    def stream(self, start: int, length: int, end_token: int) -> Ids:
        """Return `length` tokens of the concatenated documents from `start` on, wrapping around at the end.

        Each document is followed by `end_token`.
        """
        parts: list[np.ndarray] = []
        index = self.document_at(start)
        offset = start - (int(self.ends[index - 1]) if index else 0)
        remaining = length
        while remaining > 0:
            text = self.document(index)[offset : offset + remaining]
            parts += [text, ids([end_token])]
            remaining -= len(text) + 1
            index = (index + 1) % len(self)
            offset = 0
        return ids(np.concatenate(parts)[:length])

    def split(
        self, shares: Sequence[float], shuffle_seed: int | None, name: str = "the corpus"
    ) -> list["Corpus | None"]:
        """Split the documents in proportion to `shares`, of which the first is for training.

        A held-out share of zero becomes None, and any other gets at least one document.
        """
        counts = [max(1, round(len(self) * share / sum(shares))) if share else 0 for share in shares[1:]]
        if sum(counts) >= len(self):
            raise MastercopyError(
                f"--split leaves none of {name}'s {len(self)} document(s) for training. A document is a line "
                "of text or a row. Use --split 1,0,0 to train on all."
            )
        subset, ends = self._subset, self.ends
        if shuffle_seed is not None:
            order = np.random.default_rng(shuffle_seed).permutation(len(self))
            subset = subset[order]
            ends = np.diff(ends, prepend=0)[order].cumsum()

        def part(start: int, stop: int) -> Corpus:
            return Corpus(self._files, subset[start:stop], ends[start:stop] - ends[start - 1] if start else ends[:stop])

        borders = np.cumsum([0, len(self) - sum(counts), *counts]).tolist()
        return [part(start, stop) if start < stop else None for start, stop in pairwise(borders)]


def _joined_ends(files: Sequence[TokenisedFile]) -> Ids:
    """Return where the files' documents end if they are joined, each with an end token."""
    parts: list[Ids] = []
    for file in files:
        ends = file.ends if file.has_end_tokens else file.ends + np.arange(1, len(file.ends) + 1)
        parts.append(ends + parts[-1][-1] if parts else ends)
    return np.concatenate(parts) if len(parts) > 1 else parts[0]

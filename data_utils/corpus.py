"""A set of documents from tokenised files, and its division into training, validation and test."""

from collections.abc import Sequence

import numpy as np
import xxhash

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import TokenisedFile
from mastercopy import MastercopyError


class Corpus:
    """The documents of some tokenised files: all of them, or those whose indices `subset` lists, in its order."""

    def __init__(self, files: Sequence[TokenisedFile], subset: Ids | None = None) -> None:
        self._files = files
        self._first_of_file = np.cumsum([0, *(len(file.ends) for file in files)])
        lengths = np.concatenate([np.diff(file.ends, prepend=0) for file in files])
        self._subset = np.arange(len(lengths)) if subset is None else subset
        self.ends = np.cumsum(lengths[self._subset] + 1)  # as if each document were followed by its end token

    def __len__(self) -> int:
        return len(self._subset)

    @property
    def size(self) -> int:
        """Return the number of tokens, counting an end token after each document."""
        return int(self.ends[-1])

    @property
    def fingerprint(self) -> str:
        """Return a hash of the files, and of which documents are used in which order."""
        return xxhash.xxh3_128_hexdigest("".join(f.fingerprint for f in self._files).encode() + self._subset.tobytes())

    def document(self, index: int) -> np.ndarray:
        """Return a document's tokens as a view of the mapped file, so that only the part that is used is read."""
        number = self._subset[index]
        file_index = int(np.searchsorted(self._first_of_file, number, "right")) - 1
        file = self._files[file_index]
        local = number - self._first_of_file[file_index]
        return file.tokens[file.ends[local - 1] if local else 0 : file.ends[local]]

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

    def split(self, shares: Sequence[float], shuffle_seed: int | None) -> list["Corpus | None"]:
        """Split the documents in proportion to `shares`, of which the first is for training.

        A held-out share of zero becomes None, and any other gets at least one document.
        """
        counts = [max(1, round(len(self) * share / sum(shares))) if share else 0 for share in shares[1:]]
        if sum(counts) >= len(self):
            raise MastercopyError(
                f"--split leaves none of the corpus's {len(self)} document(s) for training. A document is a line "
                "of text or a row. Use --split 1,0,0 to train on all."
            )
        order = self._subset if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(self._subset)
        parts = np.split(order, np.cumsum([len(self) - sum(counts), *counts])[:-1])
        return [Corpus(self._files, part) if len(part) else None for part in parts]

"""A set of documents from tokenised files, and its division into training, validation and test."""

from collections.abc import Sequence

import numpy as np
import xxhash

from data_utils.batching import Ids, ids
from data_utils.corpus_cache import TokenisedFile
from mastercopy.errors import MastercopyError


class Corpus:
    def __init__(self, files: Sequence[TokenisedFile], chosen: Ids | None = None) -> None:
        self._files = files
        self._first_of_file = np.cumsum([0, *(len(file.ends) for file in files)])
        lengths = np.concatenate([np.diff(file.ends, prepend=0) for file in files])
        self._chosen = np.arange(len(lengths)) if chosen is None else chosen
        self.ends = np.cumsum(lengths[self._chosen] + 1)  # as if each document were followed by its end token

    def __len__(self) -> int:
        return len(self._chosen)

    @property
    def size(self) -> int:
        return int(self.ends[-1])

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(f.fingerprint for f in self._files).encode() + self._chosen.tobytes())

    def document(self, index: int) -> np.ndarray:
        """A view of the file: only the part that is used gets read."""
        number = self._chosen[index]
        file_index = int(np.searchsorted(self._first_of_file, number, "right")) - 1
        file, local = self._files[file_index], number - self._first_of_file[file_index]
        return file.tokens[file.ends[local - 1] if local else 0 : file.ends[local]]

    def document_at(self, position: int) -> int:
        return int(np.searchsorted(self.ends, position, "right"))

    def stream(self, start: int, length: int, end_token: int) -> Ids:
        """A run of the documents laid end to end, each followed by `end_token`. It wraps around."""
        parts: list[np.ndarray] = []
        index = self.document_at(start)
        offset = start - (int(self.ends[index - 1]) if index else 0)
        while length > 0:
            parts += [self.document(index)[offset : offset + length], ids([end_token])]
            length -= len(parts[-2]) + 1
            index, offset = (index + 1) % len(self), 0
        return ids(np.concatenate(parts[:-1] if length else parts))

    def divided(self, shares: Sequence[float], shuffle_seed: int | None) -> list["Corpus | None"]:
        """One part for each share. A share above zero gets at least one document."""
        counts = [max(1, round(len(self) * share / sum(shares))) if share else 0 for share in shares[1:]]
        if sum(counts) >= len(self):
            raise MastercopyError(
                f"--split leaves none of the corpus's {len(self)} document(s) for training. A document is a line "
                "of text or a row. Use --split 1,0,0 to train on all."
            )
        order = self._chosen if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation(self._chosen)
        parts = np.split(order, np.cumsum([len(self) - sum(counts), *counts])[:-1])
        return [Corpus(self._files, part) if len(part) else None for part in parts]

"""A base vocabulary plus GLM's command tokens, at the ids that the 2021 models expect."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_utils.vocabularies import BERT, BPE, BYTE, CHINESE, FILE_NAMES, Vocabulary
from mastercopy.errors import MastercopyError

_STRINGS = {
    "eos": "<|endoftext|>",
    "sep": "[SEP]",
    "ENC": "[CLS]",
    "MASK": "[MASK]",
    "unk": "[UNK]",
    "sop": "<|startofpiece|>",
    "eop": "<|endofpiece|>",
    "gMASK": "[gMASK]",
    "sMASK": "[sMASK]",
    "dBLOCK": "[dBLOCK]",
}
_MASKS = ("MASK", "gMASK", "sMASK")
_SENTENCE_END = re.compile("[.?!;:\n\u3002\uff1f\uff01\uff1b\u2026]")
_BPE_NEWLINE = "\u010a"


@dataclass(frozen=True)
class TokenizerSpec:
    type: str
    vocabulary: str | None = None  # where it came from
    block_lm: bool = False
    task_mask: bool = False
    block_mask: bool = False
    fix_command_token: bool = False


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, vocabulary: Vocabulary) -> None:
        self.spec, self.vocabulary = spec, vocabulary
        self.pieces = vocabulary.pieces()
        self.num_tokens = len(self.pieces)
        self.commands = self._base_commands()
        self._add_commands()
        strings = _STRINGS | ({"eos": "[PAD]"} if spec.type == BERT else {})
        self._ids = {strings[name]: id for name, id in self.commands.items()}
        self._strings = {id: string for string, id in self._ids.items()}
        self._command_pattern = re.compile(f"({'|'.join(map(re.escape, self._ids))})")
        self._strips_space = {strings[name] for name in _MASKS} if spec.type in (BPE, CHINESE) else set()

    def _base_commands(self) -> dict[str, int]:
        if self.spec.type == BERT:
            own = {"eos": "[PAD]", "sep": "[SEP]", "ENC": "[CLS]", "MASK": "[MASK]", "unk": "[UNK]"}
        elif self.spec.type == BPE and self.pieces[:3] == ["<s>", "<pad>", "</s>"]:
            own = {"eos": "</s>", "sep": "</s>", "ENC": "<s>", "MASK": "<mask>", "unk": "<unk>"}
        else:
            own = {"eos": _STRINGS["eos"]} if self.spec.type == BPE else {}
        return {name: self.pieces.index(piece) for name, piece in own.items() if piece in self.pieces}

    def _add_commands(self) -> None:
        spec = self.spec
        self._append("eos", *(("sep", "ENC", "MASK", "unk") if spec.type == CHINESE else ()))
        if not spec.block_lm:
            return
        if spec.type == CHINESE:
            # The Chinese models skip an id here. Unless it is counted, the next token gets the id of eop.
            self.commands |= {"sop": self.num_tokens + 1, "eop": self.num_tokens + 2}
            self.num_tokens += 3 if spec.fix_command_token else 2
        self._append("sop", "eop", "ENC", "MASK", "sep", "unk")
        if spec.task_mask:
            self._append(*(("sMASK", "gMASK") if spec.fix_command_token else ("gMASK", "sMASK")))
        if spec.block_mask:
            self._append("dBLOCK")

    def _append(self, *names: str) -> None:
        for name in names:
            if name not in self.commands:
                self.commands[name] = self.num_tokens
                self.num_tokens += 1

    def __getitem__(self, command: str) -> int:
        if command in _MASKS and command not in self.commands:
            command = "MASK"
        if command not in self.commands:
            raise MastercopyError(f"this model has no {_STRINGS[command]} token. Add --block-lm to give it one.")
        return self.commands[command]

    @property
    def rows_needed(self) -> int:
        return max(self.num_tokens, *(id + 1 for id in self.commands.values()))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Nothing is added to the texts. A command's string becomes its id, and blank text gives no ids."""
        cut = [self._cut_at_commands(text) for text in texts]
        plain = iter(self.vocabulary.encode([part for parts in cut for part in parts[::2]]))
        encoded = []
        for parts in cut:
            ids = next(plain)
            for command in parts[1::2]:
                ids += [self._ids[command], *next(plain)]
            encoded.append(ids)
        return encoded

    def _cut_at_commands(self, text: str) -> list[str]:
        parts = self._command_pattern.split(text) if text and not text.isspace() else [""]
        for index in range(1, len(parts), 2):
            if parts[index] in self._strips_space:
                parts[index - 1] = parts[index - 1].rstrip()
        return parts

    def decode(self, ids: Sequence[int]) -> str:
        parts = []
        for is_plain, run in groupby(ids, lambda id: id < len(self.pieces) and id not in self._strings):
            listed = list(run)
            parts += [self.vocabulary.decode(listed)] if is_plain else [self._strings.get(id, "") for id in listed]
        return (" " if self.spec.type == BERT else "").join(parts)

    @cached_property
    def ends_sentence(self) -> NDArray[np.bool_]:
        """For each id, whether a sentence ends with it."""
        table = np.zeros(self.rows_needed, dtype=bool)
        pieces = [piece.replace(_BPE_NEWLINE, "\n") for piece in self.pieces] if self.spec.type == BPE else self.pieces
        table[: len(pieces)] = [_SENTENCE_END.search(piece) is not None for piece in pieces]
        return table

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self.spec.type, self._ids)).encode() + self.vocabulary.data)

    def record(self) -> dict[str, Any]:
        return asdict(self.spec)

    def files(self) -> dict[str, bytes]:
        return {} if self.spec.type == BYTE else {FILE_NAMES[self.spec.type]: self.vocabulary.data}

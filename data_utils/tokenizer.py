"""The tokenizer: a base vocabulary plus GLM's special ("command") tokens, at the 2021 models' ids."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_utils.long_texts import encode_in_windows, is_long
from data_utils.vocabularies import BERT, BPE, CHINESE, FILE_NAMES, HUGGING_FACE, HuggingFaceVocabulary, Vocabulary
from mastercopy import MastercopyError

_COMMAND_TEXT = {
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
_NEVER = "(?!)"  # a regular expression that matches nothing
_BPE_NEWLINE = "\u010a"
# RoBERTa's first three tokens: their original spelling, then their spelling in an exported model.
_ROBERTA_STARTS = ["<s>", "<pad>", "</s>"], ["[CLS]", "<pad>", "[SEP]"]
_SHORTEST_PART = 1 << 12
FOLDED_QUOTES = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-"}


@dataclass(frozen=True)
class TokenizerSpec:
    """The settings that define a tokenizer, as a checkpoint records them."""

    type: str
    vocabulary: str | None = None  # the name or path that the vocabulary was loaded from
    block_lm: bool = False
    task_mask: bool = False
    block_mask: bool = False
    fix_command_token: bool = False


class Tokenizer:
    """A vocabulary plus special ("command") tokens, whose ids are looked up by name: `tokenizer["eos"]`."""

    def __init__(self, spec: TokenizerSpec, vocabulary: Vocabulary) -> None:
        self.spec, self.vocabulary = spec, vocabulary
        self.pieces = vocabulary.pieces()
        self.num_tokens = len(self.pieces)
        self.has_robertas_vocabulary = spec.type == BPE and self.pieces[:3] in _ROBERTA_STARTS
        own = self.own_vocabulary
        self.commands = {"eos": own.end_ids[0]} if own else self._base_commands()
        self._add_commands()
        self.min_vocab_size = max(self.num_tokens, max(self.commands.values()) + 1)  # embedding rows needed
        self.start_ids = own.start_ids if own and not spec.block_lm else []  # each text's prefix, such as BOS
        self.marks_start = bool(own and own.marks_start)  # whether a text's start is tokenised differently
        self.end_ids = own.end_ids if own else [self["eos"]]  # generation stops at any of these; eos is first
        strings = _COMMAND_TEXT | ({"eos": "[PAD]"} if spec.type == BERT else {})
        # A Hugging Face tokenizer already recognises its end token in text, so eos is left out for it.
        self.command_ids = {strings[name]: id for name, id in self.commands.items() if not (own and name == "eos")}
        self.command_strings = {id: string for string, id in self.command_ids.items()}
        self._command_pattern = re.compile("|".join(map(re.escape, self.command_ids)) or _NEVER)
        self.strips_space = {strings[name] for name in _MASKS} if spec.type in (BPE, CHINESE) else set()

    @property
    def never_generated(self) -> tuple[int, ...]:
        """Ids to ban in generation. Hugging Face's glm-10b-chinese gives gMASK the same embedding as eop."""
        may_tie = self.spec.type == CHINESE and self.spec.fix_command_token and self.spec.task_mask
        return (self["gMASK"],) if may_tie else ()

    def _base_commands(self) -> dict[str, int]:
        """Return the ids of the command tokens that the base vocabulary already has."""
        if self.spec.type == BERT:
            pieces = {"eos": "[PAD]", "sep": "[SEP]", "ENC": "[CLS]", "MASK": "[MASK]", "unk": "[UNK]"}
        elif self.has_robertas_vocabulary:
            own = {"eos": "</s>", "sep": "</s>", "ENC": "<s>", "MASK": "<mask>", "unk": "<unk>"}
            pieces = own if self.pieces[0] == "<s>" else {name: _COMMAND_TEXT[name] for name in own} | {"eos": "[SEP]"}
        else:
            pieces = {"eos": _COMMAND_TEXT["eos"]} if self.spec.type == BPE else {}
        return {name: self.pieces.index(piece) for name, piece in pieces.items() if piece in self.pieces}

    def _add_commands(self) -> None:
        """Give ids to the special tokens that the base vocabulary lacks, in the 2021 code's order."""
        spec = self.spec
        self._append("eos")
        if spec.type == CHINESE:
            self._append("sep", "ENC", "MASK", "unk")
        if not spec.block_lm:
            return
        if spec.type == CHINESE:
            # The Chinese models skip an id here. Without `fix_command_token`, the next token reuses eop's id.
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

    @property
    def own_vocabulary(self) -> HuggingFaceVocabulary | None:
        """The vocabulary, if it is a Hugging Face model's own."""
        return self.vocabulary if isinstance(self.vocabulary, HuggingFaceVocabulary) else None

    @property
    def unknown_id(self) -> int | None:
        """The id of text that the vocabulary cannot spell, if it has one."""
        return self.own_vocabulary.special_id("unk_token") if self.own_vocabulary else self.commands.get("unk")

    def __getitem__(self, command: str) -> int:
        """Return a command token's id. gMASK and sMASK fall back to MASK if the model lacks them."""
        if command in _MASKS and command not in self.commands:
            command = "MASK"
        if command not in self.commands:
            raise MastercopyError(f"this model has no {_COMMAND_TEXT[command]} token. Add --block-lm to give it one.")
        return self.commands[command]

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        return self.encode_batch([text], continuing)[0]

    def encode_batch(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        """Encode texts without adding BOS or EOS. A string such as "[MASK]" becomes its id. Blank text gives [].

        Set `continuing` for texts that follow other tokens, so that no leading space is added to them.
        """
        spans = [[] if is_long(text) else list(self._spans_between_commands(text)) for text in texts]
        parts = [text[start:stop] for text, own in zip(texts, spans, strict=True) for start, stop, _ in own]
        plain = iter(self.vocabulary.encode(parts, continuing))
        encoded = []
        for text, own in zip(texts, spans, strict=True):
            ids = list(chain.from_iterable(self.encode_in_parts(text, continuing))) if is_long(text) else []
            for _, _, command in own:
                ids += next(plain) + command
            encoded.append(ids)
        return encoded

    def encode_in_parts(
        self, text: str, continuing: bool = False, fold: Callable[[str], str] = str
    ) -> Iterator[list[int]]:
        """Yield a long text's ids in chunks, using bounded memory. Each chunk but the last has thousands of ids.

        `fold` must map single characters. It runs on one window at a time, to avoid copying the whole text.
        """

        def encode(window: str) -> list[int]:
            return self.vocabulary.encode([fold(window)], continuing)[0]

        part: list[int] = []
        for start, stop, command in self._spans_between_commands(text):
            for ids in chain(encode_in_windows(encode, text, start, stop), [command]):
                part += ids
                if len(part) >= _SHORTEST_PART:
                    yield part
                    part = []
        if part:
            yield part

    def _spans_between_commands(self, text: str) -> Iterator[tuple[int, int, list[int]]]:
        """Split a text at its special tokens. Yield each plain span's start and stop, and the special id after it."""
        if text.isspace():
            return
        start = 0
        for match in self._command_pattern.finditer(text):
            stop = match.start()
            while match[0] in self.strips_space and stop > start and text[stop - 1].isspace():
                stop -= 1
            yield start, stop, [self.command_ids[match[0]]]
            start = match.end()
        yield start, len(text), []

    def started(self, ids: list[int]) -> list[int]:
        """Prepend the start tokens (BOS), unless `ids` already begins with them, as after a chat template."""
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def unstarted(self, ids: list[int]) -> list[int]:
        """Remove the start tokens, if a text was written with them."""
        return self.started(ids)[len(self.start_ids) :]

    def decode(self, ids: Sequence[int]) -> str:
        parts = []
        for is_plain, run in groupby(ids, lambda id: id < len(self.pieces) and id not in self.command_strings):
            if is_plain:
                parts.append(self.vocabulary.decode(list(run)))
            else:
                parts += [self.command_strings.get(id, "") for id in run]
        return (" " if self.spec.type == BERT else "").join(parts)

    @cached_property
    def ends_sentence(self) -> NDArray[np.bool_]:
        """Return a table that says, for each id, whether the token ends a sentence."""
        table = np.zeros(self.min_vocab_size, dtype=bool)
        is_bpe = self.spec.type in (BPE, HUGGING_FACE)
        pieces = [piece.replace(_BPE_NEWLINE, "\n") for piece in self.pieces] if is_bpe else self.pieces
        table[: len(pieces)] = [_SENTENCE_END.search(piece) is not None for piece in pieces]
        return table

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self.spec.type, self.command_ids)).encode() + self.vocabulary.data)

    def record(self) -> dict[str, Any]:
        return asdict(self.spec)

    def files(self) -> dict[str, bytes]:
        """Return the vocabulary files that a checkpoint keeps, by name."""
        if self.own_vocabulary:
            return self.own_vocabulary.files
        return {FILE_NAMES[self.spec.type]: self.vocabulary.data} if self.spec.type in FILE_NAMES else {}


def fold_quotes(text: str) -> str:
    """Turn curly quotation marks and en dashes into ASCII, as in the 2021 models' training data."""
    for curly, plain in FOLDED_QUOTES.items():
        text = text.replace(curly, plain)
    return text

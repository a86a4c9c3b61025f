"""Turning an example into model inputs: either one sample per choice, or one sample for all choices."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from arguments import Fact, report_lack
from data_utils.batching import Ids, Sample, ids, prompt_tokens
from data_utils.vocabularies import Frame
from mastercopy import MastercopyError
from model.backbone import PromptConfig
from model.spec import ModelSpec
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, Cut, Filled, Pattern, fill, shortened, slot_indices, without_slots

_TEXTS_AT_ONCE = 4096
NO_TOKENS = ids([])


@dataclass(frozen=True)
class Text:
    """A filled pattern as tokens, shortened to fit."""

    pieces: list[Ids]
    blank: int
    answer: Ids
    truncated: bool
    prefix: Ids  # the continuous prompt's tokens before the text
    is_pair: bool  # whether the last piece has any text, even if it has no tokens


class _Answers(NamedTuple):
    """The tokenised answers of an example. All examples with the same label words share one."""

    tokens: list[Ids]
    contexts: list[tuple[int, int]]  # the distinct pairs of (filled pattern's index, tokens reserved for the answer)
    context_of: list[int]  # for each answer, its index in `contexts`


@dataclass(frozen=True, slots=True)
class Choices(Sequence[Text]):
    """An example's text for each choice. Those that differ only in the answer are stored once."""

    contexts: list[Text]  # without their answers
    answers: _Answers

    def __len__(self) -> int:
        return len(self.answers.tokens)

    def __getitem__(self, index: Any) -> Any:
        answer = self.answers.tokens[index]
        context = self.contexts[self.answers.context_of[index]]
        return replace(context, answer=answer) if len(answer) else context

    @property
    def truncated(self) -> bool:
        return any(context.truncated for context in self.contexts)


@dataclass
class Encoding(ABC):
    """Turns a choice task's examples into model inputs."""

    dataset: Dataset
    pattern: Pattern
    spec: ModelSpec
    scoring: str  # this encoding's name in an exported pipeline's config
    label_ids: list[int] | None = None  # the label words' token ids, if their logits are the scores
    prompt: PromptConfig | None = None
    sums_tokens = False  # whether a choice's score is the log-likelihood of its scored tokens

    @abstractmethod
    def added_tokens(self) -> int:
        """Return how many special tokens `sample` adds to the pattern and the answer."""

    @abstractmethod
    def sample(self, text: Text) -> Sample:
        """Add the special tokens to a tokenised text, and mark which positions to score."""

    def answers(self, example: Example) -> Sequence[str]:
        """Return the answer texts to score for an example, one per sample."""
        return self.dataset.answers(example)

    def room(self, filled: Filled) -> int:
        """Return how many tokens the pattern, the prompt and the answer may have together."""
        return self.spec.seq_length - self.added_tokens()

    def encode(self, examples: Sequence[Example]) -> list[Choices]:
        """Fill the pattern for each choice of each example, tokenise it, and shorten it to fit."""
        filled = [self._fill(example) for example in examples]
        written = dict.fromkeys(tuple(self.answers(example)) for example in examples)
        texts = (text for each in filled for pieces in each for text in pieces.texts)
        tokens = self._tokenised(chain(texts, *written), continuing=True)
        openings = tokens
        if self.spec.tokenizer.marks_start:
            first_pieces = (pieces.texts[i] for each in filled for pieces in each for i in self._openings(pieces))
            openings = self._tokenised(first_pieces, continuing=False)
        known: dict[tuple[object, ...], _Answers] = {}
        encoded = []
        for example, patterns in zip(examples, filled, strict=True):
            key = len(patterns), *self.answers(example)
            answers = known.get(key) or known.setdefault(key, self._answers(example, tokens))
            contexts = [self._fit(example, patterns[i], room, tokens, openings) for i, room in answers.contexts]
            encoded.append(Choices(contexts, answers))
        return encoded

    def _openings(self, filled: Filled) -> list[int]:
        """Return the indices of the pattern pieces that start a text. The list is empty if the blank comes first."""
        first = next((index for index, text in enumerate(filled.texts) if text or index == filled.blank), 0)
        return [first] if filled.texts[first] else []

    def _tokenised(self, texts: Iterable[str], continuing: bool) -> dict[str, Ids]:
        distinct = iter(dict.fromkeys(texts))
        tokens: dict[str, Ids] = {}
        while batch := list(islice(distinct, _TEXTS_AT_ONCE)):
            tokens |= zip(batch, map(ids, self.spec.tokenizer.encode_batch(batch, continuing)), strict=True)
        return tokens

    def _fill(self, example: Example) -> list[Filled]:
        return [fill(self.pattern, {**example.fields, "choice": choice}) for choice in example.choices or [""]]

    def _answers(self, example: Example, tokens: dict[str, Ids]) -> _Answers:
        texts = self.answers(example)[: len(example.choices) or None]
        for text in (text for text in texts if self.sums_tokens and not len(tokens[text])):
            raise MastercopyError(f"{example.where}: the choice {text!r} has no tokens.")
        lengths = [len(tokens[text]) for text in texts]
        if self.dataset.args.truncation == "longest":
            # Reserving room for the longest answer gives all choices the same context, which is computed once.
            lengths = [max(lengths)] * len(lengths)
        needs = [(index if example.choices else 0, length) for index, length in enumerate(lengths)]
        places = {need: place for place, need in enumerate(dict.fromkeys(needs))}
        return _Answers([tokens[text] for text in texts], list(places), [places[need] for need in needs])

    @cached_property
    def prompt_places(self) -> tuple[Ids, dict[int, Ids]]:
        """Return the continuous prompt's prefix tokens, and a map from each slot's pattern index to its tokens."""
        prefix, length = (self.prompt.prefix, self.prompt.length) if self.prompt else (0, 0)
        slots = slot_indices(self.pattern)
        per_slot = -(-(length - prefix) // max(1, len(slots)))  # rounded up; later slots may get fewer
        borders = [min(length, prefix + number * per_slot) for number in range(len(slots) + 1)]
        return prompt_tokens(0, prefix), {slot: prompt_tokens(*borders[n : n + 2]) for n, slot in enumerate(slots)}

    def _fit(
        self, example: Example, filled: Filled, reserved: int, tokens: dict[str, Ids], openings: dict[str, Ids]
    ) -> Text:
        """Shorten a filled pattern so that an answer of `reserved` tokens fits beside it."""
        prefix, slots = self.prompt_places
        pieces = [slots.get(index, tokens[text]) for index, text in enumerate(filled.texts)]
        for index in self._openings(filled):
            pieces[index] = openings[filled.texts[index]]
        lengths = list(map(len, pieces))
        room = self.room(filled) - len(prefix) - reserved
        kept = shortened(lengths, filled.cuttable, room, self.dataset.args.truncation)
        if kept is None:
            limit = self.spec.seq_length
            remedy = "Raise it" if limit < self.spec.config.max_position_embeddings else "The model holds no more"
            raise MastercopyError(f"{example.where}: too long for --seq-length {limit} even if cut. {remedy}.")
        cut = [piece[:length] for piece, length in zip(pieces, kept, strict=True)]
        return Text(cut, filled.blank, NO_TOKENS, kept != lengths, prefix, is_pair=bool(filled.texts[-1]))


class Cloze(Encoding):
    """Cloze scoring with one sample per choice. A choice's score is its log-likelihood in the blank."""

    sums_tokens = True

    def added_tokens(self) -> int:
        return self.spec.framing.cloze_overhead(begins_with_blank=self.pattern[0] is BLANK)

    def sample(self, text: Text) -> Sample:
        before = np.concatenate([text.prefix, *text.pieces[: text.blank]])
        after = np.concatenate(text.pieces[text.blank :])
        scores_end, scores_after = self.dataset.ends_answers, not self.dataset.is_generative
        return self.spec.framing.cloze_sample(before, text.answer, after, scores_end, scores_after)


class LabelWords(Cloze):
    """Cloze scoring for one-token label words. One sample's logits at the blank score every label."""

    sums_tokens = False

    def answers(self, example: Example) -> Sequence[str]:
        return [""]


class Classifier(Encoding):
    """Input for a classifier head: the example's two texts, joined with the model family's special tokens."""

    def _openings(self, filled: Filled) -> list[int]:
        return [0, 1]

    def added_tokens(self) -> int:
        return self.spec.framing.classifier_overhead

    def answers(self, example: Example) -> Sequence[str]:
        return [""] * (len(example.choices) if self.dataset.has_own_choices else 1)

    def sample(self, text: Text) -> Sample:
        first, second = text.pieces
        return self.spec.framing.classifier_sample(first, second, self.dataset.args.pool_token)


class StockClassifier(Classifier):
    """An encoder's input exactly as Transformers' tokenizer builds it, so that an export needs no code of ours."""

    def _frame(self, is_pair: bool) -> Frame:
        frames = self.spec.framing.tokenizer_frames
        assert frames is not None
        return frames[is_pair]

    @cached_property
    def max_length(self) -> int:
        """The tokenizer's length limit. A pair gets an even room: tokenizers differ on which text gets an odd token."""
        is_odd = (self.spec.seq_length - self.added_tokens()) % 2
        return self.spec.seq_length - is_odd * bool(self.dataset.text_pair[1])

    def room(self, filled: Filled) -> int:
        return self.max_length - sum(token >= 0 for token, _ in self._frame(bool(filled.texts[1])))

    def _tokenised(self, texts: Iterable[str], continuing: bool) -> dict[str, Ids]:
        tokens = super()._tokenised(texts, continuing)
        blank = list(filter(str.isspace, tokens))
        return tokens | dict(
            zip(blank, map(ids, self.spec.tokenizer.vocabulary.encode(blank, continuing)), strict=True)
        )

    def sample(self, text: Text) -> Sample:
        return Sample.in_frame(self._frame(text.is_pair), *text.pieces)


def choose_encoding(dataset: Dataset, spec: ModelSpec) -> Encoding:
    args = dataset.args
    if not dataset.is_cloze:
        is_stock = spec.framing.tokenizer_frames and dataset.text_fields and args.truncation == "longest"
        return (StockClassifier if is_stock else Classifier)(dataset, tuple(map(Cut, dataset.text_pair)), spec, "head")
    spec.require_language_model("--cloze-eval")
    if args.pattern_id >= len(dataset.patterns):
        raise MastercopyError(f"--pattern-id must be from 0 to {len(dataset.patterns) - 1} for {dataset.name}.")
    pattern, prompt = _pattern_and_prompt(dataset, spec.config.prompt)
    words = [tuple(spec.tokenizer.encode(word, continuing=True)) for word in dataset.label_words()]
    if len(set(words)) < len(words):
        raise MastercopyError(f"the label words {list(dataset.label_words())} are not distinct for this tokenizer.")
    if not dataset.has_own_choices and len(words) != len(dataset.labels):
        raise MastercopyError(f"{dataset.name} has {len(dataset.labels)} labels, but {len(words)} label words.")
    has_label_tokens = not (dataset.has_own_choices or args.multi_token) and all(len(word) == 1 for word in words)
    if has_label_tokens and spec.framing.fills_blanks:  # a causal LM's logits would miss the text after the blank
        return LabelWords(dataset, pattern, spec, "label_words", [word[0] for word in words], prompt)
    return Cloze(dataset, pattern, spec, spec.framing.name, prompt=prompt)


def _pattern_and_prompt(dataset: Dataset, asked: PromptConfig | None) -> tuple[Pattern, PromptConfig | None]:
    """Return the pattern and the continuous prompt. Drop unused slots, and prompt vectors that have no slot."""
    if asked:
        dataset.use_prompt()
    pattern = dataset.patterns[dataset.args.pattern_id]
    if asked and asked.in_slots and not slot_indices(pattern):
        report_lack(dataset.args, Fact.SLOTS, dataset.name)
        asked = replace(asked, in_slots=0) if asked.prefix else None
    return pattern if asked and asked.in_slots else without_slots(pattern), asked

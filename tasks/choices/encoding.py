"""Turning an example into the model's samples: one for all its choices, or one for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from data_utils.batching import Ids, Sample, ids
from data_utils.infilling import infilling_sample
from mastercopy import MastercopyError
from model.spec import ModelSpec
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, Cut, Filled, Pattern, fill, shortened

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Text:
    """A filled pattern as tokens, shortened to fit."""

    pieces: list[Ids]
    blank: int
    answer: Ids
    truncated: bool

    def before(self) -> Ids:
        return np.concatenate([ids([]), *self.pieces[: self.blank]])

    def after(self) -> Ids:
        return np.concatenate(self.pieces[self.blank :])


@dataclass
class Encoding(ABC):
    """A way to present a task's examples to a model."""

    dataset: Dataset
    pattern: Pattern
    spec: ModelSpec
    label_ids: list[int] | None = None  # the label words' tokens, if their logits are the scores
    sums_tokens = False  # whether a choice's score is the log-likelihood of its scored tokens

    @abstractmethod
    def added_tokens(self) -> int:
        """Return how many tokens a sample has beyond the pattern's pieces and the answer."""

    @abstractmethod
    def sample(self, text: Text) -> Sample:
        """Add the special tokens to a text, and mark those to score."""

    def answers(self, example: Example) -> Sequence[str]:
        """Return the answer of each sample that the example needs."""
        return self.dataset.answers(example)

    def encode(self, examples: Sequence[Example]) -> list[list[Text]]:
        """Fill the pattern for each choice of each example, tokenise it, and shorten it to fit."""
        filled = [self._fill(example) for example in examples]
        distinct = iter({text: None for each in filled for pieces, answer in each for text in (*pieces.texts, answer)})
        tokens: dict[str, Ids] = {}
        while texts := list(islice(distinct, _TEXTS_AT_ONCE)):
            tokens |= zip(texts, map(ids, self.spec.tokenizer.encode_batch(texts)), strict=True)
        return [list(self._fit(example, choices, tokens)) for example, choices in zip(examples, filled, strict=True)]

    def _fill(self, example: Example) -> list[tuple[Filled, str]]:
        answers = self.answers(example)
        pairs = zip(example.choices or [""] * len(answers), answers, strict=False)
        return [(fill(self.pattern, {**example.fields, "choice": choice}), answer) for choice, answer in pairs]

    def _fit(self, example: Example, choices: list[tuple[Filled, str]], tokens: dict[str, Ids]) -> Iterator[Text]:
        rule = self.dataset.args.truncation
        limit = self.spec.seq_length
        longest = max(len(tokens[answer]) for _, answer in choices)
        for (pieces, blank, cuttable), answer in choices:
            # Making room for the longest answer gives all choices one context, which then runs once.
            answer_length = longest if rule == "longest" else len(tokens[answer])
            lengths = [len(tokens[piece]) for piece in pieces]
            kept = shortened(lengths, cuttable, limit - self.added_tokens() - answer_length, rule)
            if kept is None:
                raise MastercopyError(f"{example.where}: too long for --seq-length {limit} even if cut. Raise it.")
            if self.sums_tokens and not len(tokens[answer]):
                raise MastercopyError(f"{example.where}: the choice {answer!r} has no tokens.")
            cut = [tokens[piece][:length] for piece, length in zip(pieces, kept, strict=True)]
            yield Text(cut, blank, tokens[answer], kept != lengths)


class GlmCloze(Encoding):
    """A GLM's cloze: Part A holds the pattern with a mask, and Part B one answer."""

    sums_tokens = True

    def added_tokens(self) -> int:
        return 4  # CLS, the mask, EOS and the start of Part B

    def sample(self, text: Text) -> Sample:
        tokenizer = self.spec.tokenizer
        before = text.before()
        part_a = np.concatenate([[tokenizer["ENC"]], before, [tokenizer["MASK"]], text.after(), [tokenizer["eos"]]])
        return infilling_sample(part_a, [(1 + len(before), text.answer)], tokenizer, close=self.dataset.ends_answers)


class GlmLabelWords(GlmCloze):
    """A GLM's cloze with one-token label words: one sample, whose logits at the start of Part B score them all."""

    sums_tokens = False

    def answers(self, example: Example) -> Sequence[str]:
        return [""]


class LeftToRightCloze(Encoding):
    """A GPT-2's cloze: a choice's score is the likelihood of the filled-in text from the blank onward."""

    sums_tokens = True

    def added_tokens(self) -> int:
        return int(self.pattern[0] is BLANK)

    def sample(self, text: Text) -> Sample:
        before = text.before() if len(text.before()) else ids([self.spec.tokenizer["eos"]])
        after = ids([]) if self.dataset.is_generative else text.after()
        return Sample.left_to_right(np.concatenate([before, text.answer, after]), len(before))


class Classifier(Encoding):
    """The classifier's input: the example's two texts side by side, framed as the model's family does it."""

    def added_tokens(self) -> int:
        return self.spec.family.classifier_overhead(self.spec.tokenizer)

    def answers(self, example: Example) -> Sequence[str]:
        return [""] * (len(example.choices) if self.dataset.has_own_choices else 1)

    def sample(self, text: Text) -> Sample:
        first, second = text.pieces
        return self.spec.family.classifier_sample(first, second, self.spec.tokenizer, self.dataset.args.pool_token)


def choose_encoding(dataset: Dataset, spec: ModelSpec) -> Encoding:
    """Return the encoding that suits the task, its flags and the model."""
    args = dataset.args
    if not dataset.is_cloze:
        return Classifier(dataset, tuple(map(Cut, dataset.text_pair)), spec)
    spec.require_language_model("--cloze-eval")
    if args.pattern_id >= len(dataset.patterns):
        raise MastercopyError(f"--pattern-id must be from 0 to {len(dataset.patterns) - 1} for {dataset.name}.")
    pattern = dataset.patterns[args.pattern_id]
    words = [tuple(spec.tokenizer.encode(word)) for word in dataset.label_words()]
    if len(set(words)) < len(words):
        raise MastercopyError(f"the label words {list(dataset.label_words())} are not distinct for this tokenizer.")
    if not dataset.has_own_choices and len(words) != len(dataset.labels):
        raise MastercopyError(f"{dataset.name} has {len(dataset.labels)} labels, but {len(words)} label words.")
    if not spec.config.block_lm:
        return LeftToRightCloze(dataset, pattern, spec)
    if dataset.has_own_choices or args.multi_token or any(len(word) != 1 for word in words):
        return GlmCloze(dataset, pattern, spec)
    return GlmLabelWords(dataset, pattern, spec, label_ids=[word[0] for word in words])

"""From an example to the model's samples: one for all its choices, or one for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from arguments import Settings
from data_utils.batching import Ids, Sample, ids
from data_utils.infilling import fill_in
from data_utils.tokenizer import Tokenizer
from mastercopy.errors import MastercopyError
from tasks.choices.dataset import Dataset, Example
from tasks.choices.pattern import BLANK, Cut, Pattern, fill, shortened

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


class Encoding(ABC):
    words: list[int] | None = None  # the label words, where their logits are the scores
    sums_tokens = False  # whether a choice's score is the log-likelihood of its scored tokens

    def __init__(self, dataset: Dataset, pattern: Pattern, args: Settings, tokenizer: Tokenizer) -> None:
        self.dataset, self.pattern, self.args, self.tokenizer = dataset, pattern, args, tokenizer

    @abstractmethod
    def added_tokens(self) -> int:
        """How many a sample has beyond the pieces and the answer."""

    @abstractmethod
    def sample(self, text: Text) -> Sample: ...

    def answers(self, example: Example) -> Sequence[str]:
        return self.dataset.answers(example)

    def encode(self, examples: Sequence[Example]) -> list[list[Text]]:
        filled = [
            [(fill(self.pattern, {**e.fields, "choice": choice}), answer) for choice, answer in self._alternatives(e)]
            for e in examples
        ]
        distinct = iter(
            dict.fromkeys(text for each in filled for pieces, answer in each for text in (*pieces.texts, answer))
        )
        tokens: dict[str, Ids] = {}
        while texts := list(islice(distinct, _TEXTS_AT_ONCE)):
            tokens |= zip(texts, map(ids, self.tokenizer.encode_batch(texts)), strict=True)
        encoded = []
        for example, alternatives in zip(examples, filled, strict=True):
            longest = max(len(tokens[answer]) for _, answer in alternatives)
            choices = []
            for (pieces, blank, cuttable), answer in alternatives:
                # Making room for the longest answer gives all choices one context, which then runs once.
                answer_length = longest if self.args.truncation == "longest" else len(tokens[answer])
                lengths = [len(tokens[piece]) for piece in pieces]
                kept = shortened(
                    lengths, cuttable, self.args.seq_length - self.added_tokens() - answer_length, self.args.truncation
                )
                if kept is None:
                    raise MastercopyError(
                        f"{example.where}: too long for --seq-length {self.args.seq_length} even if cut. Raise it."
                    )
                if self.sums_tokens and not len(tokens[answer]):
                    raise MastercopyError(f"{example.where}: the choice {answer!r} has no tokens.")
                cut = [tokens[piece][:length] for piece, length in zip(pieces, kept, strict=True)]
                choices.append(Text(cut, blank, tokens[answer], kept != lengths))
            encoded.append(choices)
        return encoded

    def _alternatives(self, example: Example) -> list[tuple[str, str]]:
        answers = self.answers(example)
        return list(zip(example.choices or [""] * len(answers), answers, strict=False))


class GlmCloze(Encoding):
    """Part A holds the pattern with a mask, and Part B each answer."""

    sums_tokens = True

    def added_tokens(self) -> int:
        return 4  # CLS, the mask, EOS and the start of Part B

    def sample(self, text: Text) -> Sample:
        tokenizer, before = self.tokenizer, text.before()
        part_a = np.concatenate([[tokenizer["ENC"]], before, [tokenizer["MASK"]], text.after(), [tokenizer["eos"]]])
        return fill_in(part_a, [(1 + len(before), text.answer)], tokenizer, close=self.dataset.ends_answers)


class GlmLabelWords(GlmCloze):
    """One sample, whose logits for the label words at the start of Part B are the scores."""

    sums_tokens = False

    def __init__(self, dataset: Dataset, pattern: Pattern, args: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(dataset, pattern, args, tokenizer)
        self.words = [tokenizer.encode(word)[0] for word in dataset.label_words()]

    def answers(self, example: Example) -> Sequence[str]:
        return [""]


class LeftToRightCloze(Encoding):
    """A choice's score is the likelihood of the filled-in text from the blank onward."""

    sums_tokens = True

    def added_tokens(self) -> int:
        return int(self.pattern[0] is BLANK)

    def sample(self, text: Text) -> Sample:
        before = text.before() if len(text.before()) else ids([self.tokenizer["eos"]])
        after = ids([]) if self.dataset.is_generative else text.after()
        return Sample.left_to_right(np.concatenate([before, text.answer, after]), len(before))


class Classifier(Encoding):
    """The two texts side by side, read by the head at one place."""

    def __init__(self, dataset: Dataset, args: Settings, tokenizer: Tokenizer) -> None:
        first, second = dataset.text_pair
        super().__init__(dataset, (Cut(first), Cut(second)), args, tokenizer)
        self._is_roberta = args.pretrained_bert and tokenizer["sep"] == tokenizer["eos"]

    def added_tokens(self) -> int:
        return 4 if self.args.block_lm or self._is_roberta else 3 if self.args.pretrained_bert else 2

    def answers(self, example: Example) -> Sequence[str]:
        return [""] * (len(example.choices) if self.dataset.has_own_choices else 1)

    def sample(self, text: Text) -> Sample:
        tokenizer, (first, second) = self.tokenizer, text.pieces
        if self.args.pretrained_bert:
            head = [tokenizer["ENC"], *first, tokenizer["sep"]]
            tail = [*[tokenizer["sep"]] * self._is_roberta, *second, tokenizer["sep"]] if len(second) else []
            return replace(Sample.bidirectional(head + tail), block_positions=ids([0] * len(head) + [1] * len(tail)))
        if not self.args.block_lm:  # only the last token sees all the others
            tokens = [*first, tokenizer["eos"], *second, tokenizer["eos"]]
            return replace(Sample.bidirectional(tokens, len(tokens) - 1), sep=0)
        part_a = [tokenizer["ENC"], *first, *([tokenizer["sep"], *second] if len(second) else []), tokenizer["eos"]]
        if self.args.pool_token == "start":
            return fill_in(part_a, [(0, [])], tokenizer)
        return Sample.bidirectional(part_a, 0 if self.args.pool_token == "cls" else len(part_a) - 1)


def choose_encoding(dataset: Dataset, args: Settings, tokenizer: Tokenizer) -> Encoding:
    if not args.cloze_eval:
        return Classifier(dataset, args, tokenizer)
    if args.pretrained_bert:
        raise MastercopyError("a BERT or RoBERTa is finetuned with a classifier head. Leave --cloze-eval out.")
    if args.pattern_id >= len(dataset.patterns):
        raise MastercopyError(f"--pattern-id must be from 0 to {len(dataset.patterns) - 1} for {dataset.name}.")
    pattern = dataset.patterns[args.pattern_id]
    words = [tuple(tokenizer.encode(word)) for word in dataset.label_words()]
    if len(set(words)) < len(words):
        raise MastercopyError(f"the label words {list(dataset.label_words())} are not distinct for this tokenizer.")
    if not args.block_lm:
        return LeftToRightCloze(dataset, pattern, args, tokenizer)
    single = not dataset.has_own_choices and not args.multi_token and all(len(word) == 1 for word in words)
    return (GlmLabelWords if single else GlmCloze)(dataset, pattern, args, tokenizer)

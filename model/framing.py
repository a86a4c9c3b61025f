"""Building a model's input: the special tokens around a text, and the place of its continuation or blank."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from arguments import Settings
from data_utils.batching import Ids, PackedBatch, Sample, Tokens, ids
from data_utils.blend import BlendPosition
from data_utils.corpus import Corpus
from data_utils.tokenizer import Tokenizer
from data_utils.vocabularies import Frame
from data_utils.windows import CausalBlend, CausalSampler, Sampler
from mastercopy import MastercopyError

MASK = re.compile(r"\[[gs]?MASK\]")


class Prompt(NamedTuple):
    """A tokenised text with its special tokens. The model generates one span for each blank."""

    tokens: Tokens
    blanks: Sequence[int]  # a GLM's mask indices; for a causal model, the index just past the text
    history: Sequence[int] = ()  # tokens that n-gram blocking treats as already generated


class SourceFrame(NamedTuple):
    """The tokens that a seq2seq task puts before and after each source text."""

    before: list[int]
    after: list[int]
    space: str = ""  # prepended to the source text before tokenising


@dataclass(frozen=True)
class Framing:
    """Builds the inputs of a left-to-right model. GLMs and encoders subclass this for their own input formats."""

    tokenizer: Tokenizer
    name: ClassVar[str] = "left_to_right"  # tells an exported pipeline how to score cloze answers
    fills_blanks: ClassVar[bool] = False  # whether the model sees the text after a blank before it writes
    shares_context: ClassVar[bool] = True  # whether the model takes samples that branch into several endings

    def sample(self, prompt: Prompt, spans: Sequence[Tokens]) -> Sample:
        """Return a sample whose targets are `spans`, one per blank, in order. No end token is added."""
        return Sample.left_to_right([*prompt.tokens, *spans[0]], len(prompt.tokens))

    def end_tokens(self) -> list[int]:
        """Return the token ids that stop generation. Training ends each span with the first of them."""
        return self.tokenizer.end_ids

    def shared_positions(self, length: int) -> int:
        """Return how many of `length` tokens count against the position limit that a prompt and its output share."""
        return length

    def advanced(self, step: PackedBatch, moving: Tensor) -> PackedBatch:
        """Advance a decoding step's positions by one token, in the rows where `moving` ([rows]) is true."""
        return replace(step, positions=step.positions + moving)

    def user_prompt(self, text: str, where: str) -> Prompt:
        """Tokenise a user's prompt and add its special tokens. `where` identifies the prompt in error messages."""
        if MASK.search(text):
            problem = "a left-to-right model continues a text, and cannot fill a mask"
            raise MastercopyError(f"{where}: {problem}. Use a GLM.")
        tokens = self.tokenizer.started(self.tokenizer.encode(text))
        return Prompt(tokens, [len(tokens)], history=tokens)

    def joined(self, text: str, written: str) -> str:
        return text + written

    def source_frame(self, summarises: bool) -> SourceFrame:
        cue = "\nTL;DR:" if summarises else "\nOutput:"
        return SourceFrame(self.tokenizer.start_ids, self.tokenizer.encode(cue, continuing=True))

    def source_prompt(self, frame: SourceFrame, source: list[int], padded_length: int) -> Prompt:
        """Add the frame's tokens to a source text. Only a 2021 GLM, which attends to padding, uses `padded_length`."""
        tokens = self.tokenizer.started(source + frame.after)
        return Prompt(tokens, [len(tokens)])

    def cloze_overhead(self, begins_with_blank: bool) -> int:
        """Return how many special tokens `cloze_sample` adds."""
        return len(self.tokenizer.start_ids) or int(begins_with_blank)

    def cloze_sample(self, before: Ids, answer: Ids, after: Ids, scores_end: bool, scores_after: bool) -> Sample:
        """Build the sample that scores `answer` in a blank. Only GLMs use `scores_end`; others use `scores_after`."""
        context = ids(self.tokenizer.started(before.tolist()) or [self.tokenizer["eos"]])
        return Sample.left_to_right(np.concatenate([context, answer, after if scores_after else ids([])]), len(context))

    def passage_overhead(self) -> int:
        """Return how much longer `passage_sample`'s input is than the whole passage."""
        return len(self.tokenizer.start_ids) - 1  # the last token is only a target

    def passage_sample(self, text: Sequence[int], scored: int, is_whole: bool, unidirectional: bool) -> Sample:
        """Return the sample that predicts the last `scored` tokens of `text`, a whole passage or a window into it."""
        framed = [*self.tokenizer.start_ids, *text]
        return Sample.left_to_right(framed, len(framed) - scored)

    def describe_reading(self, unidirectional: bool) -> str:
        """Say how `passage_sample` presents a text, for the log."""
        return f"left to right, {'after the start token' if self.tokenizer.start_ids else 'with no added token'}"

    @cached_property
    def classifier_overhead(self) -> int:
        """The most special tokens that `classifier_sample` adds."""
        return len(self.classifier_sample(ids([0]), ids([0]), pool_token="start").tokens) - 2

    def classifier_sample(self, first: Ids, second: Ids, pool_token: str) -> Sample:
        """Join two texts with special tokens, and mark the token that the classifier head reads."""
        tokens = [*self.tokenizer.start_ids, *first, self.tokenizer["eos"], *second, self.tokenizer["eos"]]
        return replace(Sample.bidirectional(tokens, len(tokens) - 1), sep=0)  # only the last token sees all others

    @property
    def tokenizer_frames(self) -> tuple[Frame, Frame] | None:
        """The frames of one text and of a pair, if a classifier's input is just what Transformers' tokenizer gives."""
        return None

    def check_pretraining_length(self, length: int) -> None:
        """Raise if `length` is too short for `sampler` to build a pretraining sample."""

    def sampler(self, corpora: list[Corpus], order: BlendPosition, args: Settings, length: int, seed: int) -> Sampler:
        """Return the source of pretraining samples, of up to `length` tokens each."""
        borders = args.sample_one_document, args.document_end == "token"
        return CausalBlend([CausalSampler(each, self.tokenizer, length, seed, *borders) for each in corpora], order)

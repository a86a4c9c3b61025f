"""The inputs of Transformers' models: an encoder's special tokens, and its samples for masked pretraining."""

from dataclasses import dataclass, replace

import numpy as np

from arguments import Settings
from data_utils.batching import Ids, Sample
from data_utils.blend import BlendPosition
from data_utils.corpus import Corpus
from data_utils.vocabularies import FIRST, SECOND, Frame
from data_utils.windows import Sampler
from mastercopy import MastercopyError
from model.framing import Framing

# BERT's objective: this share of the tokens is predicted. Most of them are masked, and some are replaced at random.
_PREDICTED, _MASKED, _REPLACED = 0.15, 0.8, 0.1


class CausalFraming(Framing):
    shares_context = False


class EncoderFraming(Framing):
    @property
    def tokenizer_frames(self) -> tuple[Frame, Frame] | None:
        own = self.tokenizer.own_vocabulary
        return own.frames if own else None

    def _frames(self) -> tuple[Frame, Frame]:
        """Return the tokenizer's frames, or BERT's and RoBERTa's for a vocabulary of the 2021 code."""
        if frames := self.tokenizer_frames:
            return frames
        sep = self.tokenizer["sep"]
        single = [(self.tokenizer["ENC"], 0), (FIRST, 0), (sep, 0)]
        between = [(sep, 1)] if sep == self.tokenizer["eos"] else []  # RoBERTa has two separators between the texts
        return single, [*single, *between, (SECOND, 1), (sep, 1)]

    def classifier_sample(self, first: Ids, second: Ids, pool_token: str) -> Sample:
        return Sample.in_frame(self._frames()[len(second) > 0], first, second)

    def check_pretraining_length(self, length: int) -> None:
        if length <= len(self._frames()[0]):
            raise MastercopyError(f"--seq-length {length} leaves no room for a text between the special tokens.")

    def sampler(self, corpora: list[Corpus], order: BlendPosition, args: Settings, length: int, seed: int) -> Sampler:
        own = self.tokenizer.own_vocabulary
        mask = own.special_id("mask_token") if own else self.tokenizer["MASK"]
        if mask is None:
            raise MastercopyError("an encoder is pretrained on masked tokens, and its tokenizer has no mask_token.")
        frame = self._frames()[0]
        windows = super().sampler(corpora, order, args, length - len(frame) + 1, seed)
        return MaskedSampler(windows, frame, mask, self.tokenizer["eos"], len(self.tokenizer.pieces), seed)


@dataclass
class MaskedSampler:
    """Masks the windows that a causal model would read. A sample follows from the seed and its number alone."""

    windows: Sampler
    frame: Frame
    mask: int
    end: int  # the token between documents
    vocabulary_size: int
    seed: int

    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        samples = []
        for number in own:
            rng = np.random.default_rng([self.seed % 2**63, number])
            windows = self.windows.samples(step, everyone, range(number, number + 1))
            samples += [sample for window in windows if (sample := self._masked(window.tokens, rng))]
        return samples

    def _masked(self, text: Ids, rng: np.random.Generator) -> Sample | None:
        special = [self.end, *(token for token, _ in self.frame)]
        plain = np.flatnonzero(~np.isin(text, special))
        if not len(plain):
            return None
        sample = Sample.in_frame(self.frame, text[plain[0] : plain[-1] + 1])
        candidates = np.flatnonzero(~np.isin(sample.tokens, special))
        scored = np.sort(rng.choice(candidates, max(1, round(_PREDICTED * len(candidates))), replace=False))
        targets = sample.tokens[scored]
        fate = rng.random(len(scored))
        others = np.where(fate < _MASKED + _REPLACED, rng.integers(self.vocabulary_size, size=len(scored)), targets)
        tokens = sample.tokens.copy()
        tokens[scored] = np.where(fate < _MASKED, self.mask, others)
        return replace(sample, tokens=tokens, scored=scored, targets=targets)

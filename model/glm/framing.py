"""A GLM's inputs. Part A is the text with its masks, and Part B holds the spans that fill them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch import Tensor

from arguments import Settings
from data_utils.batching import Ids, PackedBatch, Sample, Tokens
from data_utils.blend import BlendPosition
from data_utils.corpus import Corpus
from data_utils.infilling import BlankInfilling, Objectives, infilling_sample, mask_indices, padded
from data_utils.windows import DocumentSampler, Sampler
from mastercopy import MastercopyError
from model.framing import MASK, Framing, Prompt, SourceFrame

_SPECIAL_TOKENS = 4  # CLS, the mask, EOS and the start of Part B


class GLMFraming(Framing):
    name = "infilling"
    fills_blanks = True

    def sample(self, prompt: Prompt, spans: Sequence[Tokens]) -> Sample:
        blanks = list(zip(prompt.blanks, spans, strict=False))
        return infilling_sample(prompt.tokens, blanks, self.tokenizer, close=False)

    def end_tokens(self) -> list[int]:
        return [self.tokenizer["eop"], self.tokenizer["eos"]]

    def shared_positions(self, length: int) -> int:
        return 0  # a generated span reuses its mask's position, and advances only block positions

    def advanced(self, step: PackedBatch, moving: Tensor) -> PackedBatch:
        return replace(step, block_positions=step.block_positions + moving)

    def user_prompt(self, text: str, where: str) -> Prompt:
        tokenizer = self.tokenizer
        text = text if MASK.search(text) else f"{text}[gMASK]"
        text = text if tokenizer.spec.task_mask else MASK.sub("[MASK]", text)
        closing = [] if text.rstrip().endswith("[gMASK]") else [tokenizer["eos"]]
        tokens = [tokenizer["ENC"], *tokenizer.encode(text), *closing]
        return Prompt(tokens, mask_indices(tokens, tokenizer))

    def joined(self, text: str, written: str) -> str:
        return (text.rstrip(" ") if written.startswith(" ") else text) + written

    def source_frame(self, summarises: bool) -> SourceFrame:
        tokenizer = self.tokenizer
        if summarises:
            return SourceFrame([tokenizer["ENC"], tokenizer["sMASK"], *tokenizer.encode(" Content:")], [], space=" ")
        return SourceFrame([tokenizer["ENC"]], [tokenizer["sMASK"], tokenizer["eos"]])

    def source_prompt(self, frame: SourceFrame, source: list[int], padded_length: int) -> Prompt:
        tokens = [*frame.before, *source, *frame.after]
        return Prompt(padded(tokens, padded_length, self.tokenizer), [len(tokens) - 2 if frame.after else 1])

    def cloze_overhead(self, begins_with_blank: bool) -> int:
        return _SPECIAL_TOKENS

    def cloze_sample(self, before: Ids, answer: Ids, after: Ids, scores_end: bool, scores_after: bool) -> Sample:
        tokenizer = self.tokenizer
        part_a = np.concatenate([[tokenizer["ENC"]], before, [tokenizer["MASK"]], after, [tokenizer["eos"]]])
        return infilling_sample(part_a, [(1 + len(before), answer)], tokenizer, close=scores_end)

    def passage_overhead(self) -> int:
        return _SPECIAL_TOKENS

    def passage_sample(self, text: Sequence[int], scored: int, is_whole: bool, unidirectional: bool) -> Sample:
        known = 1 if unidirectional else len(text) - scored
        closing = [self.tokenizer["eos"]] if is_whole else []
        part_a = [self.tokenizer["ENC"], *text[:known], self.tokenizer["gMASK"], *closing]
        return self.sample(Prompt(part_a, [known + 1]), [text[known:]]).scoring_last(scored)

    def describe_reading(self, unidirectional: bool) -> str:
        return f"as a GLM, with {'one token' if unidirectional else 'the context'} in Part A"

    def classifier_sample(self, first: Ids, second: Ids, pool_token: str) -> Sample:
        tokenizer = self.tokenizer
        part_a = [tokenizer["ENC"], *first, *([tokenizer["sep"], *second] if len(second) else []), tokenizer["eos"]]
        if pool_token == "start":
            return infilling_sample(part_a, [(0, [])], tokenizer)
        return Sample.bidirectional(part_a, 0 if pool_token == "cls" else len(part_a) - 1)

    def check_pretraining_length(self, length: int) -> None:
        if length < _SPECIAL_TOKENS:
            raise MastercopyError(f"--block-lm needs a --seq-length of at least {_SPECIAL_TOKENS}.")

    def sampler(self, corpora: list[Corpus], order: BlendPosition, args: Settings, length: int, seed: int) -> Sampler:
        starts = args.sample_one_document, args.non_sentence_start
        texts = [DocumentSampler(each, self.tokenizer, length, *starts) for each in corpora]
        flags: dict[str, Any] = args.flag_values() | {"seq_length": length}
        objectives = Objectives(**{field.name: flags[field.name] for field in fields(Objectives)})
        return BlankInfilling(lambda number, rng: texts[order[number][0]].draw(rng), self.tokenizer, objectives, seed)

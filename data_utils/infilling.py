"""GLM's blank infilling. Part A is the text with mask tokens, and Part B holds the spans that they replace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from data_utils import spans
from data_utils.batching import Ids, Sample, Tokens, ids
from data_utils.tokenizer import Tokenizer
from data_utils.windows import truncate_at_sentence, window_start

SHORTEST_CROP = 32
_SIZING_SAMPLES = 64  # a step's first 64 texts set the length of its long (gMASK) span, so that all ranks agree
_STEP, _TEXT, _SPANS = range(3)  # ids of three independent random number streams


@dataclass(frozen=True)
class Objectives:
    """The flags that set the mix of pretraining objectives, and how spans are masked."""

    seq_length: int
    bert_prob: float
    gap_sentence_prob: float
    gap_sentence_ratio: float
    gpt_infill_prob: float
    gpt_min_ratio: float
    avg_block_length: float
    block_mask_prob: float
    short_seq_prob: float
    single_span_prob: float
    no_shuffle_block: bool
    no_block_position: bool


def infilling_sample(
    part_a: Tokens, blanks: Sequence[tuple[int, Tokens]], tokenizer: Tokenizer, close: bool = True
) -> Sample:
    """Build an infilling sample from the masked text `part_a` and the spans that fill its masks.

    `blanks` holds (position of the mask, tokens of the span), in the order of generation.
    With `close`, each span's targets end with the end-of-piece (eop) token.
    """
    sep = len(part_a)
    tokens, positions, blocks = [ids(part_a)], [np.arange(sep)], [np.zeros(sep, np.int64)]
    targets = []
    for mask_position, span in blanks:
        target = ids(np.append(span, tokenizer["eop"]) if close else span)
        targets.append(target)
        tokens.append(np.append(tokenizer["sop"], target[:-1]))
        positions.append(np.full(len(target), mask_position))
        blocks.append(np.arange(1, len(target) + 1))
    joined = np.concatenate(tokens)
    part_b = np.arange(sep, len(joined))
    return Sample(joined, np.concatenate(positions), np.concatenate(blocks), sep, part_b, np.concatenate(targets))


def mask_indices(tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    masks = {tokenizer[name] for name in ("MASK", "gMASK", "sMASK")}
    return [index for index, token in enumerate(tokens) if token in masks]


def padded(part_a: Sequence[int], length: int, tokenizer: Tokenizer) -> Ids:
    return ids([*part_a, *[tokenizer["eos"]] * (length - len(part_a))])


def mask_spans(text: Ids, in_order: Sequence[spans.Span], mask: int, tokenizer: Tokenizer) -> Sample:
    """Build a sample in which each span is replaced by the token `mask`, and predicted in the order given."""
    masked = text.copy()
    kept = np.ones(len(text), dtype=bool)
    for start, stop in in_order:
        masked[start] = mask
        kept[start + 1 : stop] = False
    new_position = kept.cumsum() - 1
    targets = [(new_position[start], text[start:stop]) for start, stop in in_order]
    return infilling_sample(masked[kept], targets, tokenizer)


def mask_suffix(text: Ids, start: int, tokenizer: Tokenizer) -> Sample:
    """Build a sample that predicts the text from `start` on, after a gMASK. CLS tokens are not scored."""
    part_a = np.append(text[:start], tokenizer["gMASK"])
    sample = infilling_sample(part_a, [(start, text[start:])], tokenizer, close=False)
    counted = sample.targets != tokenizer["ENC"]
    return replace(sample, scored=sample.scored[counted], targets=sample.targets[counted])


@dataclass
class BlankInfilling:
    """Draws the blank-infilling samples for GLM pretraining.

    A step's objective, crop length and long-span length depend only on the seed and the step.
    A sample's text and spans are drawn from the seed and the sample's number.
    """

    draw_text: Callable[[int, Generator], Ids]  # takes the sample's number, and returns its text
    tokenizer: Tokenizer
    settings: Objectives
    seed: int
    _lengths: dict[tuple[range, int | None], list[int]] = field(default_factory=dict, init=False)

    def _rng(self, stream: int, number: int) -> Generator:
        return np.random.default_rng([self.seed, stream, number])

    def plan(self, step: int) -> tuple[str, int | None, float]:
        """Draw a step's objective, its crop length, and a number in [0, 1) that sets the gMASK span's length."""
        settings = self.settings
        rng = self._rng(_STEP, step)
        single_draw, objective_draw, crop_draw, size_draw = rng.random(4).tolist()
        if single_draw < settings.single_span_prob:
            return "single", None, size_draw
        is_cropped = crop_draw < settings.short_seq_prob
        crop = int(rng.integers(SHORTEST_CROP, settings.seq_length - 1)) if is_cropped else None
        if objective_draw < settings.bert_prob:
            return "bert", crop, size_draw
        objective = "sentence" if objective_draw < settings.bert_prob + settings.gap_sentence_prob else "gpt"
        return objective, crop, size_draw

    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        objective, crop, size_draw = self.plan(step)
        long_span = self._long_span(everyone[:_SIZING_SAMPLES], crop, size_draw) if objective == "gpt" else 0
        built = []
        for number in own:
            rng = self._rng(_SPANS, number)
            texts = self._texts(number, crop)
            built += [self._sample(text, objective, long_span, rng) for text in texts if len(text) > 2]
        samples = [sample for sample in built if sample is not None]
        if self.settings.no_block_position:
            return [replace(sample, block_positions=sample.block_positions.clip(max=1)) for sample in samples]
        return samples

    def _long_span(self, numbers: range, crop: int | None, size_draw: float) -> int:
        """Return a step's gMASK span length: between `gpt_min_ratio` of its shortest text and its longest text."""
        if (numbers, crop) not in self._lengths:  # cached, because every microbatch of the step needs the lengths
            self._lengths = {(numbers, crop): [len(text) for each in numbers for text in self._texts(each, crop)]}
        lengths = self._lengths[numbers, crop] or [0]
        shortest = max(1, int(self.settings.gpt_min_ratio * min(lengths)))
        return shortest + int(size_draw * max(0, max(lengths) - 1 - shortest))

    def _texts(self, number: int, crop: int | None) -> list[Ids]:
        """Draw the text of sample `number`. With `crop`, cut it into windows of CLS plus up to `crop` tokens."""
        rng = self._rng(_TEXT, number)
        text = self.draw_text(number, rng)
        if crop is None:
            return [text]
        cls, body = text[0], text[1:]
        count = (self.settings.seq_length - 1) // crop
        starts = [window_start(body, crop, self.tokenizer, rng) for _ in range(count)]
        return [np.append(cls, truncate_at_sentence(body[start:], crop, self.tokenizer)) for start in starts]

    def _sample(self, text: Ids, objective: str, long_span: int, rng: Generator) -> Sample | None:
        """Mask one text for the objective. Return None if no span fits."""
        settings, tokenizer = self.settings, self.tokenizer
        if objective == "gpt":
            length = min(long_span, len(text) - 2)
            several_documents = np.isin(text[1:-1], (tokenizer["eos"], tokenizer["ENC"])).any()
            if rng.random() < settings.gpt_infill_prob or several_documents:
                return mask_suffix(text, len(text) - length, tokenizer)
            chosen, mask = spans.place_randomly([length], text, tokenizer, rng), "gMASK"
        elif objective == "sentence":
            chosen, mask = spans.choose_sentences(text, settings.gap_sentence_ratio, tokenizer, rng), "sMASK"
        else:
            total = 1 if objective == "single" else max(1, int(spans.MASK_RATIO * len(text)))
            lengths = spans.draw_lengths(total, settings.avg_block_length, rng)
            chosen, mask = spans.place_randomly(lengths, text, tokenizer, rng), "MASK"
        if not chosen:
            return None
        in_order = chosen if settings.no_shuffle_block else [chosen[index] for index in rng.permutation(len(chosen))]
        sample = mask_spans(text, in_order, tokenizer[mask], tokenizer)
        if mask == "MASK" and settings.block_mask_prob:
            blanked = (sample.block_positions > 1) & (rng.random(len(sample.tokens)) < settings.block_mask_prob)
            sample.tokens[blanked] = tokenizer["dBLOCK"]
        return sample

"""GLM's blank infilling: Part A is the text with masks, Part B the hidden spans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from data_utils import spans
from data_utils.batching import Ids, Sample, ids
from data_utils.tokenizer import Tokenizer
from data_utils.windows import cut_back, window_start

SHORTEST_CROP = 32
_STEP, _TEXT, _SPANS = range(3)  # independent random streams


@dataclass(frozen=True)
class Objectives:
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


def fill_in(
    part_a: Sequence[int] | Ids,
    blanks: Sequence[tuple[int, Sequence[int] | Ids]],
    tokenizer: Tokenizer,
    close: bool = True,
) -> Sample:
    """`blanks` pairs a mask's place with its tokens, in the order of generation. `close` asks for eop after each."""
    sep = len(part_a)
    tokens, positions, blocks, targets = [ids(part_a)], [np.arange(sep)], [np.zeros(sep, np.int64)], []
    for place, hidden in blanks:
        wanted = ids(np.append(hidden, tokenizer["eop"]) if close else hidden)
        targets.append(wanted)
        tokens.append(np.append(tokenizer["sop"], wanted[:-1]))
        positions.append(np.full(len(wanted), place))
        blocks.append(np.arange(1, len(wanted) + 1))
    joined = np.concatenate(tokens)
    scored = np.arange(sep, len(joined))
    return Sample(joined, np.concatenate(positions), np.concatenate(blocks), sep, scored, np.concatenate(targets))


def hide(text: Ids, in_order: Sequence[spans.Span], mask: int, tokenizer: Tokenizer) -> Sample:
    masked, kept = text.copy(), np.ones(len(text), dtype=bool)
    for start, stop in in_order:
        masked[start], kept[start + 1 : stop] = mask, False
    new_place = kept.cumsum() - 1
    return fill_in(masked[kept], [(new_place[start], text[start:stop]) for start, stop in in_order], tokenizer)


def hide_suffix(text: Ids, start: int, tokenizer: Tokenizer) -> Sample:
    sample = fill_in(np.append(text[:start], tokenizer["gMASK"]), [(start, text[start:])], tokenizer, close=False)
    counted = sample.targets != tokenizer["ENC"]
    return replace(sample, scored=sample.scored[counted], targets=sample.targets[counted])


class BlankInfilling:
    """What a step shares depends on the seed and the step; the rest on the seed and the sample's number."""

    def __init__(self, draw_text: Callable[[Generator], Ids], tokenizer: Tokenizer, settings: Objectives, seed: int):
        self._draw_text, self._tokenizer, self._settings, self._seed = draw_text, tokenizer, settings, seed

    def _rng(self, stream: int, number: int) -> Generator:
        return np.random.default_rng([self._seed, stream, number])

    def plan(self, step: int) -> tuple[str, int | None, float]:
        """A step's objective, the length its texts are cropped to, and the draw that sizes a long span."""
        settings, rng = self._settings, self._rng(_STEP, step)
        single, objective, crop, size = rng.random(4).tolist()
        if single < settings.single_span_prob:
            return "single", None, size
        cropped = int(rng.integers(SHORTEST_CROP, settings.seq_length - 1)) if crop < settings.short_seq_prob else None
        if objective < settings.bert_prob:
            return "bert", cropped, size
        return "sentence" if objective < settings.bert_prob + settings.gap_sentence_prob else "gpt", cropped, size

    def samples(self, step: int, everyone: range, own: range) -> list[Sample]:
        """The samples numbered `own`, of a step that takes `everyone` over all ranks."""
        objective, crop, size = self.plan(step)
        texts = {number: self._texts(number, crop) for number in (everyone if objective == "gpt" else own)}
        lengths = [len(text) for each in texts.values() for text in each] or [0]
        shortest = max(1, int(self._settings.gpt_min_ratio * min(lengths)))
        long_span = shortest + int(size * max(0, max(lengths) - 1 - shortest))
        built = []
        for number in own:
            rng = self._rng(_SPANS, number)
            built += [self._sample(text, objective, long_span, rng) for text in texts[number] if len(text) > 2]
        samples = [sample for sample in built if sample is not None]
        if self._settings.no_block_position:
            return [replace(sample, block_positions=sample.block_positions.clip(max=1)) for sample in samples]
        return samples

    def _texts(self, number: int, crop: int | None) -> list[Ids]:
        rng = self._rng(_TEXT, number)
        text = self._draw_text(rng)
        if crop is None:
            return [text]
        body, count = text[1:], (self._settings.seq_length - 1) // crop
        starts = [window_start(body, crop, self._tokenizer, rng) for _ in range(count)]
        return [np.append(text[0], cut_back(body[start:], crop, self._tokenizer)) for start in starts]

    def _sample(self, text: Ids, objective: str, long_span: int, rng: Generator) -> Sample | None:
        settings, tokenizer = self._settings, self._tokenizer
        if objective == "gpt":
            length = min(long_span, len(text) - 2)
            several_documents = np.isin(text[1:-1], (tokenizer["eos"], tokenizer["ENC"])).any()
            if rng.random() < settings.gpt_infill_prob or several_documents:
                return hide_suffix(text, len(text) - length, tokenizer)
            chosen, mask = spans.placed([length], text, tokenizer, rng), "gMASK"
        elif objective == "sentence":
            chosen, mask = spans.sentences(text, settings.gap_sentence_ratio, tokenizer, rng), "sMASK"
        else:
            total = 1 if objective == "single" else max(1, int(spans.MASKED_SHARE * len(text)))
            lengths = spans.short_lengths(total, settings.avg_block_length, rng)
            chosen, mask = spans.placed(lengths, text, tokenizer, rng), "MASK"
        if not chosen:
            return None
        in_order = chosen if settings.no_shuffle_block else [chosen[index] for index in rng.permutation(len(chosen))]
        sample = hide(text, in_order, tokenizer[mask], tokenizer)
        if mask == "MASK" and settings.block_mask_prob:
            blanked = (sample.block_positions > 1) & (rng.random(len(sample.tokens)) < settings.block_mask_prob)
            sample.tokens[blanked] = tokenizer["dBLOCK"]
        return sample

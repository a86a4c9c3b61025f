"""Generating text for a batch of prompts, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from arguments import Settings
from data_utils.batching import Ids, PackedBatch, Sample, pack
from data_utils.infilling import infilling_sample
from data_utils.tokenizer import Tokenizer
from engines.microbatch import empty_microbatch
from engines.registry import choose_engine
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device
from model.kv_cache import KeyValueCache
from mpu.random import derive_seed
from ops.packed_attention import SequenceInfo
from tasks.evaluation import run_model
from tasks.generation.search import Search, Strategy, extend

USUAL_LIMIT = 1024  # new tokens, where neither a flag nor the data gives a length: a model may never end its text


@dataclass(frozen=True)
class Request:
    """One prompt: for a GLM, Part A and the indices of its masks; for a left-to-right model, the text to continue."""

    number: int  # with the seed, it decides what is sampled
    tokens: Sequence[int] | Ids
    masks: Sequence[int]
    limit: int  # of tokens to generate, for each mask
    avoids_own_ngrams: bool = False
    is_shortened: bool = False  # whether its text had to be cut

    def cuts(self, spans: Sequence[Sequence[int]]) -> bool:
        """Return whether any of the spans that were generated reached the limit before its end token."""
        return any(len(span) >= self.limit for span in spans)


def strategy_of(args: Settings) -> Strategy:
    """Build the decoding `Strategy` (beams, sampling and length limits) from the flags."""
    sampling = args.samples, args.temperature, args.top_k, args.top_p
    return Strategy(args.num_beams, *sampling, args.length_penalty, args.min_tgt_length, args.no_repeat_ngram_size)


class Decoder:
    """A generator of text, which decodes a batch of prompts together with a key-value cache."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, args: Settings, strategy: Strategy) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._strategy = replace(strategy, never_generated=tokenizer.never_generated)
        self._seed = args.seed
        self._fills_blanks = tokenizer.spec.block_lm
        self._in_lockstep = choose_engine(args, trains=False).forward_is_collective

    def generate(self, requests: Sequence[Request]) -> list[list[list[int]]]:
        """Return, for each request, a list of tokens for each mask. A left-to-right model returns one list for each.

        Every rank must call this.
        """
        outputs: list[list[list[int]]] = [[] for _ in requests]
        spans = [len(request.masks) if self._fills_blanks else 1 for request in requests]
        for span in range(max(spans)):
            pending = [index for index, count in enumerate(spans) if span < count]
            searches = [self._search(requests[index], span) for index in pending]
            prompts = [self._prompt(requests[index], outputs[index]) for index in pending]
            self._decode(prompts, searches, max(request.limit for request in requests))
            for index, search in zip(pending, searches, strict=True):
                outputs[index].append(search.best)
        while self._in_lockstep and ranks.all_sum(0)[0]:  # counts the ranks that are still decoding, and keeps up
            run_model(self._model, replace(empty_microbatch().batch, targets=None))
        return outputs

    def _search(self, request: Request, span: int) -> Search:
        ends = [self._tokenizer["eop"], self._tokenizer["eos"]] if self._fills_blanks else self._tokenizer.end_ids
        history = list(request.tokens) if request.avoids_own_ngrams else []
        return Search(self._strategy, ends, request.limit, derive_seed(self._seed, request.number, span), history)

    def _prompt(self, request: Request, done: list[list[int]]) -> Sample:
        if not self._fills_blanks:
            return Sample.left_to_right([*request.tokens, 0], len(request.tokens))
        sample = infilling_sample(request.tokens, list(zip(request.masks, [*done, []], strict=False)), self._tokenizer)
        return replace(sample, scored=sample.scored[-1:], targets=sample.targets[-1:])

    def _log_probs(self, batch: PackedBatch, cache: KeyValueCache) -> Tensor:
        if self._in_lockstep:
            ranks.all_sum(1)  # tells the ranks that have finished to run one more forward pass
        logits = run_model(self._model, batch, cache).logits
        return logits.log_softmax(1)[:, : self._tokenizer.min_vocab_size]  # the rest of the table is padding

    def _decode(self, prompts: list[Sample], searches: list[Search], max_new_tokens: int) -> None:
        num_beams = self._strategy.beams
        batch = replace(pack(prompts), targets=None)
        cache = KeyValueCache(batch.sequences, num_beams, max_new_tokens, current_device())
        log_probs = self._log_probs(batch, cache).unsqueeze(1)
        last = batch.scored.repeat_interleave(num_beams)
        rows = torch.arange(len(last))
        sequences = (SequenceInfo(1),) * len(rows)
        inputs = batch.tokens[last], batch.positions[last], batch.block_positions[last]
        step = PackedBatch(*inputs, sequences, scored=rows, targets=None)
        counter = "block_positions" if self._fills_blanks else "positions"  # the one that counts generated tokens
        while True:
            extend(searches, log_probs)
            if all(search.done for search in searches):
                return
            # Rows that have nothing to do repeat a beam, or stay where they are.
            beams = [search.beams[row % len(search.beams)] for search in searches for row in range(num_beams)]
            moving = torch.tensor([not search.done for search in searches]).repeat_interleave(num_beams)
            cache.advance([row - row % num_beams + beam.parent for row, beam in enumerate(beams)])
            tokens = torch.tensor([beam.tokens[-1] if beam.tokens else 0 for beam in beams])
            step = replace(step, tokens=tokens, **{counter: getattr(step, counter) + moving})
            log_probs = self._log_probs(step, cache).unflatten(0, (len(searches), num_beams))

"""Generating text for a batch of prompts together, one token at a time, with a key-value cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from arguments import Settings
from data_utils.batching import PackedBatch, Sample, pack
from engines.microbatch import empty_microbatch
from engines.registry import choose_engine
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime import ranks
from model.backbone import Cache
from model.framing import Framing, Prompt
from mpu.random import derive_seed
from ops.packed_attention import SequenceInfo
from tasks.evaluation import run_model
from tasks.generation.search import Search, Strategy, extend

USUAL_LIMIT = 1024  # default cap on new tokens, since a model may never emit an end token

Show = Callable[[Sequence[int]], None]


@dataclass(frozen=True)
class Request:
    number: int  # combined with the run's seed to seed this request's sampling
    prompt: Prompt
    limit: int  # the most tokens to generate at each blank
    is_shortened: bool = False  # whether the prompt's text had to be cut

    def cuts(self, spans: Sequence[Sequence[int]]) -> bool:
        """Return whether any generated span hit the length limit before an end token."""
        return any(len(span) >= self.limit for span in spans)


def strategy_of(args: Settings) -> Strategy:
    sampling = args.samples, args.temperature, args.top_k, args.top_p
    return Strategy(args.num_beams, *sampling, args.length_penalty, args.min_tgt_length, args.no_repeat_ngram_size)


class Decoder:
    def __init__(
        self, model: nn.Module, framing: Framing, args: Settings, strategy: Strategy, show: Show | None = None
    ) -> None:
        """After each step, `show` gets the first request's tokens so far. Beams may yet change, and are not shown."""
        self._show = show if strategy.beams == 1 else None
        self._model = model
        self._new_cache: Any = unwrap(model).new_cache
        self._framing = framing
        self._strategy = replace(strategy, never_generated=framing.tokenizer.never_generated)
        self._seed = args.seed
        self._in_lockstep = choose_engine(args, trains=False).forward_is_collective

    def generate(self, requests: Sequence[Request]) -> list[list[list[int]]]:
        """Return, for each request, the tokens that fill each of its blanks. Every rank must call this."""
        outputs: list[list[list[int]]] = [[] for _ in requests]
        spans = [len(request.prompt.blanks) for request in requests]
        for span in range(max(spans)):
            pending = [index for index, count in enumerate(spans) if span < count]
            searches = [self._search(requests[index], span) for index in pending]
            prompts = [self._sample(requests[index].prompt, outputs[index]) for index in pending]
            self._decode(prompts, searches, max(request.limit for request in requests))
            for index, search in zip(pending, searches, strict=True):
                outputs[index].append(search.best)
        while self._in_lockstep and ranks.all_sum(0)[0]:  # other ranks are still decoding
            run_model(self._model, replace(empty_microbatch().batch, targets=None))
        return outputs

    def _search(self, request: Request, span: int) -> Search:
        seed = derive_seed(self._seed, request.number, span)
        return Search(self._strategy, self._framing.end_tokens(), request.limit, seed, request.prompt.history)

    def _sample(self, prompt: Prompt, done: list[list[int]]) -> Sample:
        """Build the input for generating the next span, from the prompt and the finished spans in `done`."""
        end = self._framing.end_tokens()[0]
        return self._framing.sample(prompt, [[*span, end] for span in (*done, [])]).scoring_last(1)

    def _log_probs(self, batch: PackedBatch, cache: Cache) -> Tensor:
        if self._in_lockstep:
            ranks.all_sum(1)  # tells the ranks that have finished to run one more forward pass
        logits = run_model(self._model, batch, cache).logits
        return logits.log_softmax(1)[:, : self._framing.tokenizer.min_vocab_size]  # drops the padding ids

    def _decode(self, prompts: list[Sample], searches: list[Search], max_new_tokens: int) -> None:
        num_beams = self._strategy.beams
        batch = replace(pack(prompts), targets=None)
        cache = self._new_cache(batch.sequences, num_beams, max_new_tokens)
        log_probs = self._log_probs(batch, cache).unsqueeze(1)
        last = batch.scored.repeat_interleave(num_beams)
        rows = torch.arange(len(last))
        sequences = (SequenceInfo(1),) * len(rows)
        inputs = batch.tokens[last], batch.positions[last], batch.block_positions[last]
        step = PackedBatch(*inputs, sequences, scored=rows, targets=None)
        while True:
            extend(searches, log_probs)
            if all(search.done for search in searches):
                return
            if self._show:
                self._show(searches[0].best)
            # Keep the batch shape fixed: spare rows duplicate a beam, and finished searches do not advance.
            beams = [search.beams[row % len(search.beams)] for search in searches for row in range(num_beams)]
            moving = torch.tensor([not search.done for search in searches]).repeat_interleave(num_beams)
            cache.advance([row - row % num_beams + beam.parent for row, beam in enumerate(beams)])
            tokens = torch.tensor([beam.tokens[-1] if beam.tokens else 0 for beam in beams])
            step = self._framing.advanced(replace(step, tokens=tokens), moving)
            log_probs = self._log_probs(step, cache).unflatten(0, (len(searches), num_beams))

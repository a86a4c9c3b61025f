"""Running searches on a model: a batch of prompts, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from arguments import Settings
from data_utils.batching import Ids, PackedBatch, Sample, SequenceInfo, pack
from data_utils.infilling import fill_in
from data_utils.tokenizer import Tokenizer
from mastercopy import ranks
from mastercopy.device import current_device
from mastercopy.errors import MastercopyError
from model.cache import KeyValueCache
from mpu.random import derive_seed
from tasks.generation.search import Search, Strategy
from training.evaluation import run
from training.job import idle_pass


@dataclass(frozen=True)
class Request:
    """For a GLM, Part A and the places of its masks. For a left-to-right model, the text to continue."""

    number: int  # with the seed, it decides what is sampled
    tokens: Sequence[int] | Ids
    masks: Sequence[int]
    limit: int  # of tokens to write, for each mask
    avoids_own_ngrams: bool = False


def strategy_of(args: Settings, samples: bool) -> Strategy:
    sampling = args.temperature, args.top_k, args.top_p
    return Strategy(
        args.num_beams, samples, *sampling, args.length_penalty, args.min_tgt_length, args.no_repeat_ngram_size
    )


class Decoder:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer, args: Settings, strategy: Strategy) -> None:
        self._model, self._tokenizer, self._args, self._strategy = model, tokenizer, args, strategy
        self._ends = [tokenizer["eop"], tokenizer["eos"]] if args.block_lm else [tokenizer["eos"]]

    def write(self, requests: Sequence[Request]) -> list[list[list[int]]]:
        """For each request, the tokens of each mask from left to right, or of its one continuation. All ranks call."""
        written: list[list[list[int]]] = [[] for _ in requests]
        turns = [len(request.masks) if self._args.block_lm else 1 for request in requests]
        for turn in range(max(turns)):
            pending = [
                (request, done) for request, done, count in zip(requests, written, turns, strict=True) if turn < count
            ]
            searches = [self._search(request, done) for request, done in pending]
            self._run(
                [self._prompt(request, done) for request, done in pending], searches, max(r.limit for r in requests)
            )
            for (_, done), search in zip(pending, searches, strict=True):
                done.append(search.best)
        # Under ZeRO-3 a forward pass is a collective, so a rank that has finished goes on until all have.
        while self._args.zero_stage == 3 and ranks.all_sum(0)[0]:
            run(self._model, replace(idle_pass().batch, targets=None))
        return written

    def _search(self, request: Request, done: list[list[int]]) -> Search:
        seed = derive_seed(self._args.seed, request.number, len(done))
        return Search(
            self._strategy, self._ends, request.limit, seed, list(request.tokens) if request.avoids_own_ngrams else ()
        )

    def _prompt(self, request: Request, done: list[list[int]]) -> Sample:
        if not self._args.block_lm:
            return Sample.left_to_right([*request.tokens, 0], len(request.tokens))
        sample = fill_in(request.tokens, list(zip(request.masks, [*done, []], strict=False)), self._tokenizer)
        return replace(sample, scored=sample.scored[-1:], targets=sample.targets[-1:])

    def _log_probs(self, batch: PackedBatch) -> Tensor:
        if self._args.zero_stage == 3:
            ranks.all_sum(1)
        logits = run(self._model, batch)
        if not logits.sum().isfinite():
            raise MastercopyError("the model's logits are not finite. In fp16, try --bf16 or --fp32-modules.")
        return logits.log_softmax(1)[:, : self._tokenizer.rows_needed]  # a filler row is no token

    def _run(self, prompts: list[Sample], searches: list[Search], room: int) -> None:
        width, batch = self._strategy.beams, replace(pack(prompts), targets=None)
        cache = KeyValueCache(batch.sequences, width, room, current_device())
        log_probs = self._log_probs(replace(batch, cache=cache)).unsqueeze(1)
        last = batch.scored.repeat_interleave(width)
        positions, block_positions = batch.positions[last], batch.block_positions[last]
        while True:
            for search, rows in zip(searches, log_probs, strict=True):
                if not search.done:
                    search.extend(rows[: len(search.beams)])
            if all(search.done for search in searches):
                return
            # Rows that have nothing to do repeat a beam, or stay where they are.
            beams = [search.beams[row % len(search.beams)] for search in searches for row in range(width)]
            moving = torch.tensor([not search.done for search in searches]).repeat_interleave(width)
            if self._args.block_lm:
                block_positions = block_positions + moving
            else:
                positions = positions + moving
            cache.advance([row - row % width + beam.parent for row, beam in enumerate(beams)])
            tokens = torch.tensor([beam.tokens[-1] if beam.tokens else 0 for beam in beams])
            step = PackedBatch(
                tokens,
                positions,
                block_positions,
                (SequenceInfo(1),) * len(beams),
                torch.arange(len(beams)),
                None,
                cache=cache,
            )
            log_probs = self._log_probs(step).unflatten(0, (len(searches), width))

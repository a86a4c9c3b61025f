"""Choosing the next tokens of one prompt. Greedy search and plain sampling are a beam search of width one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Strategy:
    beams: int = 1
    samples: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    length_penalty: float = 0.0
    min_length: int = 0
    no_repeat_ngram_size: int = 0


class _Beam(NamedTuple):
    tokens: list[int]
    score: float
    parent: int = 0


class Search:
    def __init__(self, strategy: Strategy, ends: Sequence[int], limit: int, seed: int, history: Sequence[int] = ()):
        """It writes at most `limit` tokens. N-grams of `history` count as already written."""
        self._strategy, self._ends, self._limit, self._history = strategy, list(ends), limit, list(history)
        self._generator = torch.Generator().manual_seed(seed)
        self.beams = [_Beam([], 0.0)]
        self._finished: list[_Beam] = []
        self.done = False

    @property
    def best(self) -> list[int]:
        """Without its end token."""
        tokens = (self._finished or self.beams)[0].tokens
        return tokens[:-1] if tokens and tokens[-1] in self._ends else tokens

    def extend(self, log_probs: Tensor) -> None:
        """Takes one row for each of `beams`."""
        strategy, length = self._strategy, len(self.beams[0].tokens) + 1
        scores = self._allowed(log_probs) + log_probs.new_tensor([beam.score for beam in self.beams])[:, None]
        ranking = scores
        if strategy.samples:  # the largest of these are a sample without replacement
            ranking = scores - torch.empty(scores.shape).exponential_(generator=self._generator).log_().to(
                scores.device
            )
        wanted = min(strategy.beams * (1 + len(self._ends)), scores.numel())
        places = ranking.flatten().topk(wanted).indices
        running = []
        for rank, (place, score) in enumerate(zip(places.tolist(), scores.flatten()[places].tolist(), strict=True)):
            parent, token = divmod(place, scores.shape[1])
            tokens = [*self.beams[parent].tokens, token]
            if score == -math.inf:
                break
            if token not in self._ends and length < self._limit:
                running.append(_Beam(tokens, score, parent))
            elif rank < strategy.beams:
                self._finished.append(_Beam(tokens, score / length**strategy.length_penalty))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: strategy.beams]
        self.done = not running or self._cannot_improve(running[: strategy.beams], length)
        if not self.done:
            self.beams = running[: strategy.beams]

    def _cannot_improve(self, running: Sequence[_Beam], length: int) -> bool:
        if len(self._finished) < self._strategy.beams:
            return False
        hope = max(beam.score for beam in running) / length**self._strategy.length_penalty
        return self._strategy.beams == 1 or hope <= self._finished[-1].score

    def _allowed(self, log_probs: Tensor) -> Tensor:
        strategy, scores = self._strategy, log_probs.clone()
        if len(self.beams[0].tokens) < strategy.min_length:
            scores[:, self._ends] = -math.inf
        if size := strategy.no_repeat_ngram_size:
            for row, beam in zip(scores, self.beams, strict=True):
                text = self._history + beam.tokens
                last = text[len(text) - size + 1 :]
                row[
                    [text[i + size - 1] for i in range(len(text) - size + 1) if text[i : i + size - 1] == last]
                ] = -math.inf
        if not strategy.samples:
            return scores
        scores = (scores / strategy.temperature).log_softmax(1).nan_to_num(-math.inf, neginf=-math.inf)
        if strategy.top_k:
            floor = scores.topk(min(strategy.top_k, scores.shape[1])).values[:, -1:]
            scores = scores.masked_fill(scores < floor, -math.inf)
        if strategy.top_p:
            ordered, order = scores.softmax(1).sort(descending=True)
            if torch.are_deterministic_algorithms_enabled():  # a GPU has no such running sum
                ordered = ordered.cpu()
            beyond = (ordered.cumsum(1) - ordered >= strategy.top_p).to(scores.device)
            scores = scores.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        return scores

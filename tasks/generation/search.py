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
    samples: bool = False  # whether to sample tokens rather than take the most likely
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    length_penalty: float = 0.0
    min_length: int = 0
    no_repeat_ngram_size: int = 0


class _Beam(NamedTuple):
    tokens: list[int]
    score: float
    parent: int = 0  # the index of the beam that this one extends


class Search:
    """The state of the beam search for one prompt. Call `extend` until `done` is set, then read `best`."""

    def __init__(self, strategy: Strategy, ends: Sequence[int], limit: int, seed: int, history: Sequence[int] = ()):
        """Start a search for at most `limit` tokens. The n-grams of `history` count as already generated."""
        self._strategy = strategy
        self._ends = list(ends)
        self._limit = limit
        self._history = list(history)
        self._generator = torch.Generator().manual_seed(seed)
        self.beams = [_Beam([], 0.0)]
        self._finished: list[_Beam] = []
        self.done = False

    @property
    def best(self) -> list[int]:
        """Return the tokens of the best beam, without its end token."""
        tokens = (self._finished or self.beams)[0].tokens
        return tokens[:-1] if tokens and tokens[-1] in self._ends else tokens

    def extend(self, log_probs: Tensor) -> None:
        """Extend the beams by one token. `log_probs` has a row for each of `beams`."""
        strategy = self._strategy
        length = len(self.beams[0].tokens) + 1
        scores = self._constrain(log_probs) + log_probs.new_tensor([beam.score for beam in self.beams])[:, None]
        ranking = scores
        if strategy.samples:  # the top scores after adding Gumbel noise are a sample without replacement
            noise = torch.empty(scores.shape).exponential_(generator=self._generator).log_()
            ranking = scores - noise.to(scores.device)
        candidates = min(strategy.beams * (1 + len(self._ends)), scores.numel())
        top = ranking.flatten().topk(candidates).indices
        running = []
        for rank, (index, score) in enumerate(zip(top.tolist(), scores.flatten()[top].tolist(), strict=True)):
            parent, token = divmod(index, scores.shape[1])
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
        """Return whether enough beams have finished, and no running beam scores better than the worst of them.

        A search of width one stops as soon as its beam has finished.
        """
        if len(self._finished) < self._strategy.beams:
            return False
        best_running = max(beam.score for beam in running) / length**self._strategy.length_penalty
        return self._strategy.beams == 1 or best_running <= self._finished[-1].score

    def _constrain(self, log_probs: Tensor) -> Tensor:
        """Apply the minimum length and the n-gram ban and, when sampling, the temperature, top-k and top-p."""
        strategy = self._strategy
        scores = log_probs.clone()
        if len(self.beams[0].tokens) < strategy.min_length:
            scores[:, self._ends] = -math.inf
        if size := strategy.no_repeat_ngram_size:
            for row, beam in zip(scores, self.beams, strict=True):
                text = self._history + beam.tokens
                prefix = text[len(text) - size + 1 :]  # the next token completes an n-gram that starts with this
                banned = [text[i + size - 1] for i in range(len(text) - size + 1) if text[i : i + size - 1] == prefix]
                row[banned] = -math.inf
        if not strategy.samples:
            return scores
        scores = (scores / strategy.temperature).log_softmax(1).nan_to_num(-math.inf, neginf=-math.inf)
        if strategy.top_k:
            floor = scores.topk(min(strategy.top_k, scores.shape[1])).values[:, -1:]
            scores = scores.masked_fill(scores < floor, -math.inf)
        if strategy.top_p:
            ordered, order = scores.softmax(1).sort(descending=True)
            if torch.are_deterministic_algorithms_enabled():  # cumsum on a GPU is not deterministic
                ordered = ordered.cpu()
            beyond = (ordered.cumsum(1) - ordered >= strategy.top_p).to(scores.device)
            scores = scores.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
        return scores

"""Choosing the next token. Greedy decoding and sampling are run as a beam search of width one."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mastercopy import MastercopyError
from mastercopy.runtime.device import to_device

_FIXED_POINT = 2.0**60  # fixed-point scale: a probability of 1 becomes this integer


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
    never_generated: tuple[int, ...] = ()


class _Beam(NamedTuple):
    tokens: list[int]
    score: float
    parent: int = 0  # the index of the beam that this one extends


class Search:
    """The beam search for one prompt. Pass it to `extend` until `done` is set, then read `best`."""

    def __init__(self, strategy: Strategy, ends: Sequence[int], limit: int, seed: int, history: Sequence[int] = ()):
        """Start a search for at most `limit` tokens. The n-grams of `history` count as already generated."""
        self.strategy = strategy
        self.ends = list(ends)
        self._limit = limit
        self._history = list(history)
        self.generator = torch.Generator().manual_seed(seed)
        self.beams = [_Beam([], 0.0)]
        self._finished: list[_Beam] = []
        self.done = False

    @property
    def best(self) -> list[int]:
        """Return the tokens of the best beam, without its end token."""
        tokens = (self._finished or self.beams)[0].tokens
        return tokens[:-1] if tokens and tokens[-1] in self.ends else tokens

    def banned(self, beam: _Beam) -> list[int]:
        """Return the tokens that may not extend a beam, such as an early end token or an n-gram repeat."""
        tokens = [*self.strategy.never_generated, *(self.ends if len(beam.tokens) < self.strategy.min_length else ())]
        if size := self.strategy.no_repeat_ngram_size:
            text = self._history + beam.tokens
            prefix = text[len(text) - size + 1 :]  # the next token completes an n-gram that starts with this
            starts = (start for start in range(len(text) - size + 1) if text[start : start + size - 1] == prefix)
            tokens = tokens + [text[start + size - 1] for start in starts]
        return tokens

    def take(self, candidates: Iterable[tuple[int, int, float]]) -> None:
        """Extend the beams by one token. `candidates` holds (beam index, token, score), best first."""
        strategy = self.strategy
        length = len(self.beams[0].tokens) + 1
        running = []
        for rank, (parent, token, score) in enumerate(candidates):
            if score == -math.inf:
                break
            tokens = [*self.beams[parent].tokens, token]
            if token not in self.ends and length < self._limit:
                running.append(_Beam(tokens, score, parent))
            elif rank < strategy.beams:
                self._finished.append(_Beam(tokens, score / length**strategy.length_penalty))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: strategy.beams]
        self.done = not running or self._cannot_improve(running[: strategy.beams], length)
        if not self.done:
            self.beams = running[: strategy.beams]

    def _cannot_improve(self, running: Sequence[_Beam], length: int) -> bool:
        """Return whether enough beams have finished, and no running beam beats the worst finished beam.

        A search of width one stops as soon as its beam has finished.
        """
        if len(self._finished) < self.strategy.beams:
            return False
        best_running = max(beam.score for beam in running) / length**self.strategy.length_penalty
        return self.strategy.beams == 1 or best_running <= self._finished[-1].score


def extend(searches: Sequence[Search], log_probs: Tensor) -> None:
    """Extend each unfinished search by one token, with one device sync. All must use the same strategy.

    `log_probs` is [searches, beams, vocabulary]. Rows beyond a search's current beams are ignored.
    """
    _, width, vocab_size = log_probs.shape
    device = log_probs.device
    strategy = searches[0].strategy
    indices = [index for index, search in enumerate(searches) if not search.done]
    running = [searches[index] for index in indices]
    scores = log_probs.index_select(0, to_device(torch.tensor(indices), device))
    banned = [
        (index * width + row) * vocab_size + token
        for index, search in enumerate(running)
        for row, beam in enumerate(search.beams)
        for token in search.banned(beam)
    ]
    if banned:
        scores.view(-1).index_fill_(0, to_device(torch.tensor(banned), device), -math.inf)
    if strategy.samples:
        scores = _sampling_distribution(scores, strategy)
    so_far = [[beam.score for beam in each.beams] + [-math.inf] * (width - len(each.beams)) for each in running]
    scores += to_device(torch.tensor(so_far, dtype=scores.dtype), device).unsqueeze(2)

    ranking = scores
    if strategy.samples:  # the top scores after adding Gumbel noise are a sample without replacement
        noise = torch.ones(scores.shape)  # noise is drawn on the host, so all devices agree
        for search, rows in zip(running, noise, strict=True):
            rows[: len(search.beams)].exponential_(generator=search.generator)
        ranking = scores - to_device(noise, device).log_()
    candidates = strategy.beams * (1 + len(running[0].ends))  # extra candidates replace beams that end
    top = ranking.flatten(1).topk(min(candidates, width * vocab_size)).indices
    report = top, scores.flatten(1).gather(1, top), log_probs.sum().expand(top.shape)
    places, top_scores, totals = torch.stack([each.double() for each in report]).tolist()

    if not math.isfinite(totals[0][0]):
        raise MastercopyError("the model's logits are not finite. In fp16, try --bf16 or --fp32-modules.")
    for search, its_places, its_scores in zip(running, places, top_scores, strict=True):
        pairs = zip(its_places, its_scores, strict=True)
        search.take((*divmod(int(place), vocab_size), score) for place, score in pairs)


def _sampling_distribution(scores: Tensor, strategy: Strategy) -> Tensor:
    scores = (scores / strategy.temperature).log_softmax(-1).nan_to_num(-math.inf, neginf=-math.inf)
    if strategy.top_k:
        floor = scores.topk(min(strategy.top_k, scores.shape[-1])).values[..., -1:]
        scores = scores.masked_fill(scores < floor, -math.inf)
    if strategy.top_p:
        ordered, order = scores.softmax(-1).sort(descending=True)
        shares = (ordered * _FIXED_POINT).long()  # integers, since float cumsum on a GPU is nondeterministic
        beyond = shares.cumsum(-1) - shares >= max(1, int(strategy.top_p * _FIXED_POINT))
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
    return scores

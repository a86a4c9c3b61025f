"""Weighted blends of corpora: parsing the weights, and choosing each sample's corpus."""

import heapq
import math
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from mastercopy import MastercopyError
from mastercopy.runtime import ranks

_LONGEST_PERIOD = 1_000_000
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def parse_blend(words: Sequence[str], flag: str) -> dict[str, Fraction] | None:
    """Return the weight of each corpus in `W1 A W2 B ...`, or None if the words are only paths."""
    if len(words) == 1 and not os.path.lexists(words[0]) and _NUMBER.fullmatch(words[0].strip().partition(" ")[0]):
        words = words[0].split()  # the whole list is in quotes, or on one line of a YAML file
    numbers = [word for word in words if _NUMBER.fullmatch(word)]
    if all(os.path.lexists(word) or os.path.lexists(f"{word}.idx") for word in numbers):
        if numbers and len(words) % 2 == 0 and numbers == list(words[::2]):
            ranks.warn_once(f"{flag} reads {numbers[0]} as the file of that name. For a weight, write {numbers[0]}.0.")
        return None
    if len(words) % 2 or not all(map(_NUMBER.fullmatch, words[::2])):
        remedy = f"Put a weight before every corpus, as in {flag} 0.7 A 0.3 B, and a pattern in quotes."
        raise MastercopyError(f"{flag} has the number {numbers[0]}, which is neither a file nor in its place. {remedy}")
    weights: dict[str, Fraction] = {}
    for weight, name in zip(words[::2], words[1::2], strict=True):
        if Fraction(weight) < 0:
            raise MastercopyError(f"{flag} gives {name} the weight {weight}. A weight must be 0 or more.")
        if os.path.abspath(name) in map(os.path.abspath, weights):
            raise MastercopyError(f"{flag} names {name} twice. Name it once, with the sum of its weights.")
        weights[name] = Fraction(weight)
    if not any(weights.values()):
        raise MastercopyError(f"{flag} gives every corpus the weight 0. Raise one.")
    return weights


class BlendOrder:
    """Interleaves corpora by weight. Each corpus always stays within one sample of its exact share.

    This is Tijdeman's solution of the chairman assignment problem. Megatron's rule, which picks the corpus that is
    furthest behind, can stray by more than one. The order repeats, so a resume does not replay the whole run.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self.counts = _counts_in_a_period(weights)
        self.period = sum(self.counts)
        self.shares = [count / self.period for count in self.counts]
        self._turns = _turns(self.counts)
        self._corpora = array("I")  # each sample's corpus, for the part of a period computed so far
        self._ordinals = array("I")

    def __getitem__(self, number: int) -> tuple[int, int]:
        """Return the corpus index for sample `number`, and how many earlier samples came from that corpus."""
        periods, index = divmod(number, self.period)
        self._extend(index + 1)
        corpus = self._corpora[index]
        return corpus, periods * self.counts[corpus] + self._ordinals[index]

    def given(self, samples: int) -> list[int]:
        """Count how many of the first `samples` samples come from each corpus."""
        periods, length = divmod(samples, self.period)
        self._extend(length)
        in_last_period = Counter(self._corpora[:length])
        return [periods * count + in_last_period[corpus] for corpus, count in enumerate(self.counts)]

    def _extend(self, length: int) -> None:
        while len(self._corpora) < length:
            corpus, ordinal = next(self._turns)
            self._corpora.append(corpus)
            self._ordinals.append(ordinal)


@dataclass
class BlendPosition:
    """Tracks a run's position in each corpus of a blend, even if a resume changes the weights."""

    corpora: list[str]  # each corpus's fingerprint
    weights: list[str]  # each corpus's weight as a fraction, such as "7/10"
    since: int = 0  # the sample number at which these weights took effect
    before: dict[str, int] = field(default_factory=dict)  # samples drawn before `since`, by corpus fingerprint

    @cached_property
    def order(self) -> BlendOrder:
        return BlendOrder(list(map(Fraction, self.weights)))

    @property
    def fingerprint(self) -> str:
        return ranks.digest([self.corpora, self.order.counts]) if len(self.corpora) > 1 else self.corpora[0]

    def __getitem__(self, number: int) -> tuple[int, int]:
        """Return the corpus index for the run's sample `number`, and that corpus's count of earlier samples."""
        corpus, ordinal = self.order[number - self.since]
        return corpus, self.before.get(self.corpora[corpus], 0) + ordinal

    def given(self, samples: int) -> dict[str, int]:
        """Count how many of the run's first `samples` samples come from each corpus, by fingerprint."""
        counts = zip(self.corpora, self.order.given(max(0, samples - self.since)), strict=True)
        return self.before | {corpus: self.before.get(corpus, 0) + count for corpus, count in counts}

    def following(self, earlier: "BlendPosition", samples: int) -> "BlendPosition":
        """Return a position that uses this blend's weights after `samples` samples of the `earlier` blend."""
        if earlier.fingerprint == self.fingerprint:
            return earlier
        return replace(self, since=samples, before=earlier.given(samples))


def _counts_in_a_period(weights: Sequence[Fraction]) -> list[int]:
    """Turn the weights into positive integer counts. Their ratios are exact, or rounded to about a millionth."""
    total = sum(weights)
    shares = [weight / total for weight in weights]
    period = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_PERIOD)
    counts = [max(1, math.floor(share * period)) for share in shares]
    by_shortfall = sorted(range(len(shares)), key=lambda corpus: counts[corpus] - shares[corpus] * period)
    for corpus in by_shortfall[: max(0, period - sum(counts))]:
        counts[corpus] += 1
    return counts


def _turns(counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield (corpus, index within that corpus) for one period, picking the eligible corpus that is due first."""
    period = sum(counts)
    parts = max(2, 2 * len(counts) - 2)  # each corpus stays within 1 - 1 / parts samples of its share
    given = [0] * len(counts)

    def ready_at(corpus: int) -> tuple[int, int]:
        return -(-(given[corpus] * parts + 1) * period // (counts[corpus] * parts)), corpus

    waiting = sorted(map(ready_at, range(len(counts))))
    ready: list[tuple[float, int]] = []
    for taken in range(1, period + 1):
        while waiting and waiting[0][0] <= taken:
            _, corpus = heapq.heappop(waiting)
            heapq.heappush(ready, (((given[corpus] + 1) * parts - 1) / counts[corpus], corpus))
        _, corpus = heapq.heappop(ready)
        yield corpus, given[corpus]
        given[corpus] += 1
        heapq.heappush(waiting, ready_at(corpus))

"""Microbatches, and how a step's samples are divided over them and over the data-parallel ranks."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

import mpu
from arguments import Settings
from data_utils.batching import PackedBatch, Sample, pack

# Samples are balanced within groups of this many ranks, so the cost does not grow with the job.
_BALANCED_RANKS = 8
_BALANCED_MICROBATCHES = 64  # the same limit, where the groups must not depend on the ranks


class Microbatch(NamedTuple):
    """The input of one forward and backward pass on one rank, with its loss function."""

    batch: PackedBatch
    loss: Callable[..., Tensor]  # maps the `ModelOutput` to the sum of the losses
    num_targets: int  # how many tokens or examples the loss sums over


class Counts(NamedTuple):
    """A step's numbers of targets, tokens and FLOPs, for one rank or summed over all ranks."""

    targets: float = 0
    tokens: float = 0
    flops: float = 0


def empty_microbatch(label_ids: Sequence[int] | None = None) -> Microbatch:
    """Make a microbatch of zero loss for a rank that has no samples, but must still join every collective."""
    batch = pack([Sample.left_to_right([0, 0])], label_ids)
    return Microbatch(batch, lambda output: 0 * next(each for each in output if each is not None).sum(), 0)


def token_microbatch(samples: Sequence[Sample], label_smoothing: float = 0.0) -> Microbatch:
    """Make a microbatch whose loss is the cross-entropy of every scored token."""
    count = sum(len(sample.scored) for sample in samples)
    if not count:
        return empty_microbatch()
    batch = replace(pack(samples), label_smoothing=label_smoothing, sums_losses=True)
    return Microbatch(batch, lambda output: output.loss, count)


def global_batch_size(args: Settings) -> int:
    per_rank = args.batch_size * args.gradient_accumulation_steps
    return args.global_batch_size or per_rank * mpu.get_data_parallel_world_size()


@dataclass(frozen=True)
class Division:
    """How a step's samples are cut into microbatches. Each data-parallel rank runs equally many consecutive ones.

    If the ranks do not divide the microbatches, the last ranks also get empty ones.
    """

    microbatches: int  # on all ranks together
    balanced: int  # how many consecutive microbatches exchange samples, to get about equally many tokens

    @staticmethod
    def for_each_rank(microbatches: int) -> "Division":
        return Division(microbatches * mpu.get_data_parallel_world_size(), microbatches * _BALANCED_RANKS)

    @staticmethod
    def by_size(samples: int, batch_size: int) -> "Division":
        """Make the fewest microbatches of at most `batch_size`, whatever the number of ranks."""
        return Division(math.ceil(samples / batch_size), _BALANCED_MICROBATCHES)

    @staticmethod
    def of_step(args: Settings, samples: int) -> "Division":
        if args.is_rank_invariant:
            return Division.by_size(samples, args.batch_size)
        return Division.for_each_rank(args.gradient_accumulation_steps)

    def _own(self) -> range:
        count = math.ceil(self.microbatches / mpu.get_data_parallel_world_size())
        first = count * mpu.get_data_parallel_rank()
        return range(first, first + count)

    def _slice(self, samples: int, number: int) -> slice:
        start, stop = (min(samples, each * samples // self.microbatches) for each in (number, number + 1))
        return slice(start, stop)

    def local_shards(self, samples: int) -> list[slice]:
        """Return this rank's slices of a step's `samples`, one for each microbatch."""
        return [self._slice(samples, number) for number in self._own()]

    def balanced_local_shards(self, samples: Sequence[int], length: Callable[[int], int]) -> list[list[int]]:
        """Return this rank's samples for each microbatch, so that neighbouring microbatches are about equally long."""
        shards: dict[int, list[int]] = {}
        for group in {number // self.balanced for number in self._own() if number < self.microbatches}:
            numbers = range(group * self.balanced, min((group + 1) * self.balanced, self.microbatches))
            slices = [self._slice(len(samples), number) for number in numbers]
            theirs = samples[slices[0].start : slices[-1].stop]
            shards |= zip(numbers, _balance(theirs, length, [each.stop - each.start for each in slices]), strict=True)
        return [shards.get(number, []) for number in self._own()]


def _balance(samples: Sequence[int], length: Callable[[int], int], sizes: list[int]) -> list[list[int]]:
    """Deal the samples into shards of these sizes: the longest first, each to the shard with the fewest tokens."""
    shards: list[list[int]] = [[] for _ in sizes]
    lightest = [(0, shard) for shard, size in enumerate(sizes) if size]
    for sample in sorted(samples, key=length, reverse=True) if len(sizes) > 1 else samples:
        tokens, shard = heapq.heappop(lightest)
        shards[shard].append(sample)
        if len(shards[shard]) < sizes[shard]:
            heapq.heappush(lightest, (tokens + length(sample), shard))
    return shards

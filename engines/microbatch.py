"""Microbatches, and how a step's samples are divided over them and over the data-parallel ranks."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

import mpu
from arguments import Settings
from data_utils.batching import PackedBatch, Sample, pack

# Samples are balanced within groups of this many ranks, so the cost does not grow with the job.
_BALANCED_RANKS = 8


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


def _shards(count: int, microbatches: int, ranks: range) -> list[slice]:
    """Split a step's `count` samples evenly, and return one slice per microbatch of the given data-parallel ranks."""
    total = microbatches * mpu.get_data_parallel_world_size()
    shards = range(microbatches * ranks.start, microbatches * ranks.stop)
    return [slice(shard * count // total, (shard + 1) * count // total) for shard in shards]


def local_shards(count: int, microbatches: int) -> list[slice]:
    """Return this rank's slices of a step's `count` samples, one for each microbatch."""
    rank = mpu.get_data_parallel_rank()
    return _shards(count, microbatches, range(rank, rank + 1))


def balanced_local_shards(samples: Sequence[int], length: Callable[[int], int], microbatches: int) -> list[list[int]]:
    """Return this rank's samples for each microbatch, so that neighbouring ranks get about equally many tokens."""
    place = mpu.get_data_parallel_rank() % _BALANCED_RANKS
    first_rank = mpu.get_data_parallel_rank() - place
    neighbours = range(first_rank, min(first_rank + _BALANCED_RANKS, mpu.get_data_parallel_world_size()))
    slices = _shards(len(samples), microbatches, neighbours)
    theirs = samples[slices[0].start : slices[-1].stop]
    sizes = [each.stop - each.start for each in slices]
    shards: list[list[int]] = [[] for _ in sizes]
    lightest = [(0, shard) for shard, size in enumerate(sizes) if size]
    for sample in sorted(theirs, key=length, reverse=True) if len(sizes) > 1 else theirs:
        tokens, shard = heapq.heappop(lightest)
        shards[shard].append(sample)
        if len(shards[shard]) < sizes[shard]:
            heapq.heappush(lightest, (tokens + length(sample), shard))
    return shards[microbatches * place : microbatches * (place + 1)]

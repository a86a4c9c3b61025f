"""What the loop asks of a kind of training: its batches, and what to do between steps."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

import mpu
from arguments import Settings
from data_utils.batching import PackedBatch, Sample, pack

if TYPE_CHECKING:
    from training.loop import Trainer


@dataclass
class Progress:
    """Where a run stands. It counts over all ranks, so it means the same under any layout."""

    iteration: int = 0
    samples: int = 0
    best: dict[str, Any] | None = None  # the best validation so far
    unlogged: dict[str, float] = field(default_factory=dict)  # sums since the last line of the log


class Pass(NamedTuple):
    """One forward and backward pass of one rank."""

    batch: PackedBatch
    loss: Callable[[Tensor], Tensor]  # from the model's output to the sum of the losses
    terms: int  # how many losses that is; the step's loss is their mean over all passes and ranks


def idle_pass(words: Sequence[int] | None = None) -> Pass:
    """For a rank without samples, which must still go through every collective."""
    return Pass(pack([Sample.left_to_right([0, 0])], words), lambda output: output.sum() * 0, 0)


def token_pass(samples: Sequence[Sample], label_smoothing: float = 0.0) -> Pass:
    """Cross-entropy on every scored token."""
    count = sum(len(sample.scored) for sample in samples)
    if not count:
        return idle_pass()
    return Pass(replace(pack(samples), label_smoothing=label_smoothing), lambda log_probs: -log_probs.sum(), count)


def global_batch_size(args: Settings) -> int:
    per_rank = args.batch_size * args.gradient_accumulation_steps
    return args.global_batch_size or per_rank * mpu.get_data_parallel_world_size()


def _shares(count: int, passes: int) -> list[slice]:
    shares = passes * mpu.get_data_parallel_world_size()
    return [slice(share * count // shares, (share + 1) * count // shares) for share in range(shares)]


def own_shares(count: int, passes: int) -> list[slice]:
    """This rank's part of a step's `count` samples, for each of its passes."""
    return _shares(count, passes)[passes * mpu.get_data_parallel_rank() :][:passes]


def own_balanced_shares(samples: Sequence[int], size: Callable[[int], int], passes: int) -> list[list[int]]:
    """As many samples as `own_shares` gives, dealt so that no rank waits long for one with more tokens."""
    room = [share.stop - share.start for share in _shares(len(samples), passes)]
    shares: list[list[int]] = [[] for _ in room]
    lightest = [(0, share) for share in range(len(room)) if room[share]]
    for sample in sorted(samples, key=size, reverse=True) if len(room) > 1 else samples:
        load, share = heapq.heappop(lightest)
        shares[share].append(sample)
        if len(shares[share]) < room[share]:
            heapq.heappush(lightest, (load + size(sample), share))
    return shares[passes * mpu.get_data_parallel_rank() :][:passes]


class Job(ABC):
    iterations: int
    data: dict[str, str]  # fingerprints of what must not change when a run is resumed

    @abstractmethod
    def is_finished(self, progress: Progress) -> bool: ...

    def steps_left(self, progress: Progress) -> int:
        return max(0, self.iterations - progress.iteration)

    def share_done(self, progress: Progress) -> float | None:
        """The share of its samples that the run has seen, where its length is counted in samples."""
        return None

    @abstractmethod
    def next_step(self, progress: Progress) -> tuple[int, list[Pass]]:
        """The number of samples that the step takes over all ranks, and this rank's passes."""

    @abstractmethod
    def after_step(self, trainer: "Trainer") -> None:
        """Validate and save, where they are due."""

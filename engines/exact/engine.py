"""The step that both exact engines take: seeded microbatches, a checked range, and a norm with no order."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

import mpu
from arguments import Settings
from engines import random_state
from engines.engine import Engine
from engines.exact import limits
from engines.exact.integers import Summary, Unit, exponent_above
from engines.microbatch import Microbatch
from mastercopy.runs.record import Progress
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, sum_on_device, to_device
from mpu.random import derive_seed

SKIPPED = "skipped"  # the digest of a step whose gradients were not finite


class ExactEngine(Engine):
    """Sums gradients as integers. A subclass also derives from the engine that holds the weights and updates them."""

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        if args.keeps_layers_in_fp32:  # FSDP then holds all weights in fp32, and DDP is to give the same bits
            self.weight_dtype = torch.float32
        self._seed: int | None = None  # of the latest microbatch
        self.unit = Unit(0)
        self.has_targets = True  # false during a microbatch that only keeps this rank in the collectives
        self.extremes: list[Tensor] = []  # the lowest and highest values in each part of a microbatch's gradient

    @abstractmethod
    def _clear_sums(self) -> None:
        """Drop whatever an earlier try of the step has summed."""

    @abstractmethod
    def _complete_sums(self) -> None:
        """Make the integer sums cover all ranks, after the step's last microbatch."""

    @abstractmethod
    def _hand_over(self) -> Iterator[Tensor]:
        """Give the sums to the optimizer as fp32 gradients. Yield this rank's share of them, as flat integers."""

    @property
    def gradient_divisor(self) -> int:
        return 1

    @property
    def may_join_layers(self) -> bool:
        return False  # FSDP cannot, and DDP is to give the same bits

    @contextmanager
    def stepping(self, progress: Progress) -> Iterator[None]:
        self._iteration = progress.iteration
        self._peak_exponent = progress.peak_exponent
        is_first = self._seed is None
        with limits.watching(self.model, lambda: self._seed) if is_first else nullcontext():
            yield
        progress.peak_exponent = self._peak_exponent
        progress.digest = self._digest

    def run_microbatches(
        self,
        microbatches: Sequence[Microbatch],
        run: Callable[[Microbatch], Tensor],
        between_microbatches: Callable[[], object],
        prefetch_next_batch: Callable[[], object],
    ) -> Tensor:
        scale_exponent = exponent_above(self.scaler.loss_scale)
        while True:
            self.unit = Unit.for_peak(self._peak_exponent + scale_exponent)
            report = self._try(microbatches, run, between_microbatches)
            prefetch_next_batch()
            losses, peaks = sum_on_device(report).tolist()
            peak = sum(peaks)
            if 0 < peak < math.inf:
                self._peak_exponent = exponent_above(peak) - scale_exponent
            if not math.isfinite(peak) or self.unit.suits(peak):
                break
            ranks.log(f"Notice: iteration {self._iteration + 1} runs again, as its gradients need another unit.")
        self._norm, self._digest = self._summarise(peak) if math.isfinite(peak) else (math.inf, SKIPPED)
        # Every rank returns the whole loss. As an fp32 value, its mean over the ranks is then exact in float64.
        loss = torch.tensor(sum(losses) / mpu.get_model_parallel_world_size(), dtype=torch.float32)
        return to_device(loss.double(), current_device())

    def _try(
        self,
        microbatches: Sequence[Microbatch],
        run: Callable[[Microbatch], Tensor],
        between_microbatches: Callable[[], object],
    ) -> Tensor:
        """Sum the microbatches' gradients. Return [2, the step's microbatches]: their losses and largest gradients.

        Those of other ranks are zero, so a sum over the ranks rounds nothing.
        """
        count = len(microbatches)
        report = torch.zeros(
            2, count * mpu.get_data_parallel_world_size(), dtype=torch.float64, device=current_device()
        )
        self._clear_sums()
        for number, microbatch in enumerate(microbatches):
            if number:
                between_microbatches()
            place = count * mpu.get_data_parallel_rank() + number
            self.has_targets = microbatch.num_targets > 0
            self.extremes = []
            self._seed = derive_seed(self.args.seed, self._iteration, place)
            random_state.seed_microbatch(self._seed)
            with self.microbatch(is_last=number == count - 1):
                loss = run(microbatch) if self.has_targets or self.forward_is_collective else None
            if self.has_targets and loss is not None:
                report[0, place] = loss
                report[1, place] = torch.stack(self.extremes).abs().max()  # NaN if any is
        self._complete_sums()
        return report

    def _summarise(self, peak: float) -> tuple[float, str]:
        """Hand the gradients to the optimizer, and return their loss-scaled norm and their digest."""
        terms = torch.zeros(len(Summary._fields), dtype=torch.int64, device=current_device())
        for integers in self._hand_over():
            terms += Summary.terms(integers, self.unit.bits(peak) if peak else 0)
        summary = Summary(*sum_on_device(terms).tolist())
        return summary.norm(peak), summary.digest()

    def _scaled_norm(self) -> Tensor:
        return to_device(torch.tensor(self._norm, dtype=torch.float64), current_device())

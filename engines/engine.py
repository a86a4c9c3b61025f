"""`Engine`, the interface through which a model is trained, and the code that engines share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from engines import random_state
from engines.microbatch import Counts, Microbatch
from engines.optimizers import ParamGroups
from fp16 import DynamicLossScaler, FP16_Module, LossScaler
from mastercopy import MastercopyError
from mastercopy.live.fp32_layers import matching_layers
from mastercopy.live.wrappers import unwrap
from mastercopy.runs.record import Progress
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, device_name, sum_on_device, supports_bf16
from model.family import Family

# A run fails after this many consecutive non-finite steps, once the loss scale cannot be lowered.
MAX_FAILED_STEPS = 5


class StepResult(NamedTuple):
    """The outcome of one training step, which is the same on every rank."""

    loss: float
    grad_norm: float  # before clipping; not finite if the update was skipped
    loss_scale: float
    retries: int = 0  # how often the step was rerun at a lower loss scale
    counts: Counts = Counts()  # targets, tokens and FLOPs, summed over all ranks
    votes: tuple[float, ...] = ()  # the caller's own numbers, summed over all ranks

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine(ABC):
    """Runs a model over the ranks. Build the model inside `building`, then call `in_precision` and `set_up`."""

    forward_is_collective = False  # if true, every rank must run the same number of forward passes
    model: nn.Module  # the module inside the engine's wrappers; call this for a forward pass
    optimizer: Any = None
    gathered_dtype: torch.dtype | None = None  # the weights' dtype in a forward pass, if the engine converts them

    def __init__(self, args: Settings) -> None:
        if args.bf16 and not supports_bf16():
            problem = f"--bf16 needs an Ampere GPU or a later one, and this is a {device_name()}"
            raise MastercopyError(f"{problem}. Use --fp16.")
        self.args = args
        self.scaler = loss_scaler(args)
        self.compute_dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32
        self.weight_dtype = self.compute_dtype  # the dtype in which the model is built
        self.suits_apex = False  # whether this engine may use Apex's FusedAdam
        self.script_step: Any = None  # the unfinished `ScriptStep` of a user's `train_step` calls, if any
        self._last_scale = self.scaler.loss_scale
        self._gradient_hooks: list[Any] = []
        self._non_finite: set[str] = set()

    @abstractmethod
    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        """Wrap `module`, and set `model` and `optimizer`. Without `param_groups` the model is only for inference."""

    @abstractmethod
    def microbatch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for one microbatch. A step's last microbatch averages the gradients over the ranks."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Scale the loss and backpropagate, accumulating into this step's gradients."""

    @abstractmethod
    def _scaled_norm(self) -> Tensor | None:
        """Return this rank's loss-scaled gradient norm without a GPU sync, or None if the update computes it."""

    @abstractmethod
    def _apply_gradients(self, scaled_norm: float, max_norm: float) -> float:
        """Unscale, clip and apply the gradients, unless any rank overflowed. Then zero them and update the scaler.

        `scaled_norm` is the value of `_scaled_norm`, or inf if that is not finite on some rank.
        Return the norm before clipping, which must be inf or NaN after an overflow.
        """

    def close(self) -> None:
        """Undo whatever would keep the weights and masters in memory after the engine has been dropped."""
        self._watch_gradients(False)

    @property
    def accumulates_half_gradients(self) -> bool:
        return self.weight_dtype != torch.float32 and self.args.gradient_accumulation_steps > 1

    @property
    def gradient_divisor(self) -> int:
        """What the engine divides the sum of the ranks' gradients by."""
        return mpu.get_data_parallel_world_size()

    @property
    def may_join_layers(self) -> bool:
        """Whether the model may run several layers as one, from weights that it keeps side by side."""
        return False

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make new layers use the run's device and dtype, which avoids an fp32 copy in CPU memory."""
        usual = torch.get_default_dtype()
        torch.set_default_dtype(self.weight_dtype)
        try:
            with current_device():
                yield
        finally:
            torch.set_default_dtype(usual)

    def in_precision(self, module: nn.Module, family: Family) -> nn.Module:
        """Wrap a module to compute in the run's precision. The module must have been built inside `building`."""
        args = self.args
        if self.compute_dtype == torch.float32:
            return module
        shorthands = {family.norm_pattern: args.fp32_layernorm, family.embedding_pattern: args.fp32_embedding}
        kept_in_fp32 = [*args.fp32_modules, *(pattern for pattern, given in shorthands.items() if given)]
        for layer in matching_layers(module, kept_in_fp32):
            layer.float()
        return FP16_Module(module, self.compute_dtype, kept_in_fp32, self.weight_dtype != torch.float32)

    @contextmanager
    def stepping(self, progress: Progress) -> Iterator[None]:
        """Enclose all tries of the step that follows `progress`. If it ends, record the engine's own part there."""
        yield
        progress.digest = None

    def run_microbatches(
        self,
        microbatches: Sequence[Microbatch],
        run: Callable[[Microbatch], Tensor],
        between_microbatches: Callable[[], object],
        prefetch_next_batch: Callable[[], object],
    ) -> Tensor:
        """Call `run`, which backpropagates a loss and returns it, on each microbatch.

        Return a float64 number whose mean over the ranks is the step's loss.
        """
        total = torch.zeros((), dtype=torch.float64, device=current_device())
        for number, microbatch in enumerate(microbatches, 1):
            if number > 1:
                between_microbatches()
            with self.microbatch(is_last=number == len(microbatches)):
                total.add_(run(microbatch))
        prefetch_next_batch()
        return total

    def update(self, max_norm: float, values: Tensor) -> tuple[float, list[float]]:
        """Apply the step's gradients. Return their norm before clipping, and the sums of `values` over all ranks.

        The norm and the sums are read from the device together, so a step has only one GPU sync.
        The host decides whether to apply the step, so that the same code serves any optimizer, and DeepSpeed.
        After an overflow the norm is inf or NaN and the update is skipped. Too many such steps in a row are an error.
        """
        self._last_scale = self.scaler.loss_scale
        own_norm = self._scaled_norm()
        own_norm = values.new_zeros(1) if own_norm is None else own_norm.to(values.device).view(1)
        report = torch.cat([values, own_norm, own_norm])
        sum_on_device(report[:-1])
        *sums, all_norms, scaled_norm = report.tolist()
        norm = self._apply_gradients(scaled_norm if math.isfinite(all_norms) else math.inf, max_norm)
        if self.scaler.consecutive_overflows >= MAX_FAILED_STEPS:
            raise self.divergence_error()
        self._watch_gradients(self.scaler.consecutive_overflows > 0)
        return norm, sums

    def _watch_gradients(self, enabled: bool) -> None:
        """Add or remove hooks that record non-finite gradients. They sync the GPU, so run only after a failed step."""
        if enabled and not self._gradient_hooks:
            trained = [(name, p) for name, p in unwrap(self.model).named_parameters() if p.requires_grad]
            self._gradient_hooks = [p.register_hook(partial(self._inspect, name)) for name, p in trained]
        elif not enabled:
            while self._gradient_hooks:
                self._gradient_hooks.pop().remove()
            self._non_finite.clear()

    def _inspect(self, name: str, grad: Tensor) -> None:
        if not grad.isfinite().all():
            self._non_finite.add(name)

    def divergence_error(self) -> MastercopyError:
        """Build the error for a diverged run, naming the parameters affected. Every rank must call this."""
        seen = ranks.union(sorted(self._non_finite))
        affected = [name for name, _ in unwrap(self.model).named_parameters() if name in seen]
        where = f"The first parameter affected is {affected[0]}" if affected else "No single parameter was affected"
        if len(affected) > 1:
            where += f" and the one nearest the loss is {affected[-1]}"
        remedy = "Lower --lr, lengthen --warmup, or check the data and the loaded weights"
        if self.args.fp16:
            lower = "--min-scale" if isinstance(self.scaler, DynamicLossScaler) else "--loss-scale"
            wider = "--bf16, " if supports_bf16() else ""
            remedy = f"Try {wider}--fp32-modules for the layers affected, a lower --lr or a lower {lower}"
        return MastercopyError(
            f"the loss or its gradients were not finite for {self.scaler.consecutive_overflows} steps in a row, "
            f"at loss scale {self._last_scale:g}. {where}. {remedy}. No such step was applied or saved."
        )


def loss_scaler(args: Settings) -> LossScaler:
    """Build the run's loss scaler. Without --fp16 the scale is 1, and the scaler only detects overflow."""
    if not args.fp16:
        return LossScaler(1)
    if args.loss_scale:
        return LossScaler(args.loss_scale)
    return DynamicLossScaler(args.initial_loss_scale, 2.0, args.loss_scale_window, args.min_scale, args.hysteresis)


def retry_overflows(step: Callable[[], StepResult], scaler: LossScaler) -> StepResult:
    """Retry `step` at lower loss scales until its gradients are finite. Each try uses the same dropout masks.

    The ranks agree on the loss and on an overflow, so they all try equally often.
    """
    if not isinstance(scaler, DynamicLossScaler):
        return step()
    rewind = random_state.bookmark()
    before = scaler.state_dict()
    result = step()
    while result.skipped and result.loss_scale > scaler.min_scale:
        # Lowering the scale cannot fix a non-finite loss, so retry only once, at the minimum scale.
        lower = result.loss_scale / scaler.scale_factor if math.isfinite(result.loss) else 0
        scaler.cur_scale = max(lower, scaler.min_scale)
        rewind()
        result = step()._replace(retries=result.retries + 1)
    if result.skipped or (result.retries and not math.isfinite(result.loss)):
        # The loss scale was not the cause. Restore it, since later gradients would underflow at the minimum.
        scaler.load_state_dict(before)
    return result

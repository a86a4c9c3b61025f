"""Training under PyTorch's DDP, with fp32 master weights. A single rank needs no DDP wrapper."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mpu
from engines.buckets import Fp32Sums
from engines.engine import Engine
from engines.optimizers import ParamGroups, build_optimizer
from engines.piecewise import PiecewiseUpdate
from fp16 import FP16_Optimizer
from fp16.gradients import accumulate, has_sum, round_sums, set_sum, take_sum
from mastercopy.live.notes import note, notes
from mastercopy.live.wrappers import layers, unwrap
from model.backbone import Backbone
from model.language_model import LanguageModel
from ops.dispatch import one_pass_adam

BUCKET_MEGABYTES = 25


class DDPEngine(Engine):
    """Trains with DDP. Every data-parallel rank holds all the fp32 master weights and optimizer state."""

    _update: PiecewiseUpdate | None = None  # the update that is under way, if the optimizer suits that
    _sums: Fp32Sums | None = None  # if these take the place of the DDP wrapper

    @property
    def may_join_layers(self) -> bool:
        return not (self.args.compile or self.args.keeps_layers_in_fp32)

    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        self.model = module
        if param_groups is not None:
            self.adopt(self.data_parallel(module), build_optimizer(param_groups, self.args, self.suits_apex))

    def adopt(self, model: nn.Module, optimizer: Any) -> None:
        """Use an already built model and optimizer. A plain optimizer is wrapped in `FP16_Optimizer`."""
        self.model = model
        self.optimizer = optimizer if isinstance(optimizer, FP16_Optimizer) else with_masters(self, optimizer)
        self.scaler = self.optimizer.loss_scaler
        self._ddp = next((layer for layer in layers(model) if isinstance(layer, DistributedDataParallel)), None)

    def data_parallel(self, module: nn.Module) -> nn.Module:
        """Wrap the module in DDP with fixed gradient buckets. A single data-parallel rank skips the wrapper."""
        if mpu.get_data_parallel_world_size() == 1:
            return module
        if self.args.program and self._suits_fp32_sums(unwrap(module)):
            self._sums = Fp32Sums(module)
            return module
        group = mpu.get_data_parallel_group()
        with _bucket_sizes() as sizes:
            # DDP need not broadcast the weights: every rank sets the same ones afterwards.
            ddp: Any = DistributedDataParallel(
                module, process_group=group, init_sync=False, gradient_as_bucket_view=True, **sizes
            )
        # Gradients that were summed in fp32 over microbatches are averaged in fp32 too.
        if self.args.fp32_allreduce or self.accumulates_half_gradients:
            note(ddp, sums_in_fp32=True)
            ddp.register_comm_hook(group, _average_in_fp32)
        ddp.reducer = _FixedBuckets(ddp.reducer)
        return ddp

    def _suits_fp32_sums(self, model: nn.Module) -> bool:
        """These models have no changing buffers for DDP to broadcast, and their blocks share no weight."""
        if isinstance(model, Backbone) and model.skips_blocks:  # DDP would wait for the missing gradients
            return True
        return isinstance(model, LanguageModel) and self.accumulates_half_gradients

    def microbatch(self, is_last: bool) -> AbstractContextManager[None]:
        return self._sums.microbatch(is_last) if self._sums else self._microbatch(is_last)

    @contextmanager
    def _microbatch(self, is_last: bool) -> Iterator[None]:
        weights = self.optimizer.weights
        # A user's own DDP wrapper reduces only `weight.grad`, so the fp32 gradient sums must move there.
        if is_last and self._ddp is not None and not notes(self._ddp).get("sums_in_fp32"):
            round_sums(weights)
        with ExitStack() as stack:
            if self._ddp is None and self.accumulates_half_gradients:  # each half gradient is then freed at once
                for weight in weights:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(lambda each: accumulate([each])))
            elif self._ddp is not None and not is_last:
                stack.enter_context(self._ddp.no_sync())
            yield
        if not is_last:
            accumulate(weights)
        elif self._ddp is None:
            accumulate(filter(has_sum, weights))
        else:  # the all-reduce has already added this microbatch's gradients to the fp32 sums
            for weight in filter(has_sum, weights):
                weight.grad = None

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss, update_master_grads=False)

    def _scaled_norm(self) -> Tensor:
        # A user's script may have put hooks on the optimizer, which would run for every piece.
        if not (self.args.program and PiecewiseUpdate.suits(self.optimizer)):
            return self.optimizer.gather_gradients()
        self._update = PiecewiseUpdate(self.optimizer, self._adam_kernel)
        return self._update.scaled_norm()

    @cached_property
    def _adam_kernel(self) -> ModuleType | None:
        has_sums = self._sums is not None or self.accumulates_half_gradients
        return one_pass_adam(self.weight_dtype, torch.float32 if has_sums else self.weight_dtype)

    def _apply_gradients(self, scaled_norm: float, max_norm: float) -> float:
        update, self._update = self._update, None
        if update:
            return update.apply(scaled_norm, max_norm)
        norm = self.optimizer.unscale_gradients(scaled_norm, max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad(set_grads_to_None=True)
        return norm


def with_masters(engine: Engine, inner: torch.optim.Optimizer) -> FP16_Optimizer:
    """Wrap an optimizer so that it has fp32 master weights and uses the engine's loss scaler."""
    optimizer = FP16_Optimizer(inner, dynamic_loss_scale=engine.args.fp16)
    optimizer.loss_scaler = engine.scaler
    return optimizer


@contextmanager
def _bucket_sizes() -> Iterator[dict[str, Any]]:
    """Yield DDP keyword arguments that make it use small gradient buckets from the first step.

    By default DDP starts with one bucket, which is reduced only once the backward pass has ended.
    """
    if "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters:
        yield {"bucket_cap_mb_list": [BUCKET_MEGABYTES]}
        return
    distributed: Any = dist
    assign = distributed._compute_bucket_assignment_by_size
    limits = [BUCKET_MEGABYTES << 20]
    distributed._compute_bucket_assignment_by_size = lambda parameters, _, *more: assign(parameters, limits, *more)
    try:
        yield {}
    finally:
        distributed._compute_bucket_assignment_by_size = assign


class _FixedBuckets:
    """Wraps DDP's reducer to stop it from rebuilding the gradient buckets after the first step.

    Rebuilding changes the order of summation on three or more ranks, so a resumed run would not be bit-exact.
    """

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        self._reducer._check_reducer_finalized()  # raises if a weight got no gradient, so that the ranks now differ
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def _average_in_fp32(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket over the ranks, together with any fp32 sums of earlier microbatches."""
    half = bucket.buffer()
    weights = bucket.parameters()
    full = half.float()
    sums = [take_sum(weight) for weight in weights]
    accumulates = any(total is not None for total in sums)
    if accumulates:
        parts = full.split([weight.numel() for weight in weights])
        for weight, part, total in zip(weights, parts, sums, strict=True):
            part = part.view(weight.shape)
            set_sum(weight, part if total is None else part.add_(total))
    full.div_(dist.get_world_size(group))
    averaged = dist.all_reduce(full, group=group, async_op=True).get_future()
    return averaged.then(lambda _: half.zero_() if accumulates else half.copy_(full))

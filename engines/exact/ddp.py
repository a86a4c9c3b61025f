"""Integer sums of gradients where every data-parallel rank holds the whole model.

PyTorch's DDP wrapper is not used. It fails on a parameter that one microbatch leaves unused, and it changes
how `torch.compile` fuses, so one rank and several would differ.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from engines.ddp import DDPEngine
from engines.exact.engine import ExactEngine
from engines.exact.integers import BUCKET_VALUES
from engines.optimizers import ParamGroups
from fp16 import replicas


@dataclass
class _Bucket:
    """Weights whose gradients are converted and sent together."""

    weights: list[Tensor]
    total: Tensor | None = None  # the flat integer sum of this step's gradients
    sending: Any = None  # the all-reduce of `total`, once it has begun

    @property
    def sizes(self) -> list[int]:
        return [weight.numel() for weight in self.weights]

    def take_gradients(self) -> Tensor:
        """Return the weights' gradients as one flat tensor, and free them. An unused weight's is zero."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.weights]
        for weight in self.weights:
            weight.grad = None
        return torch.cat([each.flatten() for each in gradients]) if len(gradients) > 1 else gradients[0].flatten()


def _buckets(weights: Iterable[Tensor]) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    room = 0
    for weight in weights:
        if weight.numel() > room or not buckets:
            buckets.append(_Bucket([]))
            room = BUCKET_VALUES
        buckets[-1].weights.append(weight)
        room -= weight.numel()
    return buckets


class ExactDDPEngine(ExactEngine, DDPEngine):
    """Adds each bucket to its sum as the backward pass fills it. In the last microbatch, it then sends the sum."""

    def data_parallel(self, module: nn.Module) -> nn.Module:
        return module

    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        super().set_up(module, param_groups)
        trained = [each for each in module.parameters() if each.requires_grad][::-1]  # as their gradients arrive
        self._buckets = _buckets(each for each in trained if not replicas.is_replica(each))
        self._buckets += _buckets(filter(replicas.is_replica, trained))
        self._waiting: list[_Bucket] = []  # the buckets that this microbatch has not yet added, in order
        # Recomputed segments that share a weight each add to its gradient, so only the pass's end shows it complete.
        if not self.args.checkpoint_activations:
            engine = weakref.proxy(self)
            for bucket in self._buckets:
                bucket.weights[-1].register_post_accumulate_grad_hook(lambda _: engine._add_full_buckets())

    @contextmanager
    def microbatch(self, is_last: bool) -> Iterator[None]:
        self._waiting = list(self._buckets)
        self._sends = is_last and mpu.get_data_parallel_world_size() > 1
        yield
        while self._waiting:
            self._add(self._waiting.pop(0))

    def _add_full_buckets(self) -> None:
        # The buckets keep their order, as all ranks must start their collectives in the same one.
        while self._waiting and all(weight.grad is not None for weight in self._waiting[0].weights):
            self._add(self._waiting.pop(0))

    def _add(self, bucket: _Bucket) -> None:
        is_first = bucket.total is None
        if bucket.total is None:
            bucket.total = bucket.weights[0].new_empty(sum(bucket.sizes), dtype=torch.int64)
        if self.has_targets:
            gradient = bucket.take_gradients()
            self.extremes += gradient.aminmax()
            self.unit.add(bucket.total, gradient, is_first)
        elif is_first:
            bucket.total.zero_()
        if self._sends:
            bucket.sending = dist.all_reduce(bucket.total, group=mpu.get_data_parallel_group(), async_op=True)

    def _clear_sums(self) -> None:
        for bucket in self._buckets:
            bucket.total = None

    def _complete_sums(self) -> None:
        for bucket in self._buckets:
            if bucket.sending:
                bucket.sending.wait()
                bucket.sending = None

    def _hand_over(self) -> Iterator[Tensor]:
        masters = self.optimizer.masters_by_weight()
        for bucket in self._buckets:
            total, bucket.total = bucket.total, None
            assert total is not None
            is_replica = replicas.is_replica(bucket.weights[0])
            if is_replica:
                replicas.share([total])
            for weight, gradient in zip(bucket.weights, self.unit.to_floats(total).split(bucket.sizes), strict=True):
                masters.get(weight, weight).grad = gradient.view(weight.shape)
            if not (is_replica and mpu.get_model_parallel_rank()):
                yield total.tensor_split(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]

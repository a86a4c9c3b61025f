"""Integer sums of gradients where every data-parallel rank holds the whole model.

PyTorch's DDP wrapper is not used. It fails on a parameter that one microbatch leaves unused, and it changes
how `torch.compile` fuses, so one rank and several would differ.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import mpu
from engines.buckets import Bucket, in_buckets, trained_weights
from engines.ddp import DDPEngine
from engines.exact.engine import ExactEngine
from engines.optimizers import ParamGroups
from fp16 import replicas


def _take_gradients(bucket: Bucket) -> Tensor:
    """Return a bucket's gradients as one flat tensor, and free them. An unused weight's is zero."""
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in bucket.weights]
    for weight in bucket.weights:
        weight.grad = None
    return torch.cat([each.flatten() for each in gradients]) if len(gradients) > 1 else gradients[0].flatten()


class ExactDDPEngine(ExactEngine, DDPEngine):
    """Adds each bucket to its sum as the backward pass fills it. In the last microbatch, it then sends the sum."""

    def data_parallel(self, module: nn.Module) -> nn.Module:
        return module

    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        super().set_up(module, param_groups)
        trained = trained_weights(module)
        self._buckets = in_buckets(each for each in trained if not replicas.is_replica(each))
        self._buckets += in_buckets(filter(replicas.is_replica, trained))
        self._waiting: list[Bucket] = []  # the buckets that this microbatch has not yet added, in order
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

    def _add(self, bucket: Bucket) -> None:
        is_first = bucket.total is None
        if bucket.total is None:
            bucket.total = bucket.weights[0].new_empty(sum(bucket.sizes), dtype=torch.int64)
        if self.has_targets:
            gradient = _take_gradients(bucket)
            self.extremes += gradient.aminmax()
            self.unit.add(bucket.total, gradient, is_first)
        elif is_first:
            bucket.total.zero_()
        if self._sends:
            bucket.send()

    def _clear_sums(self) -> None:
        for bucket in self._buckets:
            bucket.total = None

    def _complete_sums(self) -> None:
        for bucket in self._buckets:
            bucket.wait()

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

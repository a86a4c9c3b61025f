"""Summing gradients over microbatches and ranks in flat buckets, without PyTorch's DDP wrapper."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from fp16.gradients import accumulate, set_sum

BUCKET_VALUES = 1 << 23


@dataclass
class Bucket:
    """Weights whose gradients are sent together."""

    weights: list[Tensor]
    total: Tensor | None = None  # the flat sum of this step's gradients
    sending: Any = None  # the all-reduce of `total`, once it has begun

    @property
    def sizes(self) -> list[int]:
        return [weight.numel() for weight in self.weights]

    def send(self) -> None:
        self.sending = dist.all_reduce(self.total, group=mpu.get_data_parallel_group(), async_op=True)

    def wait(self) -> None:
        if self.sending:
            self.sending.wait()
            self.sending = None


def trained_weights(module: nn.Module) -> list[nn.Parameter]:
    """Return the trained weights, roughly in the order in which their gradients arrive."""
    return [each for each in module.parameters() if each.requires_grad][::-1]


def in_buckets(weights: Iterable[Tensor]) -> list[Bucket]:
    buckets: list[Bucket] = []
    room = 0
    for weight in weights:
        if weight.numel() > room or not buckets:
            buckets.append(Bucket([]))
            room = BUCKET_VALUES
        buckets[-1].weights.append(weight)
        room -= weight.numel()
    return buckets


class Fp32Sums:
    """Adds each gradient to an fp32 bucket as it arrives, and averages the buckets in a step's last microbatch.

    DDP would keep half-precision buckets beside those sums, at 2 more bytes a parameter.
    A weight that a rank leaves unused counts as having a gradient of zero there.
    No weight may get its gradient twice in one backward pass, as one that two recomputed segments share does.
    """

    def __init__(self, module: nn.Module) -> None:
        self._buckets = in_buckets(trained_weights(module))

    @contextmanager
    def microbatch(self, is_last: bool) -> Iterator[None]:
        if self._buckets[0].total is None:
            self._start_step()
        unsent = deque(self._buckets if is_last else ())
        awaited = {weight for bucket in self._buckets for weight in bucket.weights}

        def add(weight: Tensor) -> None:
            accumulate([weight])
            awaited.remove(weight)
            # The buckets keep their order, as all ranks must start their collectives in the same one.
            while unsent and awaited.isdisjoint(unsent[0].weights):
                _average(unsent.popleft())

        with ExitStack() as hooks:
            for weight in awaited:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(add))
            yield
        while unsent:
            _average(unsent.popleft())
        if is_last:
            for bucket in self._buckets:
                bucket.wait()
                bucket.total = None  # its weights keep their parts until the update

    def _start_step(self) -> None:
        for bucket in self._buckets:
            bucket.total = bucket.weights[0].new_zeros(sum(bucket.sizes), dtype=torch.float32)
            for weight, part in zip(bucket.weights, bucket.total.split(bucket.sizes), strict=True):
                if weight.dtype == torch.float32:
                    weight.grad = part.view(weight.shape)  # autograd adds to it in place
                else:
                    set_sum(weight, part.view(weight.shape))


def _average(bucket: Bucket) -> None:
    assert bucket.total is not None
    bucket.total.div_(mpu.get_data_parallel_world_size())
    bucket.send()

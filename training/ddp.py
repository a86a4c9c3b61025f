"""PyTorch's DDP, with buckets that never change and, where it is asked for, sums in fp32."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mpu
from fp16.accumulation import set_sum, take_sum

BUCKET_MEGABYTES = 25


def data_parallel(model: nn.Module, sum_in_fp32: bool) -> nn.Module:
    if mpu.get_data_parallel_world_size() == 1:
        return model
    group = mpu.get_data_parallel_group()
    with _bucket_sizes() as sizes:
        wrapped: Any = DistributedDataParallel(
            model,
            process_group=group,
            init_sync=False,  # every rank sets the same weights afterwards
            gradient_as_bucket_view=True,
            **sizes,
        )
    if sum_in_fp32:
        wrapped.register_comm_hook(group, _average_in_fp32)
    wrapped.sums_in_fp32 = sum_in_fp32
    wrapped.reducer = _FixedBuckets(wrapped.reducer)
    return wrapped


def sums_in_fp32(ddp: DistributedDataParallel) -> bool:
    """Whether `ddp` averages the sums of `fp16.accumulation` too. One that a script made does not."""
    return getattr(ddp, "sums_in_fp32", False)


@contextmanager
def _bucket_sizes() -> Iterator[dict[str, Any]]:
    """Give the keywords with which DDP has small buckets from its first step.

    Left alone it starts with one bucket, which is reduced only once the backward pass has ended.
    """
    if "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters:
        yield {"bucket_cap_mb_list": [BUCKET_MEGABYTES]}
        return
    distributed: Any = dist
    assign = distributed._compute_bucket_assignment_by_size
    distributed._compute_bucket_assignment_by_size = lambda parameters, _, *more: assign(
        parameters, [BUCKET_MEGABYTES << 20], *more
    )
    try:
        yield {}
    finally:
        distributed._compute_bucket_assignment_by_size = assign


class _FixedBuckets:
    """DDP regroups the gradients after its first step, which changes the order of their sums over three
    or more ranks. A resumed run would then differ from an unbroken one in the last bit."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def _average_in_fp32(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket over the ranks. Where earlier microbatches left fp32 sums, the result replaces those."""
    narrow, weights = bucket.buffer(), bucket.parameters()
    wide = narrow.float()
    sums = [take_sum(weight) for weight in weights]
    accumulates = any(total is not None for total in sums)
    if accumulates:
        parts = wide.split([weight.numel() for weight in weights])
        for weight, part, total in zip(weights, parts, sums, strict=True):
            part = part.view(weight.shape)
            set_sum(weight, part if total is None else part.add_(total))
    wide.div_(dist.get_world_size(group))
    averaged = dist.all_reduce(wide, group=group, async_op=True).get_future()
    return averaged.then(lambda _: narrow.zero_() if accumulates else narrow.copy_(wide))

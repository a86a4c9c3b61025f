"""Training with our own fp32 masters and PyTorch's DDP."""

import inspect
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mpu
from fp16 import FP16_Optimizer
from mastercopy.live.wrappers import layers
from training.engine import Engine

_BUCKET_MEGABYTES = 25


class _FixedBuckets:
    """DDP regroups the gradients after its first step, which changes the order of their sums over three
    or more ranks. A resumed run would then differ from an unbroken one in the last bit."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def data_parallel(model: nn.Module, sum_in_fp32: bool) -> nn.Module:
    if mpu.get_data_parallel_world_size() == 1:
        return model
    group = mpu.get_data_parallel_group()
    # Without a list of sizes, which older PyTorch does not take, all gradients start in one bucket.
    takes_sizes = "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel).parameters
    buckets: dict[str, Any] = {"bucket_cap_mb_list": [_BUCKET_MEGABYTES]} if takes_sizes else {}
    wrapped: Any = DistributedDataParallel(
        model,
        process_group=group,
        init_sync=False,  # every rank sets the same weights afterwards
        gradient_as_bucket_view=True,
        **buckets,
    )
    if sum_in_fp32:
        wrapped.register_comm_hook(group, _average_in_fp32)
    wrapped.reducer = _FixedBuckets(wrapped.reducer)
    return wrapped


def _average_in_fp32(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    wide = bucket.buffer().float().div_(dist.get_world_size(group))
    summed = dist.all_reduce(wide, group=group, async_op=True).get_future()
    return summed.then(lambda done: bucket.buffer().copy_(done.value()[0]))


class NativeEngine(Engine):
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        wrapped = optimizer if isinstance(optimizer, FP16_Optimizer) else FP16_Optimizer(optimizer)
        super().__init__(model, wrapped, wrapped.loss_scaler)
        self._ddp = next((layer for layer in layers(model) if isinstance(layer, DistributedDataParallel)), None)

    def one_pass(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self._ddp is None else self._ddp.no_sync()

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss, update_master_grads=False)

    def _apply(self, max_norm: float) -> float:
        norm = self.optimizer.clip_master_grads(max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad(set_grads_to_None=True)
        return math.inf if self.optimizer.overflow else norm

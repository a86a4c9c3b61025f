"""Moving activations into and out of the model-parallel region, with the matching collective in the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint.split import Split
from mastercopy.runtime.device import current_device
from mpu import groups

Collective = Callable[[Tensor], Tensor]


def split_over_ranks(dim: int, size: int, stride: int = 1) -> Split:
    """Describe a tensor whose dimension `dim`, of full length `size`, is split over the model-parallel group."""
    return Split(dim, size, groups.get_model_parallel_world_size(), stride, groups.get_model_parallel_group())


def _identity(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _all_reduce(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=groups.get_model_parallel_group())
    return total


def _split_last_dim(tensor: Tensor) -> Tensor:
    return split_over_ranks(tensor.dim() - 1, tensor.shape[-1]).own_shard(tensor)


def _gather_last_dim(tensor: Tensor) -> Tensor:
    full_size = tensor.shape[-1] * groups.get_model_parallel_world_size()
    return split_over_ranks(tensor.dim() - 1, full_size).gather(tensor)


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward_op: Collective, backward_op: Collective) -> Tensor:
        ctx.backward_op = backward_op
        return forward_op(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_op(grad), None, None


def _map(tensor: Tensor, forward_op: Collective, backward_op: Collective) -> Tensor:
    return tensor if groups.get_model_parallel_world_size() == 1 else _Mapping.apply(tensor, forward_op, backward_op)


def copy_to_model_parallel_region(input_: Tensor) -> Tensor:
    """Return the input unchanged, and all-reduce its gradient."""
    return _map(input_, _identity, _all_reduce)


def reduce_from_model_parallel_region(input_: Tensor) -> Tensor:
    """All-reduce the input, and leave its gradient unchanged."""
    return _map(input_, _all_reduce, _identity)


def scatter_to_model_parallel_region(input_: Tensor) -> Tensor:
    """Keep this rank's shard of the last dimension, and all-gather the gradient."""
    return _map(input_, _split_last_dim, _gather_last_dim)


def gather_from_model_parallel_region(input_: Tensor) -> Tensor:
    """All-gather the last dimension, and keep this rank's shard of the gradient."""
    return _map(input_, _gather_last_dim, _split_last_dim)


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """Broadcast `data[key]` for each key from the model-parallel group's first rank to the device of each member."""
    device = current_device()

    def broadcast(tensor: Tensor) -> Tensor:
        if groups.get_model_parallel_world_size() > 1:
            dist.broadcast(tensor, groups.get_model_parallel_src_rank(), group=groups.get_model_parallel_group())
        return tensor

    received = {}
    for key in keys:
        own = data[key].to(device, datatype) if data is not None and groups.get_model_parallel_rank() == 0 else None
        shape = torch.full((16,), -1, device=device)  # fixed size, as receivers do not know the tensor's ndim
        if own is not None:
            shape[: own.dim()] = torch.tensor(own.shape)
        sizes = [size for size in broadcast(shape).tolist() if size >= 0]
        buffer = torch.empty(sizes, dtype=datatype, device=device) if own is None else own.contiguous()
        received[key] = broadcast(buffer)
    return received

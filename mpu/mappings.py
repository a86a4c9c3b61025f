"""Moving activations into and out of the model-parallel region. Each move's gradient is its opposite."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.device import current_device
from mastercopy.live.split import Split
from mpu.groups import (
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_src_rank,
    get_model_parallel_world_size,
)

Move = Callable[[Tensor], Tensor]


def split_over_ranks(dim: int, size: int, stride: int = 1) -> Split:
    return Split(dim, size, get_model_parallel_world_size(), stride, get_model_parallel_group())


def _keep(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=get_model_parallel_group())
    return total


def _own_columns(tensor: Tensor) -> Tensor:
    return split_over_ranks(tensor.dim() - 1, tensor.shape[-1]).own_shard(tensor)


def _all_columns(tensor: Tensor) -> Tensor:
    return split_over_ranks(tensor.dim() - 1, tensor.shape[-1] * get_model_parallel_world_size()).gather(tensor)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def _cross(tensor: Tensor, there: Move, back: Move) -> Tensor:
    return tensor if get_model_parallel_world_size() == 1 else _Crossing.apply(tensor, there, back)


def copy_to_model_parallel_region(input_: Tensor) -> Tensor:
    return _cross(input_, _keep, _sum)


def reduce_from_model_parallel_region(input_: Tensor) -> Tensor:
    return _cross(input_, _sum, _keep)


def scatter_to_model_parallel_region(input_: Tensor) -> Tensor:
    return _cross(input_, _own_columns, _all_columns)


def gather_from_model_parallel_region(input_: Tensor) -> Tensor:
    return _cross(input_, _all_columns, _own_columns)


def broadcast_data(keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype) -> dict[str, Tensor]:
    """The tensors of the model-parallel group's first rank, on the device of each of its ranks."""
    device = current_device()

    def from_first(tensor: Tensor) -> Tensor:
        if get_model_parallel_world_size() > 1:
            dist.broadcast(tensor, get_model_parallel_src_rank(), group=get_model_parallel_group())
        return tensor

    received = {}
    for key in keys:
        own = data[key].to(device, datatype) if data is not None and get_model_parallel_rank() == 0 else None
        shape = torch.full((16,), -1, device=device)
        if own is not None:
            shape[: own.dim()] = torch.tensor(own.shape)
        sizes = [size for size in from_first(shape).tolist() if size >= 0]
        received[key] = from_first(
            torch.empty(sizes, dtype=datatype, device=device) if own is None else own.contiguous()
        )
    return received

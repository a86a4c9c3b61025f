"""The global norm of gradients, and clipping to it."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.live.split import split_of


def gradient_norm(parameters: Iterable[Tensor], norm_type: float = 2) -> float:
    """Return the gradient norm of the whole model: every shard of a split parameter counts, and a replica once."""
    by_group: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            split = split_of(parameter)
            norm = torch.linalg.vector_norm(parameter.grad, norm_type, dtype=torch.float32)
            by_group.setdefault(split.group if split else None, []).append(norm)
    norms = []
    for group, local_norms in by_group.items():
        local = torch.stack(local_norms)
        gathered = [local]
        if group is not None:
            gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
            dist.all_gather(gathered, local, group=group)
        norms += gathered
    return float(torch.linalg.vector_norm(torch.cat(norms).double(), norm_type)) if norms else 0.0


def clip_factor(norm: float, max_norm: float) -> float:
    """Return the factor that brings `norm` down to `max_norm`. A `max_norm` of 0 turns clipping off."""
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm > 0 else 1.0


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if grads and factor != 1:
        torch._foreach_mul_(grads, factor)


def clip_grad_norm(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> float:
    """Clip the gradients in place, unless their norm is not finite. Return the norm before clipping."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm = gradient_norm(listed, float(norm_type))
    if math.isfinite(norm):
        scale_gradients(listed, clip_factor(norm, max_norm))
    return norm

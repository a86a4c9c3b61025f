"""Gradient norms, clipping, and fp32 accumulation over microbatches.

Autograd adds each microbatch's gradient to `weight.grad` in the weight's dtype, which rounds every time.
In bf16, a microbatch below 1/256 of the sum so far is lost altogether.
So each weight gets a separate fp32 sum, and its total gradient is that sum plus `weight.grad`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp16 import replicas
from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.live.notes import note, notes
from ops.dispatch import gradient_norms


def gradient_norm(parameters: Iterable[Tensor], norm_type: float = 2) -> Tensor:
    """Return the whole model's gradient norm, which is equal on all tensor-parallel ranks.

    Every shard of a sharded parameter counts. A replicated parameter counts only on the first rank.
    The result is a float64 tensor on the gradients' device, so the caller decides when to sync.
    """
    return norm_of([(each, each.grad) for each in parameters if each.grad is not None], norm_type)


def norm_of(gradients: Sequence[tuple[Tensor, Tensor]], norm_type: float = 2) -> Tensor:
    """Return what `gradient_norm` does, given each parameter with its gradient."""
    if not gradients:
        return torch.zeros((), dtype=torch.float64)
    gradients = sorted(gradients, key=lambda pair: replicas.is_replica(pair[0]))
    norms = torch.stack(list(gradient_norms([gradient for _, gradient in gradients], norm_type)))
    if (group := replicas.get_group()) is not None:
        by_rank = norms.new_empty(dist.get_world_size(group), len(norms))
        dist.all_gather(list(by_rank), norms, group=group)
        shards = sum(not replicas.is_replica(parameter) for parameter, _ in gradients)
        # Count replicated parameters once. Multiplying by 0 turns another rank's overflow into a NaN norm.
        by_rank[1:, shards:].mul_(0)
        norms = by_rank
    return torch.linalg.vector_norm(norms, norm_type, dtype=torch.float64)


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
    norm = float(gradient_norm(listed, float(norm_type)))
    if math.isfinite(norm):
        scale_gradients(listed, clip_factor(norm, max_norm))
    return norm


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, grouped by dtype so that a GPU needs one launch per group."""
    by_dtypes: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        by_dtypes.setdefault((target.dtype, source.dtype), []).append((target, source))
    for pairs in by_dtypes.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def accumulate(weights: Iterable[Tensor]) -> None:
    """Move the half-precision gradients of `weights` into their fp32 sums."""
    moved = [weight for weight in weights if weight.grad is not None and weight.dtype in HALF_DTYPES]
    for weight, total in zip(moved, take_gradients(moved), strict=True):
        set_sum(weight, total)
        weight.grad = None


def set_sum(weight: Tensor, total: Tensor | None) -> None:
    note(weight, gradient_sum=total)


def has_sum(weight: Tensor) -> bool:
    return notes(weight).get("gradient_sum") is not None


def take_sum(weight: Tensor) -> Tensor | None:
    total = notes(weight).get("gradient_sum")
    set_sum(weight, None)
    return total


def take_gradients(weights: Sequence[Tensor]) -> list[Tensor | None]:
    """Return each weight's total gradient in fp32, and clear its accumulator. `weight.grad` is left unchanged."""
    totals = []
    widened, grads = [], []
    for weight in weights:
        total = take_sum(weight)
        if weight.grad is not None and total is not None:
            total.add_(weight.grad)  # a GPU has no `foreach` that adds two dtypes
        elif weight.grad is not None:
            total = torch.empty_like(weight.grad, dtype=torch.float32)
            widened.append(total)
            grads.append(weight.grad)
        totals.append(total)
    copy_all(widened, grads)
    return totals


def round_sums(weights: Iterable[Tensor]) -> None:
    """Move the fp32 gradient sums into `weight.grad` before the last microbatch, for reducers that read only it."""
    for weight in weights:
        if (total := take_sum(weight)) is not None:
            weight.grad = total.to(weight.dtype)

"""Summing half-precision gradients over microbatches in fp32.

Autograd adds each microbatch's gradient to `weight.grad` in the weight's dtype, which rounds every time.
In bf16, a microbatch below 1/256 of the sum so far is lost altogether.
So the sum is kept beside the weight, and a weight's whole gradient is that sum plus `weight.grad`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES


def accumulate(weights: Iterable[Tensor]) -> None:
    """Move the half-precision gradients of `weights` into their fp32 sums."""
    for weight in weights:
        if weight.grad is not None and weight.dtype in HALF_DTYPES:
            set_sum(weight, take_gradient(weight))
            weight.grad = None


def set_sum(weight: Any, total: Tensor | None) -> None:
    """Store the weight's fp32 gradient sum, or clear it with None."""
    weight.fp32_grad_sum = total


def take_sum(weight: Tensor) -> Tensor | None:
    """Return the weight's fp32 gradient sum, or None if it has none, and clear it."""
    total = getattr(weight, "fp32_grad_sum", None)
    set_sum(weight, None)
    return total


def take_gradient(weight: Tensor) -> Tensor | None:
    """Return the weight's total gradient in fp32, and clear its sum. `weight.grad` is left unchanged."""
    total = take_sum(weight)
    if weight.grad is None:
        return total
    return weight.grad.to(torch.float32, copy=True) if total is None else total.add_(weight.grad)


def round_sums(weights: Iterable[Tensor]) -> None:
    """Round the sums back into `weight.grad` before the last microbatch, for a reduction that reads only `grad`."""
    for weight in weights:
        if (total := take_sum(weight)) is not None:
            weight.grad = total.to(weight.dtype)

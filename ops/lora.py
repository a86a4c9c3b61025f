"""A frozen linear layer and its LoRA adapter as one operation, which adds the low-rank products in place."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class AdaptedLinear(torch.autograd.Function):
    """`rows @ (weight + scale * b @ a).T + bias`, over a matrix of rows. The weight and bias get no gradient."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = F.linear(rows, a)
        ctx.save_for_backward(rows, weight, a, b, low)
        ctx.scale = scale
        return F.linear(rows, weight, bias).addmm_(low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low = ctx.saved_tensors
        grad_low = grad.mm(b).mul_(ctx.scale)
        grad_b = low.T.mm(grad).mul_(ctx.scale).T.contiguous()  # much faster than the product of the transposes
        grad_rows = grad.mm(weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
        return grad_rows, None, None, grad_low.T.mm(rows), grad_b, None

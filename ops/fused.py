"""RMSNorm, rotary positions, SwiGLU and LoRA, each as one operation with few passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.widened import cast


class RMSNorm(torch.autograd.Function):
    """RMSNorm over the last dimension, computed in fp32. PyTorch has a fused one only for GPUs."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = input.float()
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(wide.shape[-1])
        inverse_rms = mean_square.add_(eps).rsqrt_()
        ctx.save_for_backward(input, inverse_rms, weight)
        return (wide * inverse_rms).mul_(cast(weight, input.dtype, torch.float32)).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, inverse_rms, weight = ctx.saved_tensors
        weight = cast(weight, input.dtype, torch.float32)
        grad = grad.float()
        needed = True, ctx.needs_input_grad[1], False
        # Given a mean of 0, layer norm's gradient is RMSNorm's minus each row's mean.
        grad_input, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, input.float(), weight.shape, torch.zeros_like(inverse_rms), inverse_rms, weight, None, needed
        )
        grad_input += (grad @ weight).unsqueeze(-1) * inverse_rms / len(weight)
        return grad_input.to(input.dtype), cast(grad_weight, input.dtype), None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    halves = heads.unflatten(-1, (2, -1))
    rotated = halves * cos.unsqueeze(-2)
    rotated[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-direction)
    rotated[..., 1, :].addcmul_(halves[..., 0, :], sin, value=direction)
    return rotated.flatten(-2).to(heads.dtype)


class Rotation(torch.autograd.Function):
    """Applies RoPE in fp32, rotating dimension pairs (i, i + head_dim / 2). Backward is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


class SwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up`. The backward pass recomputes the SiLU to save memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class AdaptedLinear(torch.autograd.Function):
    """`rows @ (weight + scale * b @ a).T + bias`. The weight and the bias get no gradient."""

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
        grad_b = low.T.mm(grad).mul_(ctx.scale).T.contiguous()  # much faster than `grad.T @ low`
        grad_rows = grad.mm(weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
        return grad_rows, None, None, grad_low.T.mm(rows), grad_b, None

"""RMSNorm, rotary positions, SwiGLU and LoRA, each as one operation with few passes over memory."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.cpu.onednn import Products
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


class LayerKernels(NamedTuple):
    """The passes of rotary positions and SwiGLU, in PyTorch's operators or in Triton."""

    rotate: Callable[[Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]  # query, key, cos, sin, direction
    swiglu: Callable[[Tensor, Tensor], Tensor]  # gate, up
    swiglu_gradient: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]  # grad, gate, up, and two to fill


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    def rotated(heads: Tensor) -> Tensor:
        halves = heads.unflatten(-1, (2, -1))
        result = halves * cos.unsqueeze(-2)
        result[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-direction)
        result[..., 1, :].addcmul_(halves[..., 0, :], sin, value=direction)
        return result.flatten(-2).to(heads.dtype)

    return rotated(query), rotated(key)


def _swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor) -> None:
    torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=grad_gate)
    torch.mul(F.silu(gate), grad, out=grad_up)


PLAIN_KERNELS = LayerKernels(_rotate, lambda gate, up: F.silu(gate).mul_(up), _swiglu_gradient)


class Rotation(torch.autograd.Function):
    """Applies RoPE in fp32, rotating dimension pairs (i, i + head_dim / 2). Backward is the inverse rotation."""

    @staticmethod
    def forward(
        ctx: Any, kernels: LayerKernels, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.rotate(grad_query, grad_key, *ctx.saved_tensors, -1), None, None


def gate_and_up(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return SwiGLU's two inputs, which may come side by side in one tensor."""
    return parts if len(parts) > 1 else parts[0].chunk(2, -1)


class SwiGLU(torch.autograd.Function):
    """Computes `silu(gate) * up` of contiguous `parts`. The backward pass recomputes the SiLU to save memory."""

    @staticmethod
    def forward(ctx: Any, kernels: LayerKernels, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        ctx.kernels = kernels
        return kernels.swiglu(*gate_and_up(parts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        grads = [torch.empty_like(each) for each in parts]
        ctx.kernels.swiglu_gradient(grad, *gate_and_up(parts), *gate_and_up(grads))
        return None, *grads


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat(parts)`, with no copy if the tensors already follow each other in one block of memory."""
    first = parts[0].detach()
    follow = all(one.data_ptr() + one.nbytes == other.data_ptr() for one, other in pairwise(parts))
    if not follow or first.untyped_storage().data_ptr() != parts[-1].untyped_storage().data_ptr():
        return torch.cat(list(parts))
    return first.as_strided((sum(each.shape[0] for each in parts), *first.shape[1:]), first.stride())


class SideBySide(torch.autograd.Function):
    """`side_by_side` with a gradient, whose parts are views of one tensor too."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.sizes = [each.shape[0] for each in parts]
        return side_by_side(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.split_with_sizes(ctx.sizes))


class AdaptedLinear(torch.autograd.Function):
    """`rows @ (weight + scale * b @ a).T + bias`. The weight and the bias get no gradient.

    `is_transposed` computes B's gradient transposed, which a CPU does much faster. The products run in `products()`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        is_transposed: bool,
        products: Products,
    ) -> Tensor:
        ctx.settings = scale, is_transposed, products
        with products():
            low = F.linear(rows, a)
            ctx.save_for_backward(rows, weight, a, b, low)
            return F.linear(rows, weight, bias).addmm_(low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low = ctx.saved_tensors
        scale, is_transposed, products = ctx.settings
        scaled = partial(torch.addmm, beta=0, alpha=scale)  # its first argument only gives the shape
        with products():
            grad_low = scaled(low, grad, b)
            grad_b = scaled(b.T, low.T, grad).T.contiguous() if is_transposed else scaled(b, grad.T, low)
            grad_rows = grad.mm(weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
            return grad_rows, None, None, grad_low.T.mm(rows), grad_b, None, None, None

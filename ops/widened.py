"""Linear, layer norm and embedding kernels that store half precision and can compute in fp32.

PyTorch's half-precision matmuls are up to 50 times slower than fp32 on a CPU with no hardware for
them, and some of its CPU kernels sum in half. Here the operands are upcast, the work is done in fp32
and the result is rounded once, as a tensor core does. What is stored stays half, and can overflow.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cast(tensor: Tensor | None, *dtypes: torch.dtype) -> Any:
    """Convert a tensor to each dtype in turn. None stays None."""
    for dtype in dtypes:
        tensor = None if tensor is None else tensor.to(dtype)
    return tensor


class Linear(torch.autograd.Function):
    """A linear layer for 2-D input. `matmul`, a function like `F.linear`, multiplies in `dtype`.

    It saves the weight itself for the backward pass, and never a gathered or rounded copy.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, matmul: Callable[..., Tensor], dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)  # a frozen weight needs no input
        ctx.matmul = matmul
        ctx.dtype = dtype
        return matmul(rows.to(dtype), cast(weight, rows.dtype, dtype), cast(bias, rows.dtype, dtype)).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        wide = grad.to(ctx.dtype)
        grad_rows = ctx.matmul(wide, cast(weight, grad.dtype, ctx.dtype).T) if ctx.needs_input_grad[0] else None
        grad_rows = cast(grad_rows, grad.dtype)  # cast now, to free memory before the next matmul
        grad_weight = ctx.matmul(wide.T, rows.T.to(ctx.dtype)) if ctx.needs_input_grad[1] else None
        grad_bias = wide.sum(0) if ctx.needs_input_grad[2] else None
        return grad_rows, cast(grad_weight, grad.dtype), cast(grad_bias, grad.dtype), None, None


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        wide_weight, wide_bias = (cast(each, input.dtype, torch.float32) for each in (weight, bias))
        output, mean, inverse_std = torch.native_layer_norm(input.float(), weight.shape, wide_weight, wide_bias, eps)
        ctx.save_for_backward(input, mean, inverse_std, weight, bias)
        return output.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, inverse_std, weight, bias = ctx.saved_tensors
        wide = [cast(each, input.dtype, torch.float32) for each in (weight, bias)]
        backward = torch.ops.aten.native_layer_norm_backward
        grads = backward(grad.float(), input.float(), weight.shape, mean, inverse_std, *wide, ctx.needs_input_grad[:3])
        return (*(cast(each, input.dtype) for each in grads), None)


class Embedding(torch.autograd.Function):
    """An embedding look-up that sums each row's gradient in fp32."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = weight.shape
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        used, slots = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        sums = torch.zeros(len(used), ctx.shape[1]).index_add_(0, slots, grad.reshape(-1, ctx.shape[1]).float())
        return None, grad.new_zeros(ctx.shape).index_copy_(0, used, sums.to(grad.dtype))

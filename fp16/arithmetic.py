"""Layer arithmetic in the dtype of its input, at full speed on any device.

PyTorch's half-precision products are up to 50 times slower than fp32 on a CPU that lacks units for
them, and some of its CPU kernels sum in half. Here the operands are widened, the work is done in fp32
and the result is rounded once, as a tensor core does. What is stored stays half, and can overflow.
"""

import platform
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES
from mastercopy.live.zero import is_partitioned

_MATRIX_UNITS = {torch.float16: ("amx_fp16",), torch.bfloat16: ("avx512_bf16", "amx_bf16")}
_CPU_FEATURES: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Decided from the processor's features and not from a timing, so that runs repeat."""
    return dtype not in HALF_DTYPES or (_HAS_ONEDNN and any(_CPU_FEATURES.get(unit) for unit in _MATRIX_UNITS[dtype]))


def _multipliable(tensor: Tensor) -> Tensor:
    return tensor if not tensor.is_cpu or cpu_multiplies_in(tensor.dtype) else tensor.float()


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, for matrices. It is left in fp32 where they had to be widened."""
    left, right, bias = _multipliable(left), _multipliable(right), None if bias is None else _multipliable(bias)
    if not left.is_cpu or torch.compiler.is_compiling():
        return F.linear(left, right, bias)
    if left.dtype == torch.float32 and _HAS_ONEDNN and _onednn_is_faster(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return F.linear(left, right, bias)


def _onednn_is_faster(left: Tensor, right: Tensor) -> bool:
    """Than MKL, which F.linear takes. oneDNN generates a kernel for each new shape, so a product must be large."""
    if _CPU_FEATURES.get("sse4a"):  # only AMD's processors have it
        return left.numel() * len(right) >= 1 << 25 and min(left.shape) >= 16
    return 4 <= len(left) <= 12 and right.numel() >= 1 << 19 and right.is_contiguous()  # as in decoding


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _product(rows, weight.to(rows.dtype), _cast(bias, rows.dtype)).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        wide = _multipliable(grad)
        return (
            _product(wide, weight.to(grad.dtype).T).to(grad.dtype) if for_rows else None,
            _product(wide.T, rows.T).to(grad.dtype) if for_weight else None,
            wide.sum(0).to(grad.dtype) if for_bias else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # F.linear would keep a gathered or rounded copy of the weight until the backward pass.
    if not input.is_cpu and weight.dtype == input.dtype and not is_partitioned(weight):
        return F.linear(input, weight, bias)
    if input.dim() == 2:
        return _Linear.apply(input, weight, bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], len(weight))


class _WidenedLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        wide = _widened(input.dtype, weight, bias)
        output, mean, inverse_std = torch.native_layer_norm(input.float(), weight.shape, wide[0], wide[1], eps)
        ctx.save_for_backward(input, mean, inverse_std, weight, bias)
        return output.to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mean, inverse_std, weight, bias = ctx.saved_tensors
        wide, needed = _widened(input.dtype, weight, bias), ctx.needs_input_grad[:3]
        grads = torch.ops.aten.native_layer_norm_backward(
            grad.float(), input.float(), weight.shape, mean, inverse_std, *wide, needed
        )
        return (*(_cast(each, input.dtype) for each in grads), None)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if input.is_cpu and input.dtype in HALF_DTYPES and weight is not None and bias is not None:
        return _WidenedLayerNorm.apply(input, weight, bias, eps)
    return F.layer_norm(input, normalized_shape, _cast(weight, input.dtype), _cast(bias, input.dtype), eps)


class _WidenedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = weight.shape
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        used, slots = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        sums = torch.zeros(len(used), ctx.shape[1]).index_add_(0, slots, grad.reshape(len(slots), -1).float())
        return None, grad.new_zeros(ctx.shape).index_copy_(0, used, sums.to(grad.dtype))


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    if weight.is_cpu and weight.dtype in HALF_DTYPES:
        return _WidenedEmbedding.apply(ids, weight)
    return F.embedding(ids, weight)


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _widened(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(dtype).float() for tensor in tensors]

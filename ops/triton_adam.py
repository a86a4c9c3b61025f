"""AdamW for half-precision weights in one pass, as a Triton kernel over many tensors.

It reads a gradient in its own dtype, updates the fp32 master and moments, and writes the rounded weight.
PyTorch's fused AdamW takes only one dtype, so it needs a pass to widen before it and a pass to round after it.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.runtime.device import to_device
from ops import triton_loss

TILE_VALUES = 2048  # what one Triton program handles
_MOST_TENSORS = 512  # in one launch
_TINY = 1e-30
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(DTYPE))
    if IS_ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _bias_correction(x: tl.tensor) -> tl.tensor:
    """Return 1 - exp(x). Near zero that difference would lose digits, so its series serves."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def adam_kernel(
    table: tl.tensor,
    unscale: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    new_share1: tl.tensor,  # 1 - beta1, which fp32 holds more precisely than beta1
    new_share2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    WEIGHT: tl.constexpr,
    GRADIENT: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    TENSORS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`table` has a column for each weight. Its rows are the first program, the size, and six addresses."""
    column = table + tl.sum((tl.load(table + tl.arange(0, TENSORS)) <= tl.program_id(0)).to(tl.int32)) - 1
    places = (tl.program_id(0) - tl.load(column)) * TILE + tl.arange(0, TILE)
    size = tl.load(column + TENSORS)
    if IS_ALIGNED:
        size = tl.multiple_of(size, 8)
    is_value = places < size
    weights = _pointer(column + 2 * TENSORS, WEIGHT, IS_ALIGNED) + places
    gradients = _pointer(column + 3 * TENSORS, GRADIENT, IS_ALIGNED) + places
    masters = _pointer(column + 4 * TENSORS, tl.float32, IS_ALIGNED) + places
    means = _pointer(column + 5 * TENSORS, tl.float32, IS_ALIGNED) + places
    squares = _pointer(column + 6 * TENSORS, tl.float32, IS_ALIGNED) + places
    step = tl.load(_pointer(column + 7 * TENSORS, tl.float32, False))

    gradient = tl.load(gradients, is_value, 0).to(tl.float32) * unscale
    mean = tl.load(means, is_value, 0)
    square = tl.load(squares, is_value, 0)
    master = tl.load(masters, is_value, 0)
    mean += new_share1 * (gradient - mean)
    square += new_share2 * (gradient * gradient - square)
    root = tl.sqrt(square / _bias_correction(step * log_beta2))
    master -= decay * master + lr / _bias_correction(step * log_beta1) * mean / (root + eps)
    tl.store(means, mean, is_value)
    tl.store(squares, square, is_value)
    tl.store(masters, master, is_value)
    tl.store(weights, master.to(WEIGHT), is_value)


def suit(tensors: Sequence[Tensor]) -> bool:
    """Return whether the kernel may take these tensors by their addresses. Loaded state can have any form."""
    weight, _, *state, step = tensors
    are_alike = all(each.shape == weight.shape and each.is_contiguous() for each in tensors[:-1])
    are_fp32 = all(each.dtype == torch.float32 and each.device == weight.device for each in (*state, step))
    return are_alike and are_fp32 and weight.dtype in HALF_DTYPES


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    return [each.data_ptr() for each in tensors]


def update(weights: Sequence[Sequence[Tensor]], group: Mapping[str, Any], unscale: float) -> None:
    """Take a step with an AdamW group's settings, after multiplying the gradients by `unscale`.

    Each of `weights` is a weight, its gradient, its master, its two moments and its step count, which `suit` it.
    """
    torch._foreach_add_([each[-1] for each in weights], 1)
    by_kind: dict[tuple[Any, ...], list[list[int]]] = {}
    for tensors in weights:
        size, addresses = tensors[0].numel(), addresses_of(tensors)
        is_aligned = not (size % 8 or math.gcd(*addresses[:-1]) % 16)  # then the kernel moves whole vectors
        kind = _DTYPES[tensors[0].dtype], _DTYPES[tensors[1].dtype], is_aligned
        by_kind.setdefault(kind, []).append([size, *addresses])
    numbers = [float(each) for each in (unscale, group["lr"], group["lr"] * group["weight_decay"], group["eps"])]
    numbers += [1.0 - float(beta) for beta in group["betas"]]
    numbers += [math.log(beta or _TINY) for beta in group["betas"]]
    for kind, all_columns in by_kind.items():
        for start in range(0, len(all_columns), _MOST_TENSORS):
            columns = all_columns[start : start + _MOST_TENSORS]
            *firsts, programs = accumulate((math.ceil(size / TILE_VALUES) for size, *_ in columns), initial=0)
            table = torch.full((8, _MOST_TENSORS), programs, device="cpu")  # no program reaches a spare column
            table[:, : len(columns)] = torch.tensor([firsts, *zip(*columns, strict=True)], device="cpu")
            table = to_device(table, weights[0][0].device)
            constants = *kind, _MOST_TENSORS, TILE_VALUES
            triton_loss.launch(adam_kernel, (programs,), table, *numbers, *constants, num_warps=8)
    torch.autograd.graph.increment_version([each[index] for each in weights for index in (0, 2)])


def try_out(device: torch.device, weight_dtype: torch.dtype, gradient_dtype: torch.dtype) -> None:
    """Take a step with aligned and unaligned tensors. This raises unless it gives what PyTorch's AdamW gives."""
    sizes = TILE_VALUES + 8, 3, TILE_VALUES
    values = torch.randn(2, sum(sizes), generator=torch.Generator().manual_seed(0), device="cpu").to(weight_dtype)
    wanted = values[0].float()
    wanted.grad = values[1].float() / 2
    adam = torch.optim.AdamW([wanted], lr=0.1, betas=(0.5, 0.999), eps=0.5, weight_decay=0.5)
    adam.step()
    weight, gradient = values[0].to(device, copy=True), values[1].to(device, gradient_dtype, copy=True)
    state = weight.float(), torch.zeros_like(weight).float(), torch.zeros_like(weight).float()
    parts = zip(*(each.split(sizes) for each in (weight, gradient, *state)), strict=True)
    update([(*each, state[0].new_zeros(())) for each in parts], adam.defaults, 0.5)
    expected = torch.stack([wanted, adam.state[wanted]["exp_avg"], adam.state[wanted]["exp_avg_sq"]])
    if not (torch.allclose(torch.stack(state).cpu(), expected, 1e-5, 1e-6) and weight.equal(state[0].to(weight_dtype))):
        raise ArithmeticError("its results differ from PyTorch's")

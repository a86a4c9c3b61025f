"""Triton kernels for rotary positions and SwiGLU. Each reads its inputs once, computes in fp32, and rounds once.

Their inputs may be columns of a wider matrix, such as the one product that gives queries, keys and values.
Liger's kernels take only contiguous tensors, and so would copy those.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ops import triton_loss
from ops.fused import LayerKernels

TILE_VALUES = 2048  # what one Triton program handles
_MOST_COLUMNS = 512


@triton.jit
def _rotate_tile(
    heads: tl.tensor,
    rotated: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIRECTION: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]  # a row is one head of one token
    columns = tl.arange(0, COLUMNS)[None, :]
    token = rows // HEADS
    is_value = (token < tokens) & (columns < HALF)
    source = heads + token * STRIDE + rows % HEADS * (2 * HALF) + columns
    first = tl.load(source, is_value, 0).to(tl.float32)
    second = tl.load(source + HALF, is_value, 0).to(tl.float32)
    cos = tl.load(cosines + token * HALF + columns, is_value, 0)
    sin = tl.load(sines + token * HALF + columns, is_value, 0) * DIRECTION
    target = rotated + rows * (2 * HALF) + columns
    tl.store(target, (first * cos - second * sin).to(rotated.dtype.element_ty), is_value)
    tl.store(target + HALF, (second * cos + first * sin).to(rotated.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["tokens"])
def rotation_kernel(
    query: tl.tensor,
    key: tl.tensor,
    new_query: tl.tensor,
    new_key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIRECTION: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _rotate_tile(query, new_query, cos, sin, tokens, QUERY_STRIDE, QUERY_HEADS, DIRECTION, HALF, ROWS, COLUMNS)
    _rotate_tile(key, new_key, cos, sin, tokens, KEY_STRIDE, KEY_HEADS, DIRECTION, HALF, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def swiglu_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_value = (rows < tokens) & (columns < WIDTH)
    gate = tl.load(gates + rows * STRIDE + columns, is_value, 0).to(tl.float32)
    up = tl.load(ups + rows * STRIDE + columns, is_value, 0).to(tl.float32)
    output = gate / (1 + tl.exp(-gate)) * up
    tl.store(outputs + rows * WIDTH + columns, output.to(outputs.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["tokens"])
def swiglu_gradient_kernel(
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_value = (rows < tokens) & (columns < WIDTH)
    places = rows * STRIDE + columns
    grad = tl.load(grads + rows * WIDTH + columns, is_value, 0).to(tl.float32)
    gate = tl.load(gates + places, is_value, 0).to(tl.float32)
    up = tl.load(ups + places, is_value, 0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    grad_gate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(grad_gates + places, grad_gate.to(grad_gates.dtype.element_ty), is_value)
    tl.store(grad_ups + places, (grad * gate * sigmoid).to(grad_ups.dtype.element_ty), is_value)


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()  # Triton's helpers for this and for rounding up take microseconds


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    tokens, heads, size = query.shape
    query, key = (each if each.stride()[1:] == (size, 1) else each.contiguous() for each in (query, key))
    rotated = query.new_empty(query.shape), key.new_empty(key.shape)
    columns = _power_of_2(size // 2)
    rows = max(1, TILE_VALUES // (2 * columns))
    layout = query.stride(0), heads, key.stride(0), key.shape[1], direction, size // 2, rows, columns
    grid = (math.ceil(tokens * heads / rows),)  # there are never more key heads
    triton_loss.launch(rotation_kernel, grid, query, key, *rotated, cos.contiguous(), sin.contiguous(), tokens, *layout)
    return rotated


def _launch_by_row(kernel: object, gate: Tensor, *tensors: Tensor) -> None:
    tokens, width = gate.shape
    columns = min(_power_of_2(width), _MOST_COLUMNS)
    rows = TILE_VALUES // columns
    grid = math.ceil(tokens / rows), math.ceil(width / columns)
    triton_loss.launch(kernel, grid, *tensors, tokens, gate.stride(0), width, rows, columns)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output = gate.new_empty(gate.shape)
    _launch_by_row(swiglu_kernel, gate, gate, up, output)
    return output


def _swiglu_gradient(grad: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor) -> None:
    _launch_by_row(swiglu_gradient_kernel, gate, grad.contiguous(), gate, up, grad_gate, grad_up)


LAYER_KERNELS = LayerKernels(_rotate, _swiglu, _swiglu_gradient)

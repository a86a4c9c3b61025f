"""Triton kernels for cross-entropy and its gradient. Together they read each logit twice and write it once.

PyTorch's own kernels either round the log-probabilities to half precision, or pass fp32 copies between them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops.chunked_loss import RowKernels, Slice

TILE = {"ROWS": 1, "COLUMNS": 4096, "num_warps": 8}  # the logits that one Triton program handles
# These arguments differ from chunk to chunk, and specialising on them would compile many kernels.
_SIZES = ["count", "first_id", "real"]
_BY_ROW = ["targets", "normalisers", "factors"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_BY_ROW)
def statistics_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    count: tl.tensor,
    first_id: tl.tensor,
    real: tl.tensor,
    on_target: tl.tensor,
    uniform: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row = rows < count
    target = (tl.load(targets + rows, is_row, 0) - first_id).to(tl.int32)
    largest = tl.full([ROWS], -3e38, tl.float32)  # finite, so that a tile of padding gives no NaN
    total = tl.zeros([ROWS], tl.float32)
    expected = tl.zeros([ROWS], tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        # Mask at the aligned WIDTH rather than at `real`, so that Triton can vectorise the loads.
        values = tl.load(logits + rows[:, None] * WIDTH + columns, is_row[:, None] & (columns < WIDTH), 0)
        values = tl.where(columns < real, values.to(tl.float32), float("-inf"))
        wanted = tl.where(columns < real, uniform + tl.where(columns == target[:, None], on_target, 0.0), 0.0)
        expected += tl.sum(wanted * tl.where(wanted > 0, values, 0.0), 1)
        earlier = largest
        largest = tl.maximum(largest, tl.max(values, 1))
        total = total * tl.exp(earlier - largest) + tl.sum(tl.exp(values - largest[:, None]), 1)
    tl.store(results + rows, expected, is_row)
    tl.store(results + count + rows, largest + tl.log(total), is_row)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_BY_ROW)
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    normalisers: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    first_id: tl.tensor,
    real: tl.tensor,
    on_target: tl.tensor,
    uniform: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = rows < count
    places = logits + rows * WIDTH + columns
    is_logit = is_row & (columns < WIDTH)
    target = (tl.load(targets + rows, is_row, 0) - first_id).to(tl.int32)
    probabilities = tl.exp(tl.load(places, is_logit, 0).to(tl.float32) - tl.load(normalisers + rows, is_row, 0))
    wanted = uniform + tl.where(columns == target, on_target, 0.0)
    gradient = tl.where(columns < real, (probabilities - wanted) * tl.load(factors + rows, is_row, 0), 0.0)
    tl.store(places, gradient.to(logits.dtype.element_ty), is_logit)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
    kernel[grid](*arguments, **constants)


def _tile(logits: Tensor) -> dict[str, int]:
    assert logits.is_contiguous()
    width = logits.shape[1]
    return TILE | {"WIDTH": width, "COLUMNS": min(TILE["COLUMNS"], triton.next_power_of_2(width))}


def _statistics(logits: Tensor, targets: Tensor, part: Slice) -> Tensor:
    tile = _tile(logits)
    results = logits.new_empty(2, len(logits), dtype=torch.float32)
    grid = (triton.cdiv(len(logits), tile["ROWS"]),)
    launch(statistics_kernel, grid, logits, targets.contiguous(), results, len(logits), *part, **tile)
    return results


def _gradient(logits: Tensor, targets: Tensor, part: Slice, normaliser: Tensor, factors: Tensor) -> None:
    tile = _tile(logits)
    grid = triton.cdiv(len(logits), tile["ROWS"]), triton.cdiv(tile["WIDTH"], tile["COLUMNS"])
    by_row = (each.contiguous() for each in (targets, normaliser, factors))
    launch(gradient_kernel, grid, logits, *by_row, len(logits), *part, **tile)


def try_out(device: torch.device) -> None:
    """Launch a kernel on one row. This raises if Triton cannot build or load it."""
    logits = torch.zeros(1, 64, dtype=torch.float32, device=device)
    _statistics(logits, logits.new_zeros(1, dtype=torch.int64), Slice(0, 64, 1.0, 0.0))


ROW_KERNELS = RowKernels(_statistics, _gradient)

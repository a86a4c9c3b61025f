"""Cross-entropy that needs no fp32 copy of all the logits, and whose vocabulary may be split over ranks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class LossOptions(NamedTuple):
    vocab_size: int  # logits beyond the vocabulary are padding
    smoothing: float = 0.0  # label smoothing: the probability mass spread over the vocabulary
    group: Any = None  # the process group over which the vocabulary is sharded
    summed: bool = False  # whether to return the summed loss instead of per-token losses
    compiled: bool = False  # whether `torch.compile` may fuse the arithmetic


class Slice(NamedTuple):
    """This rank's shard of the vocabulary, and the label-smoothed target distribution."""

    first_id: int
    real: int  # number of logit columns that are not padding
    on_target: float  # the target token's extra probability: 1 - smoothing
    uniform: float  # every token's base probability: smoothing / vocab_size

    @staticmethod
    def of(width: int, options: LossOptions) -> "Slice":
        first_id = dist.get_rank(options.group) * width if options.group else 0
        real = min(width, max(0, options.vocab_size - first_id))
        return Slice(first_id, real, 1.0 - options.smoothing, options.smoothing / options.vocab_size)


class RowKernels(NamedTuple):
    """The two passes that cross-entropy makes over a matrix of logits. Both compute in fp32.

    `statistics(logits, targets, slice)` returns [2, rows]: the mean logit under the target distribution, and the
    log-sum-exp. `gradient(logits, targets, slice, normaliser, factors)` overwrites the logits with their
    gradient, multiplying each row by its entry in `factors`.
    """

    statistics: Callable[[Tensor, Tensor, Slice], Tensor]
    gradient: Callable[[Tensor, Tensor, Slice, Tensor, Tensor], None]


def plain_row_kernels(working_values: int) -> RowKernels:
    """Return kernels in plain PyTorch, which upcast about `working_values` logits to fp32 at a time."""
    return RowKernels(partial(_statistics, working_values), partial(_gradient, working_values))


def _target_columns(targets: Tensor, part: Slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in this rank's shard (0 if absent), and a mask of the targets in the shard."""
    columns = (targets - part.first_id).unsqueeze(1)
    is_local = (columns >= 0) & (columns < part.real)
    return columns * is_local, is_local


def _statistics(working_values: int, logits: Tensor, targets: Tensor, part: Slice) -> Tensor:
    columns, is_local = _target_columns(targets, part)
    real = logits[:, : part.real]
    expected = part.on_target * logits.gather(1, columns).float().masked_fill(~is_local, 0).squeeze(1)
    if part.uniform:
        expected += part.uniform * real.sum(1, dtype=torch.float32)
    pieces = real.split(max(1, working_values // logits.shape[1]))
    return torch.stack([expected, torch.cat([rows.float().logsumexp(1) for rows in pieces])])


def _gradient(
    working_values: int, logits: Tensor, targets: Tensor, part: Slice, normaliser: Tensor, factors: Tensor
) -> None:
    columns, is_local = _target_columns(targets, part)
    by_row = logits, columns, -part.on_target * is_local, normaliser[:, None], factors[:, None]
    count = max(1, working_values // logits.shape[1])
    for rows, column, at_target, shift, factor in zip(*(each.split(count) for each in by_row), strict=True):
        probabilities = rows.float().sub_(shift).exp_()
        if part.uniform:
            probabilities -= part.uniform
        rows.copy_(probabilities.scatter_add_(1, column, at_target).mul_(factor))
    logits[:, part.real :] = 0


@cache
def compiled_row_kernels() -> RowKernels:
    return RowKernels(torch.compile(_fused_statistics, dynamic=True), torch.compile(_fused_gradient, dynamic=True))


def _fused_statistics(logits: Tensor, targets: Tensor, part: Slice) -> Tensor:
    columns, is_local = _target_columns(targets, part)
    real = logits[:, : part.real].float()
    expected = part.on_target * logits.gather(1, columns).float().masked_fill(~is_local, 0).squeeze(1)
    return torch.stack([expected + part.uniform * real.sum(1), real.logsumexp(1)])


def _fused_gradient(logits: Tensor, targets: Tensor, part: Slice, normaliser: Tensor, factors: Tensor) -> None:
    columns = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    wanted = part.uniform + part.on_target * (columns == (targets - part.first_id).int()[:, None])
    gradient = ((logits.float() - normaliser[:, None]).exp() - wanted) * factors[:, None]
    logits.copy_(gradient.masked_fill(columns >= part.real, 0))


def losses_and_normaliser(statistics: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """All-gather `statistics`, and return each token's loss and its log-sum-exp over the whole vocabulary."""
    expected, normaliser = statistics
    if group and group.size() > 1:
        by_rank = statistics.new_empty(group.size(), *statistics.shape)
        dist.all_gather(list(by_rank), statistics, group=group)
        expected = by_rank[:, 0].sum(0)
        normaliser = by_rank[:, 1].logsumexp(0)
    return normaliser - expected, normaliser


class ChunkedCrossEntropy(torch.autograd.Function):
    """Per-token cross-entropy of precomputed logits, which are saved for backward without an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, options: LossOptions, kernels: RowKernels) -> Tensor:
        ctx.part = Slice.of(logits.shape[1], options)
        ctx.kernels = kernels
        losses, normaliser = losses_and_normaliser(kernels.statistics(logits, targets, ctx.part), options.group)
        ctx.save_for_backward(logits, targets, normaliser)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, targets, normaliser = ctx.saved_tensors
        result = logits.detach().clone()
        ctx.kernels.gradient(result, targets, ctx.part, normaliser, grad)
        return result, None, None, None

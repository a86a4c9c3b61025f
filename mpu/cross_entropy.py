"""Cross-entropy over logits whose vocabulary is split over the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpu.groups import get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size


def _rows_at_once(logits: Tensor) -> int:
    # The fp32 working copy should fit a CPU's cache; on a GPU it only needs to be bounded.
    return max(1, (1 << 17 if logits.is_cpu else 1 << 26) // logits.shape[1])


class _CrossEntropy(torch.autograd.Function):
    """Works in fp32 on a few rows at a time, and keeps the logits only in the dtype they came in."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, smoothing: float, vocabulary: int, overwrite: bool
    ) -> Tensor:
        ctx.overwrite = overwrite
        first = get_model_parallel_rank() * logits.shape[1]
        ctx.smoothing, ctx.uniform, ctx.real = smoothing, smoothing / vocabulary, max(0, vocabulary - first)
        columns = targets - first
        here = (columns >= 0) & (columns < logits.shape[1])
        columns = columns.masked_fill(~here, 0).unsqueeze(1)
        picked = logits.gather(1, columns).squeeze(1).float().masked_fill(~here, 0)
        if smoothing:
            picked = (1 - smoothing) * picked + ctx.uniform * logits[:, : ctx.real].sum(1, dtype=torch.float32)
        normaliser = torch.cat([rows.float().logsumexp(1) for rows in logits.split(_rows_at_once(logits))])
        if get_model_parallel_world_size() > 1:
            everyone = picked.new_empty(get_model_parallel_world_size(), 2, len(picked))
            dist.all_gather(list(everyone), torch.stack([picked, normaliser]), group=get_model_parallel_group())
            picked, normaliser = everyone[:, 0].sum(0), everyone[:, 1].logsumexp(0)
        ctx.save_for_backward(logits, normaliser, columns, here)
        return normaliser - picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, normaliser, columns, here = ctx.saved_tensors
        result, step = logits.detach() if ctx.overwrite else torch.empty_like(logits), _rows_at_once(logits)
        at_target = (ctx.smoothing - 1) * here.float().unsqueeze(1)
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            probabilities = logits[rows].to(torch.float32, copy=not ctx.overwrite).sub_(normaliser[rows, None]).exp_()
            if ctx.smoothing:
                probabilities[:, : ctx.real] -= ctx.uniform
            result[rows] = probabilities.scatter_add_(1, columns[rows], at_target[rows]).mul_(grad[rows, None])
        return result, None, None, None, None


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """The fp32 loss of each token."""
    return _CrossEntropy.apply(vocab_parallel_logits.flatten(0, -2), target.flatten(), 0.0, 1, False).view(target.shape)


def smoothed_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, vocabulary: int) -> Tensor:
    """For [tokens, this rank's rows]. The share `smoothing` of each target is spread over the `vocabulary`.

    The backward pass writes the gradient over the logits, which are a step's largest tensor.
    """
    return _CrossEntropy.apply(logits, targets, smoothing, vocabulary, True)

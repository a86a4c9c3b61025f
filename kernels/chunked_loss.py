"""Cross-entropy that needs no fp32 copy of all the logits, and whose vocabulary may be split over ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class LossOptions(NamedTuple):
    """What cross-entropy needs to know beside the logits and the targets."""

    vocab_size: int  # logits past it are padding, and must be -inf
    smoothing: float = 0.0  # the share of each target that is spread over the vocabulary
    group: Any = None  # the ranks that each hold an equal slice of the logits
    inplace: bool = False  # whether the backward pass may write the gradient over the logits


class ChunkedCrossEntropy(torch.autograd.Function):
    """Cross-entropy that works in fp32 on `chunk` rows at a time, and saves the logits in their own dtype."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, options: LossOptions, chunk: int) -> Tensor:
        vocab_size, smoothing, group, _ = options
        first_id = dist.get_rank(group) * logits.shape[1] if group else 0
        real = slice(max(0, vocab_size - first_id))  # the columns that are not padding
        columns = targets - first_id
        is_local = (columns >= 0) & (columns < logits.shape[1])
        columns = columns.masked_fill(~is_local, 0).unsqueeze(1)
        picked = logits.gather(1, columns).squeeze(1).float().masked_fill(~is_local, 0)
        if smoothing:
            picked = (1 - smoothing) * picked + smoothing / vocab_size * logits[:, real].sum(1, dtype=torch.float32)
        normaliser = torch.cat([rows.float().logsumexp(1) for rows in logits.split(chunk)])
        if group and group.size() > 1:
            by_rank = picked.new_empty(dist.get_world_size(group), 2, len(picked))
            dist.all_gather(list(by_rank), torch.stack([picked, normaliser]), group=group)
            picked = by_rank[:, 0].sum(0)
            normaliser = by_rank[:, 1].logsumexp(0)
        ctx.save_for_backward(logits, normaliser, columns, is_local)
        ctx.settings = options, chunk, real
        return normaliser - picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, normaliser, columns, is_local = ctx.saved_tensors
        (vocab_size, smoothing, _, inplace), chunk, real = ctx.settings
        result = logits.detach() if inplace else torch.empty_like(logits)
        at_target = (smoothing - 1) * is_local.float().unsqueeze(1)
        for start in range(0, len(logits), chunk):
            rows = slice(start, start + chunk)
            probabilities = logits[rows].to(torch.float32, copy=not inplace).sub_(normaliser[rows, None]).exp_()
            if smoothing:
                probabilities[:, real] -= smoothing / vocab_size
            result[rows] = probabilities.scatter_add_(1, columns[rows], at_target[rows]).mul_(grad[rows, None])
        return result, None, None, None

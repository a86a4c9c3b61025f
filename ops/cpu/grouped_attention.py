"""Training with grouped-query attention on short sequences, on a CPU.

The query heads that share a key head become rows of one matrix. That makes few, large products, where PyTorch's
fused kernel makes many small ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ops.packed_attention import SequenceInfo, additive_mask, attention_mask

LONGEST = 256  # beyond this the probabilities take much memory, and the fused kernel's skipping of masked keys pays


class GroupedAttention:
    """The backend for it. It has no dropout, and computes in fp32."""

    def __init__(self, sequences: Sequence[SequenceInfo], group: int) -> None:
        masks = (additive_mask(attention_mask([each], torch.device("cpu")))[0, 0] for each in sequences)
        self._masks = [mask.repeat_interleave(group, 0) for mask in masks]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        return _Attention.apply(query, key, value, self._masks, scale)


def _by_sequence(heads: Tensor, key_heads: int, masks: list[Tensor]) -> Sequence[Tensor]:
    """Turn [tokens, heads, size] into [key head, tokens * heads of its group, size] for each sequence."""
    group = heads.shape[1] // key_heads
    rows = heads.float().unflatten(1, (key_heads, group)).transpose(0, 1).flatten(1, 2)
    return rows.split([group * mask.shape[1] for mask in masks], 1)


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    """Undo `_by_sequence`."""
    group = like.shape[1] // len(parts[0])
    return torch.cat([part.unflatten(1, (-1, group)).transpose(0, 1) for part in parts]).flatten(1, 2).to(like.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], scale: float) -> Tensor:
        qkv = [_by_sequence(each, key.shape[1], masks) for each in (query, key, value)]
        outputs, kept = [], []
        for q, k, v, mask in zip(*qkv, masks, strict=True):
            probabilities = torch.baddbmm(mask, q, k.mT, alpha=scale).softmax(-1)
            outputs.append(probabilities.bmm(v))
            kept.append(probabilities.to(query.dtype))
        ctx.save_for_backward(query, key, value, *kept)
        ctx.settings = masks, scale
        return _joined(outputs, query)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        masks, scale = ctx.settings
        query, key, value, *kept = ctx.saved_tensors
        parts = [_by_sequence(each, key.shape[1], masks) for each in (query, key, value, grad)]
        grad_q, grad_k, grad_v = [], [], []
        for q, k, v, grad_output, probabilities in zip(*parts, map(Tensor.float, kept), strict=True):
            grad_scores = torch._softmax_backward_data(grad_output.bmm(v.mT), probabilities, -1, torch.float32)
            grad_q.append(torch.baddbmm(q, grad_scores, k, beta=0, alpha=scale))
            grad_k.append(torch.baddbmm(k, grad_scores.mT, q, beta=0, alpha=scale))
            grad_v.append(probabilities.mT.bmm(grad_output))
        return _joined(grad_q, query), _joined(grad_k, key), _joined(grad_v, value), None, None

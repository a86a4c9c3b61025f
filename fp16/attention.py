"""Scaled dot-product attention: PyTorch's fused kernel, made to serve half precision and dropout on a CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp16.dropout import draw_seed, keep_mask


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """As `scaled_dot_product_attention`, for a mask that needs no gradient."""
    if not query.is_cpu or (query.dtype in (torch.float32, torch.float64) and not dropout_p):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril_()
    if attn_mask is not None:
        attn_mask = additive(attn_mask) if attn_mask.dtype == torch.bool else attn_mask.float()
    return _CpuAttention.apply(query, key, value, attn_mask, dropout_p, scale or query.shape[-1] ** -0.5)


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -math.inf)


class _CpuAttention(torch.autograd.Function):
    """Works in fp32 and keeps only its inputs: the backward pass forms the probabilities and the mask again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.dropout, ctx.scale = dropout, scale
        q, k, v = query.float(), key.float(), value.float()
        if not dropout:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).to(query.dtype)
        ctx.seed = draw_seed()
        weights = _probabilities(q, k, mask, scale)
        keep, factor = keep_mask(weights.shape, dropout, ctx.seed)
        return (weights.mul_(keep) @ v).mul_(factor).to(query.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        q, k, v, wide = query.float(), key.float(), value.float(), grad.float()
        probabilities = weights = _probabilities(q, k, mask, ctx.scale)
        if ctx.dropout:
            keep, factor = keep_mask(weights.shape, ctx.dropout, ctx.seed)
            weights, wide = probabilities * keep, wide * factor
        for_scores = (wide @ v.mT).mul_(weights)
        for_scores.addcmul_(probabilities, for_scores.sum(-1, keepdim=True), value=-1)
        grads = (for_scores @ k).mul_(ctx.scale), (for_scores.mT @ q).mul_(ctx.scale), weights.mT @ wide
        return (*(each.to(grad.dtype) for each in grads), None, None, None)


def _probabilities(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    return (scores if mask is None else scores.add_(mask)).softmax(-1)

"""Scaled dot-product attention: PyTorch's fused kernel, made to serve half precision and dropout on a CPU."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp16.dropout import Masks, draw_seed
from mastercopy.device import without_cudnn_attention

_QUERIES_AT_ONCE = 128
_CUDNN_LENGTH_STEP = 128


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """As `scaled_dot_product_attention`, for [batch, heads, length, width] and a mask that needs no gradient."""
    if not query.is_cpu or (query.dtype in (torch.float32, torch.float64) and not dropout_p):
        return fused_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    if is_causal:  # no query sees the rest
        key, value = (each[:, :, : query.shape[2]] if each.shape[2] > query.shape[2] else each for each in (key, value))
    if attn_mask is not None:
        attn_mask = additive(attn_mask) if attn_mask.dtype == torch.bool else attn_mask.float()
    return _CpuAttention.apply(query, key, value, attn_mask, dropout_p, is_causal, scale or query.shape[-1] ** -0.5)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> Tensor:
    """PyTorch's `scaled_dot_product_attention`, which may choose cuDNN only for the batches that suit it.

    cuDNN builds a plan for each new shape, which takes up to a second, and on Blackwell it gives wrong results
    for a single query (pytorch#193893). It is the fastest for causal batches of a few recurring lengths.
    The choice rests on the batch alone, so a resumed run makes the same one.
    """
    length = query.shape[-2]
    suits_cudnn = is_causal and length == key.shape[-2] and length % _CUDNN_LENGTH_STEP == 0
    with nullcontext() if query.is_cpu or suits_cudnn else without_cudnn_attention():
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **more)


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -math.inf)


class _CpuAttention(torch.autograd.Function):
    """Works in fp32 and keeps only its inputs: the backward pass forms the probabilities and the mask again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale, ctx.causal, ctx.dropout = scale, causal, (p, draw_seed() if p else 0)
        if not p:
            wide = query.float(), key.float(), value.float()
            return F.scaled_dot_product_attention(*wide, mask, is_causal=causal, scale=scale).to(query.dtype)
        q, k, v, masks = query.float() * scale, key.float(), value.float(), Masks(*ctx.dropout)
        output = query.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)  # as the caller wants it
        for rows, seen, weights in _probabilities(q, k, mask, causal):
            output[:, :, rows] = (weights.mul_(masks.keep(weights.shape)) @ v[:, :, seen]).mul_(masks.factor)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        q, k, v, masks = query.float() * ctx.scale, key.float(), value.float(), Masks(*ctx.dropout)
        wide, for_q = grad.float() * masks.factor, torch.empty_like(q)
        for_k = for_v = None
        for rows, seen, probabilities in _probabilities(q, k, mask, ctx.causal):
            keep = masks.keep(probabilities.shape) if ctx.dropout[0] else 1
            for_weights = (wide[:, :, rows] @ v[:, :, seen].mT).mul_(keep)
            for_scores = torch.ops.aten._softmax_backward_data(for_weights, probabilities, -1, torch.float32)
            torch.mul(for_scores @ k[:, :, seen], ctx.scale, out=for_q[:, :, rows])
            for_k = _accumulated(for_k, for_scores.mT @ q[:, :, rows])
            for_v = _accumulated(for_v, probabilities.mul_(keep).mT @ wide[:, :, rows])
        return for_q, for_k, for_v, None, None, None, None


def _accumulated(earlier: Tensor | None, part: Tensor) -> Tensor:
    """Later queries see at least the keys that earlier ones do."""
    if earlier is not None:
        part[:, :, : earlier.shape[2]].add_(earlier)
    return part


def _probabilities(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For a few queries at a time, so that they stay in the cache, and only over the keys that those can see."""
    some_see_nothing = mask is not None and bool(mask.amax(-1).isneginf().any())  # as under left padding
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        seen = slice(rows.stop if causal else None)
        scores = query[:, :, rows] @ key[:, :, seen].mT
        if causal:
            diagonal = scores[..., start:]
            diagonal.add_(_future()[: diagonal.shape[2], : diagonal.shape[3]])
        if mask is not None:
            scores.add_(mask.expand(*query.shape[:3], key.shape[2])[:, :, rows, seen])
        yield rows, seen, torch.ops.aten._safe_softmax(scores, -1) if some_see_nothing else scores.softmax(-1)


@cache
def _future() -> Tensor:
    return torch.full((_QUERIES_AT_ONCE, _QUERIES_AT_ONCE), -math.inf, device="cpu").triu_(1)

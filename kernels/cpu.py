"""Dropout and attention for a CPU.

NumPy draws masks many times faster than PyTorch, whose fused CPU attention has no dropout and is slow in fp16.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_QUERY_CHUNK = 128
_LEVELS = 1 << 16


def draw_seed() -> int:
    """Draw a seed from PyTorch's generator, so that saving or forking that generator covers the masks too."""
    return int(torch.randint(1 << 62, ()))


class Masks:
    """A stream of dropout masks that can be drawn again from its seed. Multiplying by `factor` restores the mean."""

    def __init__(self, probability: float, seed: int) -> None:
        self._threshold = min(round(probability * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(seed)
        self.factor = _LEVELS / (_LEVELS - self._threshold)

    def draw(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the next mask, which is 1 where a value is kept and 0 where it is dropped."""
        count = math.prod(shape)
        draws = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(shape).to(dtype)


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    """Compute attention in fp32 over [batch, heads, length, head_dim]. The mask gets no gradient."""
    if causal and key.shape[2] > query.shape[2]:  # no query sees the later keys
        key, value = (each[:, :, : query.shape[2]] for each in (key, value))
    if mask is not None:
        mask = additive_mask(mask) if mask.dtype == torch.bool else mask.float()
    return _Attention.apply(query, key, value, mask, dropout, causal, scale)


def additive_mask(visible: Tensor) -> Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 where it is true, and -inf elsewhere."""
    return torch.where(visible, 0.0, -math.inf)


class _Attention(torch.autograd.Function):
    """Attention that saves only its inputs. The backward pass recomputes the probabilities and the dropout masks."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float
    ) -> Tensor:
        seed = draw_seed() if p else 0
        ctx.save_for_backward(query, key, value, mask)
        ctx.settings = p, seed, causal, scale
        q, k, v = (each.float() for each in (query, key, value))
        if not p:
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).to(query.dtype)
        masks = Masks(p, seed)
        output = query.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)  # the caller's layout
        for queries, keys, weights in _probabilities(q * scale, k, mask, causal):
            output[:, :, queries] = (weights.mul_(masks.draw(weights.shape)) @ v[:, :, keys]).mul_(masks.factor)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask = ctx.saved_tensors
        p, seed, causal, scale = ctx.settings
        q, k, v = (each.float() for each in inputs)
        q = q * scale
        masks = Masks(p, seed)
        grad = grad.float() * masks.factor
        grad_q = torch.empty_like(q)
        grad_k = grad_v = None
        for queries, keys, probabilities in _probabilities(q, k, mask, causal):
            keep = masks.draw(probabilities.shape) if p else 1
            grad_weights = (grad[:, :, queries] @ v[:, :, keys].mT).mul_(keep)
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, probabilities, -1, torch.float32)
            torch.mul(grad_scores @ k[:, :, keys], scale, out=grad_q[:, :, queries])
            grad_k = _add_earlier(grad_scores.mT @ q[:, :, queries], grad_k)
            grad_v = _add_earlier(probabilities.mul_(keep).mT @ grad[:, :, queries], grad_v)
        return grad_q, grad_k, grad_v, None, None, None, None


def _add_earlier(grad: Tensor, earlier: Tensor | None) -> Tensor:
    """Add the gradient from earlier queries, which see no more keys than later ones, to `grad` in place."""
    if earlier is not None:
        grad[:, :, : earlier.shape[2]].add_(earlier)
    return grad


def _probabilities(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each chunk of queries, the keys that it can see, and its probabilities. A chunk fits in the cache."""
    some_see_nothing = mask is not None and bool(mask.amax(-1).isneginf().any())  # as under left padding
    for start in range(0, q.shape[2], _QUERY_CHUNK):
        queries = slice(start, start + _QUERY_CHUNK)
        keys = slice(queries.stop if causal else None)
        scores = q[:, :, queries] @ k[:, :, keys].mT
        if causal:
            diagonal = scores[..., start:]
            diagonal.add_(_causal_mask()[: diagonal.shape[2], : diagonal.shape[3]])
        if mask is not None:
            scores.add_(mask.expand(*q.shape[:3], k.shape[2])[:, :, queries, keys])
        yield queries, keys, torch.ops.aten._safe_softmax(scores, -1) if some_see_nothing else scores.softmax(-1)


@cache
def _causal_mask() -> Tensor:
    return torch.full((_QUERY_CHUNK, _QUERY_CHUNK), -math.inf, device="cpu").triu_(1)

"""Attention for a CPU, where PyTorch's fused kernel has no dropout and is slow in fp16.

The work is cut into tiles that fit in the cache: a chunk of queries, and the keys that they see.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.cpu.elementwise import Masks, draw_seed
from ops.cpu.onednn import Products
from ops.packed_attention import SequenceInfo, additive_mask, attention_mask, repeat_heads

QUERY_CHUNK = 128
# Longer sequences recompute attention probabilities in backward: saving them would add 25% to the activations.
_LONGEST_KEPT = 256


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None = None  # added to the scores
    is_causal: bool = False  # whether to mask causally, with the diagonal starting at the tile's first query
    has_blind_queries: bool = False  # whether any query sees no key, as under left padding


def _chunks(length: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + QUERY_CHUNK, length)) for start in range(0, length, QUERY_CHUNK))


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    """Compute attention in fp32 over [batch, heads, length, head_dim]. The mask gets no gradient."""
    if mask is not None:
        mask = additive_mask(mask) if mask.dtype == torch.bool else mask.float()
    if not (dropout or needs_gradient(query, key, value)):
        q, k, v = (each.float() for each in (query, key, value))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).to(query.dtype)
    is_blind = mask is not None and bool(mask.amax(-1).isneginf().any())
    tiles = []
    for start, stop in _chunks(query.shape[2]):
        keys = slice(0, min(stop, key.shape[2]) if causal else key.shape[2])
        part = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])[:, :, start:stop, keys]
        tiles.append(_Tile(slice(start, stop), keys, part, causal, is_blind))
    return _Attention.apply([tiles], nullcontext, dropout, scale, needs_gradient(query, key, value), query, key, value)


class TiledAttention:
    """The backend that runs a packed batch tile by tile, and so does no work on padding."""

    def __init__(self, sequences: Sequence[SequenceInfo], products: Products = nullcontext) -> None:
        self._products = products
        self._tiles: list[list[_Tile]] = []
        first = 0
        for sequence in sequences:
            mask = None if sequence.is_causal else additive_mask(attention_mask([sequence], torch.device("cpu")))[0, 0]
            self._tiles.append([])
            for start, stop in _chunks(sequence.length):
                visible = max(stop, sequence.sep)
                part = None if mask is None or stop <= sequence.sep else mask[start:stop, :visible]
                tile = _Tile(slice(first + start, first + stop), slice(first, first + visible), part, mask is None)
                self._tiles[-1].append(tile)
            first += sequence.length

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        qkv = [repeat_heads(each, query.shape[1]).transpose(0, 1) for each in (query, key, value)]
        with self._products():
            output = _Attention.apply(self._tiles, self._products, dropout, scale, needs_gradient(*qkv), *qkv)
        return output.transpose(0, 1)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Attention(torch.autograd.Function):
    """Attention over [..., heads, tokens, head_dim], given the tiles of each sequence."""

    @staticmethod
    def forward(
        ctx: Any, tiles: list[list[_Tile]], products: Products, p: float, scale: float, saves: bool, *qkv: Tensor
    ) -> Tensor:
        query, key, value = qkv
        q, k, v = query.float() * scale, key.float(), value.float()
        output = _by_token(query, value.shape[-1])
        seeds = [draw_seed() if p else 0 for _ in tiles]
        kept = []
        for sequence, seed in zip(tiles, seeds, strict=True):
            masks = Masks(p, seed)
            for tile in sequence:
                weights = probabilities = _probabilities(q, k, tile)
                keep = masks.draw(weights.shape) if p else None
                if saves and _is_short(sequence):
                    kept += [probabilities.to(query.dtype), keep]
                if keep is not None:
                    weights = keep.float().mul_(probabilities)
                torch.mul(weights @ v[..., tile.keys, :], masks.factor, out=output[..., tile.queries, :])
        ctx.save_for_backward(query, key, value, *kept)
        ctx.settings = tiles, seeds, p, scale
        ctx.products = products
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.products():
            return None, None, None, None, None, *_Attention._gradients(ctx, grad)

    @staticmethod
    def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tiles, seeds, p, scale = ctx.settings
        saved = iter(ctx.saved_tensors)
        q, k, v, grad = (each.float() for each in (next(saved), next(saved), next(saved), grad))
        scaled_q = q if all(map(_is_short, tiles)) else q * scale
        grad_q = _by_token(q, q.shape[-1])
        grad_k, grad_v = (_by_token(each, each.shape[-1]).zero_() for each in (k, v))
        for sequence, seed in zip(tiles, seeds, strict=True):
            masks = Masks(p, seed)
            for tile in sequence:
                if _is_short(sequence):
                    probabilities, keep = next(saved).float(), next(saved)
                else:
                    probabilities = _probabilities(scaled_q, k, tile)
                    keep = masks.draw(probabilities.shape) if p else None
                queries, keys = (..., tile.queries, slice(None)), (..., tile.keys, slice(None))
                weights = probabilities
                grad_weights = grad[queries] @ v[keys].mT
                if keep is not None:
                    weights = keep.float()
                    grad_weights *= weights
                    weights *= probabilities
                grad_scores = torch._softmax_backward_data(grad_weights, probabilities, -1, torch.float32)
                torch.mul(grad_scores @ k[keys], scale * masks.factor, out=grad_q[queries])
                grad_k[keys].add_(grad_scores.mT @ q[queries], alpha=scale * masks.factor)
                grad_v[keys].add_(weights.mT @ grad[queries], alpha=masks.factor)
        return grad_q, grad_k, grad_v


def _is_short(sequence: list[_Tile]) -> bool:
    return all(tile.keys.stop - tile.keys.start <= _LONGEST_KEPT for tile in sequence)


def _by_token(like: Tensor, size: int) -> Tensor:
    """Allocate [..., heads, tokens, size] in token-major memory order, so that callers need not copy it."""
    *batch, heads, tokens, _ = like.shape
    return like.new_empty(*batch, tokens, heads, size).transpose(-3, -2)


def _probabilities(q: Tensor, k: Tensor, tile: _Tile) -> Tensor:
    scores = q[..., tile.queries, :] @ k[..., tile.keys, :].mT
    if tile.is_causal:
        diagonal = scores[..., tile.queries.start - tile.keys.start :]
        diagonal.add_(_causal_mask(QUERY_CHUNK)[: diagonal.shape[-2], : diagonal.shape[-1]])
    if tile.mask is not None:
        scores.add_(tile.mask)
    return torch.ops.aten._safe_softmax(scores, -1) if tile.has_blind_queries else scores.softmax(-1)


@cache
def _causal_mask(size: int) -> Tensor:
    return torch.full((size, size), -math.inf, device="cpu").triu_(1)

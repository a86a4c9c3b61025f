"""Training grouped-query attention on a CPU: short sequences, in fp32 and without dropout.

Sequences of like length are padded into a stack, and the query heads that share a key head become one matrix.
That makes a few large products, where PyTorch's fused kernel makes many small ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ops.cpu.onednn import Products
from ops.packed_attention import SequenceInfo, additive_mask, attention_mask

LONGEST_GROUPED = 256  # beyond this PyTorch's kernel wins: it skips masked keys and saves less
# A stack's lengths differ by less than this. oneDNN builds three kernels for each stack, and all must fit its cache.
_LENGTH_STEP = 32


class GroupedAttention:
    def __init__(self, sequences: Sequence[SequenceInfo], heads: int, key_heads: int, products: Products) -> None:
        self.products = products
        self.masks: list[Tensor] = []  # for each stack, [sequences, 1, query, key]
        lengths = torch.tensor([each.length for each in sequences], device="cpu")
        starts = lengths.cumsum(0) - lengths
        classes = (lengths - 1) // _LENGTH_STEP
        stacks = []
        for members in (classes.eq(each).nonzero().squeeze(1) for each in classes.unique()):
            mask = attention_mask([sequences[each] for each in members.tolist()], lengths.device)
            positions = torch.arange(mask.shape[-1], device="cpu")
            stacks.append(torch.where(positions < lengths[members, None], starts[members, None] + positions, -1))
            self.masks.append(additive_mask(mask))
        self.queries = _Layout(stacks, heads, key_heads)
        self.keys = _Layout(stacks, key_heads, key_heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        return _Grouped.apply(query, key, value, self, scale)


class _Layout:
    """Moves [tokens, heads, size] into the stacks, which follow each other in one matrix of [rows, size], and back."""

    def __init__(self, stacks: list[Tensor], heads: int, key_heads: int) -> None:
        """Each of `stacks` is [sequences, padded length], and holds the tokens' indices, with -1 for padding."""
        self._heads = heads
        self._sizes = [each.numel() * heads for each in stacks]
        self._counts = [len(each) * key_heads for each in stacks]
        head = torch.arange(heads, device="cpu")[:, None]
        sources = torch.cat([(each[:, None] * heads + head).flatten() for each in stacks])
        self._padding = sources.lt(0).nonzero().squeeze(1)
        self._places = sources.argsort()[len(self._padding) :]
        self._sources = sources.clamp(min=0)

    def stack(self, heads: Tensor) -> Tensor:
        return heads.flatten(0, 1).index_select(0, self._sources).index_fill_(0, self._padding, 0)

    def matrices(self, rows: Tensor) -> list[Tensor]:
        """View each stack in fp32, as [sequences * key heads, heads of a group * padded length, size]."""
        parts = rows.float().split(self._sizes)
        return [part.view(count, -1, rows.shape[1]) for part, count in zip(parts, self._counts, strict=True)]

    def unstack(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return rows.index_select(0, self._places).unflatten(0, (-1, self._heads)).to(dtype)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: GroupedAttention, scale: float) -> Tensor:
        queries, keys = plan.queries, plan.keys
        query, key, value = queries.stack(query), keys.stack(key), keys.stack(value)
        output = torch.empty_like(query, dtype=torch.float32)
        stacks = *map(queries.matrices, (query, output)), *map(keys.matrices, (key, value))
        kept = []
        with plan.products():
            for q, out, k, v, mask in zip(*stacks, plan.masks, strict=True):
                scores = q.bmm(k.mT)
                by_head = scores.view(len(mask), -1, *mask.shape[2:])
                torch.add(mask, by_head, alpha=scale, out=by_head)
                probabilities = scores.softmax(-1)
                torch.bmm(probabilities, v, out=out)
                kept.append(probabilities.to(query.dtype))
        ctx.save_for_backward(query, key, value, *kept)
        ctx.settings = plan, scale
        return queries.unstack(output, query.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, scale = ctx.settings
        queries, keys = plan.queries, plan.keys
        query, key, value, *kept = ctx.saved_tensors
        grad_query, grad_key, grad_value = (torch.empty_like(each, dtype=torch.float32) for each in (query, key, value))
        by_query = map(queries.matrices, (query, grad_query, queries.stack(grad)))
        by_key = map(keys.matrices, (key, grad_key, value, grad_value))
        with plan.products():
            for q, grad_q, grad_out, k, grad_k, v, grad_v, probabilities in zip(*by_query, *by_key, kept, strict=True):
                probabilities = probabilities.float()
                grad_scores = torch._softmax_backward_data(grad_out.bmm(v.mT), probabilities, -1, torch.float32)
                grad_scores *= scale
                torch.bmm(grad_scores, k, out=grad_q)
                torch.bmm(grad_scores.mT, q, out=grad_k)
                torch.bmm(probabilities.mT, grad_out, out=grad_v)
        grad_key, grad_value = keys.unstack(grad_key, grad.dtype), keys.unstack(grad_value, grad.dtype)
        return queries.unstack(grad_query, grad.dtype), grad_key, grad_value, None, None

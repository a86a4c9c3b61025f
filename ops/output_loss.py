"""The output layer and cross-entropy as one operation, which forms the logits for a chunk of tokens at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.chunked_loss import LossOptions, RowKernels, Slice, losses_and_normaliser
from ops.widened import cast

# Up to this many tokens form one chunk: their logits cost less than reading the table again.
_FEW_TOKENS = 64
# Before the loss scale is known, the logits' gradients are this much larger, so that small ones survive in fp16.
_EARLY_SCALE = 2.0**15


class TiedGradient:
    """A link between one pass's look-up in a table and the loss that uses the table as its output layer.

    The loss leaves its gradient here, in fp32, and the look-up adds its rows to that.
    Autograd would fill a second gradient as large as the table with zeros, and add the two.
    """

    is_awaited = False  # whether a `TiedEmbedding` will take the gradient
    gradient: Tensor | None = None


class LossPlan(NamedTuple):
    """What one call of the output loss computes, and how its device does so."""

    options: LossOptions
    tie: TiedGradient | None
    rows: RowKernels
    chunk_logits: int  # the most logits at a time
    dtype: torch.dtype = torch.float32  # the dtype of the products' operands, and of the logits
    alignment: int = 1  # the table is padded to a multiple of this many rows
    rounds_products: bool = False  # a CPU cannot multiply half operands straight into fp32


class TiedEmbedding(torch.autograd.Function):
    """A table look-up whose backward pass follows the loss's, and completes a `TiedGradient`."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, tie: TiedGradient) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.tie = tie
        ctx.shape = weight.shape
        tie.is_awaited = True
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        total = ctx.tie.gradient
        ctx.tie.gradient = None
        if total is None:
            total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        total.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]).float())
        return None, total.to(grad.dtype), None


def _hand_over(ctx: Any, grad_hidden: Tensor | None, grad_weight: Tensor | None) -> tuple[Tensor | None, ...]:
    """Return a loss's gradients to autograd. A tied look-up gets the weight's gradient instead."""
    if (tie := ctx.plan.tie) is not None and tie.is_awaited:
        tie.gradient = grad_weight
        grad_weight = None
    return cast(grad_hidden, ctx.dtype), cast(grad_weight, ctx.dtype), None, None


class _Chunks:
    """One pass over the chunks of tokens, with the fp32 gradients that it has summed so far."""

    def __init__(self, hidden: Tensor, weight: Tensor, plan: LossPlan, needs_grad: tuple[bool, ...]) -> None:
        self._plan = plan
        self._hidden = hidden.to(plan.dtype)
        self._table = cast(weight, hidden.dtype, plan.dtype)
        self._words = len(weight)
        if padding := -len(weight) % plan.alignment:
            self._table = F.pad(self._table, (0, 0, 0, padding))
        self._grads = [
            each.new_empty(each.shape, dtype=torch.float32) if is_needed else None
            for each, is_needed in zip((self._hidden, self._table), needs_grad, strict=True)
        ]

    def logits(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's tokens and their logits. All chunks use the same memory."""
        tokens = len(self._hidden)
        count = 1 if tokens <= _FEW_TOKENS else max(2, -(-tokens * len(self._table) // self._plan.chunk_logits))
        size = max(1, -(-tokens // count))
        buffer = self._table.new_empty(size, len(self._table))
        for start in range(0, max(1, tokens), size):
            hidden = self._hidden[start : start + size]
            yield slice(start, start + size), torch.mm(hidden, self._table.T, out=buffer[: len(hidden)])

    def add_gradients(self, rows: slice, grad_logits: Tensor) -> None:
        grad_hidden, grad_table = self._grads
        if grad_hidden is not None:
            self._add_product(grad_hidden[rows], grad_logits, self._table, 0)
        if grad_table is not None:
            self._add_product(grad_table, grad_logits.T, self._hidden[rows], int(rows.start > 0))

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
        """Set an fp32 `total` to `beta * total + left @ right`."""
        if self._plan.rounds_products:
            (total.add_ if beta else total.copy_)(left @ right)
        elif left.dtype == torch.float32:
            torch.addmm(total, left, right, beta=beta, out=total)
        else:
            torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        grad_hidden, grad_table = self._grads
        is_padded = len(self._table) > self._words
        return grad_hidden, grad_table[: self._words] if grad_table is not None and is_padded else grad_table


class SummedLoss(torch.autograd.Function):
    """The sum of the tokens' losses. Its gradients are formed with it, so the logits are computed only once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, plan: LossPlan) -> Tensor:
        part = Slice.of(len(weight), plan.options)
        chunks = _Chunks(hidden, weight, plan, ctx.needs_input_grad[:2])
        factors = hidden.new_full([len(hidden)], _EARLY_SCALE, dtype=torch.float32)
        by_chunk = []
        for rows, logits in chunks.logits():
            statistics = plan.rows.statistics(logits, targets[rows], part)
            losses, normaliser = losses_and_normaliser(statistics, plan.options.group)
            by_chunk.append(losses)
            plan.rows.gradient(logits, targets[rows], part, normaliser, factors[rows])
            chunks.add_gradients(rows, logits)
        ctx.save_for_backward(*chunks.gradients())
        ctx.dtype = hidden.dtype
        ctx.plan = plan
        return torch.cat(by_chunk).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad / _EARLY_SCALE
        return _hand_over(ctx, *(None if each is None else each.mul_(factor) for each in ctx.saved_tensors))


class TokenLosses(torch.autograd.Function):
    """Each token's loss. Only the backward pass knows their factors, so it recomputes the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, plan: LossPlan) -> Tensor:
        ctx.part = Slice.of(len(weight), plan.options)
        ctx.dtype = hidden.dtype
        ctx.plan = plan
        chunks = _Chunks(hidden, weight, plan, needs_grad=(False, False))
        statistics = [plan.rows.statistics(logits, targets[rows], ctx.part) for rows, logits in chunks.logits()]
        losses, normaliser = losses_and_normaliser(torch.cat(statistics, 1), plan.options.group)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        chunks = _Chunks(hidden, weight, ctx.plan, ctx.needs_input_grad[:2])
        for rows, logits in chunks.logits():
            ctx.plan.rows.gradient(logits, targets[rows], ctx.part, normaliser[rows], grad[rows])
            chunks.add_gradients(rows, logits)
        return _hand_over(ctx, *chunks.gradients())

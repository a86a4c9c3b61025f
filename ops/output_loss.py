"""The output layer and cross-entropy as one operation, which forms the logits for a chunk of tokens at a time."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.chunked_loss import LossOptions, RowKernels, Slice, losses_and_normaliser
from ops.cpu.onednn import Products
from ops.widened import cast

# Up to this many tokens are not chunked: holding their logits is cheaper than rereading the output weights.
_FEW_TOKENS = 64
# Scales logit gradients computed in the forward pass, before the loss scale is known, to avoid fp16 underflow.
_EARLY_SCALE = 2.0**15


class TiedGradient:
    """Lets an embedding look-up and the tied output layer share one gradient buffer in a backward pass.

    The loss stores its fp32 weight gradient here, and the look-up adds its own rows in place.
    Plain autograd would allocate a second table-sized gradient, mostly zeros, and add the two.
    """

    is_awaited = False  # whether a `TiedEmbedding` will take the gradient
    gradient: Tensor | None = None


class LossPlan(NamedTuple):
    """The settings for one output-loss call: the loss options, and the device's kernels and chunk size."""

    options: LossOptions
    tie: TiedGradient | None
    rows: RowKernels
    chunk_logits: int  # the maximum number of logits in one chunk
    dtype: torch.dtype = torch.float32  # the dtype of the matmul operands and the logits
    alignment: int = 1  # the output weight is padded to a multiple of this many rows
    rounds_products: bool = False  # round each matmul to half: a CPU has no half matmul with fp32 output
    products: Products = nullcontext


class TiedEmbedding(torch.autograd.Function):
    """An embedding look-up whose backward pass adds to the gradient that the loss left in a `TiedGradient`."""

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
    """Return the loss's gradients to autograd. With tied embeddings, put the weight's in the `TiedGradient`."""
    if (tie := ctx.plan.tie) is not None and tie.is_awaited:
        tie.gradient = grad_weight
        grad_weight = None
    return cast(grad_hidden, ctx.dtype), cast(grad_weight, ctx.dtype), None, None


class _Chunks:
    """Computes logits one chunk of tokens at a time, and accumulates their gradients in fp32."""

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
            with self._plan.products():
                logits = torch.mm(hidden, self._table.T, out=buffer[: len(hidden)])
            yield slice(start, start + size), logits

    def add_gradients(self, rows: slice, grad_logits: Tensor) -> None:
        grad_hidden, grad_table = self._grads
        if grad_hidden is not None and self._plan.products is not nullcontext:
            with self._plan.products():  # oneDNN is a fifth faster with the long side on the left
                grad_hidden[rows] = (self._table.T @ grad_logits.T).T
        elif grad_hidden is not None:
            self._add_product(grad_hidden[rows], grad_logits, self._table, 0)
        if grad_table is not None:
            self._add_product(grad_table, grad_logits.T, self._hidden[rows], int(rows.start > 0))

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
        """Set an fp32 `total` to `beta * total + left @ right`."""
        if self._plan.rounds_products:
            (total.add_ if beta else total.copy_)(left @ right)
        elif left.dtype == torch.float32:
            with self._plan.products():
                torch.addmm(total, left, right, beta=beta, out=total)
        else:
            torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        grad_hidden, grad_table = self._grads
        is_padded = len(self._table) > self._words
        return grad_hidden, grad_table[: self._words] if grad_table is not None and is_padded else grad_table


class SummedLoss(torch.autograd.Function):
    """The summed cross-entropy. The forward pass also computes the gradients, so logits are never recomputed."""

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
    """Per-token cross-entropy. The backward pass recomputes the logits, since only it knows each token's weight."""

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

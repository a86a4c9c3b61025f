"""Sparing a packed encoder's classifier the products whose results nothing reads."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from data_utils.batching import PackedBatch
from ops import dispatch
from ops.override import KernelOverride


class ScoredRowsOnly(KernelOverride):
    """A mode in which the linear layers after the last attention compute only the scored rows, and leave others zero.

    Only attention joins the rows of a packed batch, so no later result depends on the others.
    The model must get this object as its attention backend, which counts the calls.
    """

    def __init__(self, batch: PackedBatch, attention_calls: int | None) -> None:
        """With `attention_calls` of None, every row is computed."""
        super().__init__(draws_masks=True)
        self._replacements[F.linear] = self._linear
        self._batch = batch
        self._backend = dispatch.PackedAttention(batch.sequences)
        self._last_call = attention_calls
        self.calls = 0

    def attend(self, *arguments: Any) -> Tensor:
        self.calls += 1
        return self._backend.attend(*arguments)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.calls != self._last_call or len(input) != len(self._batch.tokens):
            return dispatch.linear(input, weight, bias)
        scored = self._batch.scored
        output = dispatch.linear(input.index_select(0, scored), weight, bias)
        return output.new_zeros(len(input), *output.shape[1:]).index_copy(0, scored, output)

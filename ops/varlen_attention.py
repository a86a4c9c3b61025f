"""Variable-length FlashAttention over a packed batch. Supports dropout and every `SequenceInfo` mask.

The kernel takes segments of queries, each with a segment of keys, and one kind of mask for all: none, or a causal one
whose diagonal ends at the bottom right. Two calls cover our masks. In the first, each prefix attends to itself.
In the second, the rest of each sequence and each further branch attend causally to all that precedes them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mastercopy.runtime.device import to_device
from ops.packed_attention import SequenceInfo, select_tokens


class _Segment(NamedTuple):
    """A run of queries that attend to each other and to `context`. Both ranges are token indices in the batch."""

    queries: range
    context: range = range(0)


def _segments(sequences: Sequence[SequenceInfo]) -> tuple[list[_Segment], list[_Segment]]:
    """Split a batch into bidirectional segments and causal segments. Each token is a query in exactly one."""
    prefixes, causal = [], []
    are_causal = all(sequence.sep <= 1 for sequence in sequences)  # a prefix of one token sees only itself
    start = 0
    for length, sep, branches in sequences:
        prefix = range(start, start + (0 if are_causal else sep))
        prefixes.append(_Segment(prefix))
        ends = [start + end for end in (*branches[1:], length)]
        causal.append(_Segment(range(prefix.stop, ends[0]), prefix))  # branch 1 joins the shared context
        causal += [_Segment(range(*branch), range(start, start + branches[0])) for branch in pairwise(ends)]
        start += length
    return [each for each in prefixes if each.queries], [each for each in causal if each.queries]


def _indices(ranges: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(each.start, each.stop) for each in ranges])


def _selection(indices: np.ndarray, tokens: int, device: torch.device) -> Tensor | None:
    """Return the indices on the device, or None if they select every token in order."""
    return None if np.array_equal(indices, np.arange(tokens)) else to_device(torch.from_numpy(indices), device)


class _Call:
    """One launch of the kernel, over segments with the same kind of mask."""

    def __init__(self, segments: Sequence[_Segment], is_causal: bool, tokens: int, device: torch.device) -> None:
        self._is_causal = is_causal
        self.query_indices = _indices([each.queries for each in segments])
        key_indices = _indices([part for each in segments for part in (each.context, each.queries)])
        self._repeats_keys = len(key_indices) > 2 * tokens  # a context is copied for each of its branches
        self._queries = _selection(self.query_indices, tokens, device)
        self._keys = _selection(key_indices, tokens, device)
        query_lengths = [len(each.queries) for each in segments]
        key_lengths = [len(each.context) + len(each.queries) for each in segments]
        borders = [[0, *accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        self._borders = to_device(torch.tensor(borders, dtype=torch.int32), device).unbind()
        self._longest = max(query_lengths), max(key_lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        if self._repeats_keys and torch.is_grad_enabled():
            # Recompute the repeated keys and values in backward instead of saving them. Their gradients sum in fp32.
            return checkpoint(self._launch, query, key, value, dropout, scale, torch.float32, use_reentrant=False)
        return self._launch(query, key, value, dropout, scale, key.dtype)

    def _launch(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float, copy_dtype: torch.dtype
    ) -> Tensor:
        key, value = (select_tokens(each.to(copy_dtype), self._keys).to(each.dtype) for each in (key, value))
        qkv = select_tokens(query, self._queries), key, value
        # PyTorch's public `varlen_attn` calls this operator too, but offers no dropout.
        kernel = torch.ops.aten._flash_attention_forward
        return kernel(*qkv, *self._borders, *self._longest, dropout, self._is_causal, False, scale=scale)[0]


class VarlenAttention:
    """The backend that runs FlashAttention over sequences of different lengths. It takes only half precision."""

    def __init__(self, sequences: Sequence[SequenceInfo], device: torch.device) -> None:
        tokens = sum(sequence.length for sequence in sequences)
        kinds = zip(_segments(sequences), (False, True), strict=True)
        self._calls = [_Call(segments, is_causal, tokens, device) for segments, is_causal in kinds if segments]
        computed_order = np.concatenate([call.query_indices for call in self._calls])
        self._batch_order = _selection(computed_order.argsort(kind="stable"), tokens, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        outputs = [call.attend(query, key, value, dropout, scale) for call in self._calls]
        return select_tokens(torch.cat(outputs) if len(outputs) > 1 else outputs[0], self._batch_order)

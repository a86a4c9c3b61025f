"""Masks and two attention backends for packed batches. Only attention needs the sequence boundaries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mastercopy.runtime.device import to_device

Kernel = Callable[..., Tensor]  # attention over a rectangular batch, with the arguments of `dispatch.attention`


class SequenceInfo(NamedTuple):
    """One sequence's length and attention pattern: causal, except that all tokens see the first `sep` tokens.

    Alternative endings start at `branches`. Each sees the tokens before the first ending, and no other ending.
    """

    length: int
    sep: int = 0
    branches: tuple[int, ...] = ()

    @property
    def is_causal(self) -> bool:
        return self.sep <= 1 and not self.branches


def attention_mask(sequences: Sequence[SequenceInfo], device: torch.device) -> Tensor:
    """Return the boolean [sequences, 1, query, key] mask for sequences that are padded on the right."""
    positions = torch.arange(max(sequence.length for sequence in sequences), device=device)
    mask = prefix_mask(to_device(torch.tensor([sequence.sep for sequence in sequences]), device), len(positions))
    for row, sequence in zip(mask, sequences, strict=True):
        if sequence.branches:
            branch = torch.bucketize(positions, to_device(torch.tensor(sequence.branches), device), right=True)
            row &= (branch == 0) | (branch == branch[:, None])
    return mask


def additive_mask(visible: Tensor) -> Tensor:
    """Turn a boolean mask into one that is added to the scores: 0 where it is true, and -inf elsewhere."""
    return torch.where(visible, 0.0, -math.inf)


def prefix_mask(seps: Tensor, length: int) -> Tensor:
    """Return one prefix-LM mask per entry of `seps`: causal, with the first `sep` tokens visible to all."""
    positions = torch.arange(length, device=seps.device)
    return (positions < seps.view(-1, 1, 1, 1)) | (positions <= positions[:, None])


class AttentionBackend(Protocol):
    """Attention over the sequences of one batch. All layers of a model call the same object."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        """Compute attention over [tokens, heads, head_dim]. Keys and values may have fewer heads than queries."""


def _attend(kernel: Kernel, qkv: Sequence[Tensor], mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """Run `kernel` on tensors of [sequences, length, heads, head_dim]. Without a mask, attention is causal."""
    return kernel(*(each.transpose(1, 2) for each in qkv), mask, dropout, mask is None, scale).transpose(1, 2)


class LoopedAttention:
    """The backend that runs one sequence at a time, and so does no work on padding."""

    def __init__(self, kernel: Kernel, sequences: Sequence[SequenceInfo], device: torch.device) -> None:
        self._kernel = kernel
        self._lengths = [sequence.length for sequence in sequences]
        self._masks = [None if each.is_causal else additive_mask(attention_mask([each], device)) for each in sequences]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        queries, keys, values = (each[None].split(self._lengths, dim=1) for each in (query, key, value))
        sequences = zip(queries, keys, values, self._masks, strict=True)
        return torch.cat([_attend(self._kernel, qkv, mask, dropout, scale).squeeze(0) for *qkv, mask in sequences])


@dataclass
class PaddedAttention:
    """The backend that pads the sequences to equal length just for attention, so it needs one kernel launch."""

    kernel: Kernel
    shape: tuple[int, ...]  # (number of sequences, padded length)
    mask: Tensor | None
    slots: Tensor | None = None  # each token's index in the padded batch, or None if there is no padding

    @staticmethod
    def of(kernel: Kernel, sequences: Sequence[SequenceInfo], device: torch.device) -> "PaddedAttention":
        lengths = torch.tensor([sequence.length for sequence in sequences])
        is_token = torch.arange(int(lengths.max())) < lengths[:, None]
        slots = None if is_token.all() else to_device(is_token.flatten().nonzero().squeeze(1), device)
        mask = None if all(sequence.is_causal for sequence in sequences) else attention_mask(sequences, device)
        return PaddedAttention(kernel, is_token.shape, mask, slots)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        padded = [self._pad(each).unflatten(0, self.shape) for each in (query, key, value)]
        output = _attend(self.kernel, padded, self.mask, dropout, scale).flatten(0, 1)
        return select_tokens(output, self.slots)

    def _pad(self, tokens: Tensor) -> Tensor:
        if self.slots is None:
            return tokens
        return tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:]).index_copy(0, self.slots, tokens)


def select_tokens(tensor: Tensor, indices: Tensor | None) -> Tensor:
    return tensor if indices is None else tensor.index_select(0, indices)


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat the heads in dimension 1 until there are `heads`, as grouped-query attention shares them."""
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)

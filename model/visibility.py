"""Attention over the sequences of a batch: the only place that sees where one ends and the next begins."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Protocol, cast

import torch
from torch import Tensor

from data_utils.batching import SequenceInfo
from fp16.attention import additive, attention
from mastercopy.device import has_flash_attention
from mastercopy.live.masters import HALF_DTYPES


class Visibility(Protocol):
    def attend(self, qkv: Tensor, dropout: float, scale: float) -> Tensor:
        """From [tokens, 3, heads, width] to [tokens, heads, width]."""


def visibility_of(sequences: Sequence[SequenceInfo], device: torch.device) -> Visibility:
    # A CPU gains from doing no work on padding; a GPU gains more from launching one kernel.
    if device.type == "cpu":
        return OneByOne(sequences)
    return (Ragged if Ragged.serves(sequences) else AllAtOnce.of_packed)(sequences, device)


def _is_causal(extent: SequenceInfo) -> bool:
    return extent.sep <= 1 and not extent.branches


def _visible(sequences: Sequence[SequenceInfo], device: torch.device) -> Tensor:
    """[sequences, 1, query, key]. Padding lies after all that is real, so nothing real sees it."""
    places = torch.arange(max(extent.length for extent in sequences), device=device)
    seps = torch.tensor([extent.sep for extent in sequences], device=device)
    visible = prefix_or_causal(seps, len(places))
    for row, extent in zip(visible, sequences, strict=True):
        if extent.branches:
            branch = torch.bucketize(places, torch.tensor(extent.branches, device=device), right=True)
            row &= (branch == 0) | (branch == branch[:, None])
    return visible


def prefix_or_causal(seps: Tensor, length: int) -> Tensor:
    places = torch.arange(length, device=seps.device)
    return (places < seps.view(-1, 1, 1, 1)) | (places <= places[:, None])


def _attend(qkv: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """For [sequences, length, 3, heads, width]. No mask means left to right."""
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    return attention(query, key, value, mask, dropout, mask is None, scale).transpose(1, 2)


class OneByOne:
    def __init__(self, sequences: Sequence[SequenceInfo]) -> None:
        self._lengths = [extent.length for extent in sequences]
        cpu = torch.device("cpu")
        self._masks = [None if _is_causal(extent) else additive(_visible([extent], cpu)) for extent in sequences]

    def attend(self, qkv: Tensor, dropout: float, scale: float) -> Tensor:
        pairs = zip(qkv.split(self._lengths), self._masks, strict=True)
        return torch.cat([_attend(one.unsqueeze(0), mask, dropout, scale).squeeze(0) for one, mask in pairs])


class AllAtOnce:
    """Pads for attention alone. `slots` says where each token goes; None, that the batch is rectangular."""

    def __init__(self, shape: tuple[int, int], mask: Tensor | None, slots: Tensor | None = None) -> None:
        self._shape, self._mask, self._slots = shape, mask, slots

    @staticmethod
    def of_packed(sequences: Sequence[SequenceInfo], device: torch.device) -> "AllAtOnce":
        lengths = torch.tensor([extent.length for extent in sequences])
        real = torch.arange(int(lengths.max())) < lengths[:, None]
        slots = None if real.all() else real.flatten().nonzero().squeeze(1).to(device)
        mask = None if all(map(_is_causal, sequences)) else _visible(sequences, device)
        return AllAtOnce((real.shape[0], real.shape[1]), mask, slots)

    def attend(self, qkv: Tensor, dropout: float, scale: float) -> Tensor:
        if self._slots is not None:
            qkv = qkv.new_zeros(self._shape[0] * self._shape[1], *qkv.shape[1:]).index_copy(0, self._slots, qkv)
        output = _attend(qkv.unflatten(0, self._shape), self._mask, dropout, scale).flatten(0, 1)
        return output if self._slots is None else output.index_select(0, self._slots)


class Ragged:
    """FlashAttention over sequences of different lengths, without padding. It has no dropout, and no fp32."""

    def __init__(self, sequences: Sequence[SequenceInfo], device: torch.device) -> None:
        lengths = [extent.length for extent in sequences]
        self._borders = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
        self._longest, self._window = max(lengths), (-1, 0 if all(map(_is_causal, sequences)) else -1)
        self._padded = cache(partial(AllAtOnce.of_packed, sequences, device))

    @staticmethod
    def serves(sequences: Sequence[SequenceInfo]) -> bool:
        plain = all(map(_is_causal, sequences)) or all(extent.sep == extent.length for extent in sequences)
        uneven = len({extent.length for extent in sequences}) > 1
        return plain and uneven and has_flash_attention()

    def attend(self, qkv: Tensor, dropout: float, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if dropout or qkv.dtype not in HALF_DTYPES or qkv.shape[3] % 8 or qkv.shape[3] > 128:
            return self._padded().attend(qkv, dropout, scale)
        query, key, value = qkv.transpose(0, 1).contiguous()
        sizes = self._borders, self._borders, self._longest, self._longest
        return cast(Tensor, varlen_attn(query, key, value, *sizes, scale=scale, window_size=self._window))

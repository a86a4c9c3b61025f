"""The key-value cache, which lets each decoding step process only the newest token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mastercopy.runtime.device import to_device
from ops.dispatch import PackedAttention, attention
from ops.packed_attention import SequenceInfo


class KeyValueCache:
    """The `AttentionBackend` for decoding. The first pass prefills the prompts; later passes add one token per row.

    A prompt has `beams` rows. Prompts start at column 0, and generated tokens after the longest prompt.
    """

    def __init__(self, prompts: Sequence[SequenceInfo], beams: int, max_new_tokens: int, device: torch.device) -> None:
        self._prefill = PackedAttention(prompts)
        self._beams = beams
        self._lengths = [prompt.length for prompt in prompts]
        self._start = self._filled = max(self._lengths)
        columns = torch.arange(self._start + max_new_tokens, device=device)
        lengths = to_device(torch.tensor(self._lengths).repeat_interleave(beams), device)
        self._mask = ((columns < lengths[:, None]) | (columns >= self._start))[:, None, None]
        self._layers: list[Tensor] = []  # each [key or value, row, head, column, head_dim]
        self._next_layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        new = torch.stack([key, value])
        if self._filled == self._start:
            self._store_prompts(new)
            return self._prefill.attend(query, key, value, dropout, scale)
        cached = self._layers[self._next_layer][:, :, :, : self._filled]
        self._next_layer += 1
        cached[:, :, :, -1] = new
        mask = self._mask[..., : self._filled] if min(self._lengths) < self._start else None
        # The heads that share a key head count as its queries, so that the cache is not copied for each.
        return attention(query.unflatten(1, (key.shape[1], -1)), cached[0], cached[1], mask, scale=scale).flatten(1, 2)

    def _store_prompts(self, new: Tensor) -> None:
        _, _, heads, head_dim = new.shape
        cached = new.new_zeros(2, len(self._lengths), self._beams, heads, self._mask.shape[-1], head_dim)
        for index, prompt in enumerate(new.split(self._lengths, dim=1)):
            cached[:, index, :, :, : self._lengths[index]] = prompt.transpose(1, 2).unsqueeze(1)
        self._layers.append(cached.flatten(1, 2))

    def advance(self, parents: Sequence[int]) -> None:
        """Make room for the next token. Each row continues the row `parents[row]`, a beam of the same prompt."""
        if list(parents) != list(range(len(parents))):
            rows = to_device(torch.tensor(parents), self._mask.device)
            for cached in self._layers:
                generated = cached[:, :, :, self._start : self._filled]
                generated.copy_(generated.index_select(1, rows))
        self._filled += 1
        self._next_layer = 0

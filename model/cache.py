"""The keys and values of the tokens so far, so that writing one more costs one token's work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from data_utils.batching import SequenceInfo
from fp16.attention import attention
from model.visibility import visibility_of


class KeyValueCache:
    """Takes the place of a batch's visibility. The first pass brings the prompts; each later one, a token for each row.

    A prompt has `beams` rows. Prompts start at column 0, and what is written starts after the longest.
    """

    def __init__(self, prompts: Sequence[SequenceInfo], beams: int, room: int, device: torch.device) -> None:
        self._prompts, self._beams = visibility_of(prompts, device), beams
        self._lengths = [prompt.length for prompt in prompts]
        self._start = self._filled = max(self._lengths)
        columns = torch.arange(self._start + room, device=device)
        lengths = torch.tensor(self._lengths, device=device).repeat_interleave(beams)
        self._visible = ((columns < lengths[:, None]) | (columns >= self._start))[:, None, None]
        self._layers: list[Tensor] = []  # each [key or value, row, head, column, width]
        self._next_layer = 0

    def attend(self, qkv: Tensor, dropout: float, scale: float) -> Tensor:
        if self._filled == self._start:
            self._keep_prompts(qkv)
            return self._prompts.attend(qkv, dropout, scale)
        held = self._layers[self._next_layer][:, :, :, : self._filled]
        self._next_layer += 1
        held[:, :, :, -1] = qkv[:, 1:].transpose(0, 1)
        mask = self._visible[..., : self._filled] if min(self._lengths) < self._start else None
        return attention(qkv[:, 0, :, None], held[0], held[1], mask, scale=scale).squeeze(2)

    def _keep_prompts(self, qkv: Tensor) -> None:
        _, _, heads, width = qkv.shape
        held = qkv.new_zeros(2, len(self._lengths), self._beams, heads, self._visible.shape[-1], width)
        for index, prompt in enumerate(qkv.split(self._lengths)):
            held[:, index, :, :, : len(prompt)] = prompt[:, 1:].permute(1, 2, 0, 3).unsqueeze(1)
        self._layers.append(held.flatten(1, 2))

    def advance(self, parents: Sequence[int]) -> None:
        """Make room for a token. Each row goes on from its parent, a row of the same prompt."""
        if list(parents) != list(range(len(parents))):
            for held in self._layers:
                written = held[:, :, :, self._start : self._filled]
                written.copy_(written[:, list(parents)])
        self._filled, self._next_layer = self._filled + 1, 0

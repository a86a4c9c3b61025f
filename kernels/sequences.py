"""The sequences of a packed batch, and the attention masks that follow from them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class SequenceInfo(NamedTuple):
    """The length and attention pattern of one sequence. A token sees itself, earlier tokens, and the first `sep`.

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
    mask = prefix_mask(torch.tensor([sequence.sep for sequence in sequences], device=device), len(positions))
    for row, sequence in zip(mask, sequences, strict=True):
        if sequence.branches:
            branch = torch.bucketize(positions, torch.tensor(sequence.branches, device=device), right=True)
            row &= (branch == 0) | (branch == branch[:, None])
    return mask


def prefix_mask(seps: Tensor, length: int) -> Tensor:
    """Return causal masks, one for each of `seps`, in which that many first tokens are visible to all."""
    positions = torch.arange(length, device=seps.device)
    return (positions < seps.view(-1, 1, 1, 1)) | (positions <= positions[:, None])

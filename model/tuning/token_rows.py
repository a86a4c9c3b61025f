"""Training a few rows of frozen word tables, as LoRA does for the tokens of --add-tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from mastercopy.live.dtensor import is_distributed
from mastercopy.runtime.device import to_device


class _RowUpdates(nn.Module):
    """What is added to a table's rows `tokens`. Every model-parallel rank holds all of it."""

    def __init__(self, tokens: Sequence[int], size: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.weight = nn.Parameter(torch.zeros(len(tokens), size))

    def forward(self, first_id: int, rows: int) -> tuple[Tensor, Tensor]:
        """Return the indices and updates for a shard of `rows` rows, which begins at the token `first_id`."""
        own = [(token - first_id, index) for index, token in enumerate(self.tokens) if 0 <= token - first_id < rows]
        places, indices = to_device(torch.tensor(own, dtype=torch.long).view(-1, 2), self.weight.device).T
        return places, mpu.copy_to_model_parallel_region(self.weight).index_select(0, indices)


def add_trained_rows(tables: Sequence[Any], tokens: Sequence[int]) -> None:
    """Give each table trained updates of some rows. Tables that share their weight share the updates."""
    updates: dict[Tensor, _RowUpdates] = {}
    for table in tables:
        stored = table.weight
        if stored not in updates:
            size = getattr(table, "embedding_dim", None) or table.in_features
            table.lora_rows = updates[stored] = _RowUpdates(tokens, size)
            table.lora_rows.requires_grad_(stored.requires_grad)  # a classifier never uses its output table
        _read_with(table, updates[stored])


def _read_with(table: Any, updates: _RowUpdates) -> None:
    """Make `table.weight` include the updates, however the layer uses it. The parameter keeps its name and values."""

    def weight(layer: Any) -> Tensor:
        stored = layer._parameters["weight"]
        if is_distributed(stored) or not stored.numel():  # FSDP or ZeRO-3 has not gathered it, so the layer is idle
            return stored
        places, values = updates(getattr(layer, "first_id", 0), len(stored))
        return stored.index_add(0, places, values.to(stored.dtype))

    table.__class__ = type(type(table).__name__, (type(table),), {"weight": property(weight)})

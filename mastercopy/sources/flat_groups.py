"""The optimizer files of ZeRO stages 1 and 2, where a group's tensors lie end to end across the ranks."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.paging import borrowed

MOMENTS = ("exp_avg", "exp_avg_sq")


def numbered_files(folder: Path, pattern: str) -> list[Path]:
    """The files that match, in the order of the number that the pattern captures. None may be missing."""
    found = {int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(pattern, path.name))}
    if absent := sorted(set(range(len(found))) - set(found)):
        raise CheckpointError(f"{folder} has {found[max(found)].name} but not its like for rank {absent[0]}.")
    return [found[rank] for rank in range(len(found))]


def group_states(base: Any) -> list[dict[str, Any]]:
    """One dictionary of moments and step count for each group."""
    if isinstance(base, list):  # DeepSpeed's "elastic" form, the default in 2021
        return base
    return [
        {"step": group.get("step", 0), **base["state"].get(group["params"][0], {})} for group in base["param_groups"]
    ]


class FlatGroups:
    def __init__(self, ranks: Sequence[Mapping[str, Any]], shapes: Sequence[Mapping[str, tuple[int, ...]]]) -> None:
        first = ranks[0]
        expected = first.get("partition_count", len(ranks))
        if (expected := max(expected) if isinstance(expected, list) else expected) != len(ranks):
            raise CheckpointError(
                f"{expected} ranks saved ZeRO optimizer files, and {len(ranks)} are here. Copy them all."
            )
        self._pieces: dict[str, list[list[Tensor]]] = {
            "master": [rank["single_partition_of_fp32_groups"] for rank in ranks]
        }
        states = [group_states(rank.get("base_optimizer_state", [])) for rank in ranks]
        for key in MOMENTS:
            if states[0] and all(key in state for rank in states for state in rank):
                self._pieces[key] = [[state[key] for state in rank] for rank in states]
        self.step = int(first.get("base_optimizer_state_step") or (states[0] or [{}])[0].get("step", 0))
        self.scaler = first.get("loss_scaler")
        self._places: dict[str, tuple[int, int, tuple[int, ...]]] = {}
        paddings = first.get("param_alignment_paddings")
        for index, group in enumerate(shapes):
            start = 0
            for number, (name, shape) in enumerate(group.items()):
                self._places[name] = index, start, shape
                start += math.prod(shape) + (paddings[index][number] if paddings else 0)

    def has(self, key: str) -> bool:
        return key in self._pieces

    def read(self, name: str, key: str) -> Tensor:
        group, start, shape = self._places[name]
        return run_across([rank[group] for rank in self._pieces[key]], start, math.prod(shape), name).view(shape)


def run_across(pieces: Sequence[Tensor], start: int, length: int, name: str) -> Tensor:
    """A run of the vector that the pieces make when laid end to end."""
    stop, parts = start + length, []
    for piece in pieces:
        parts.append(borrowed(piece[max(start, 0) : max(stop, 0)]))
        start, stop = start - len(piece), stop - len(piece)
    if stop > 0:
        raise CheckpointError(f"the ZeRO optimizer files end before {name} does. Copy the files of all ranks.")
    return torch.cat(parts)

"""Reading ZeRO's optimizer files, in which each parameter group is one flat vector sharded over the ranks."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.formats.imports.pickles import borrowed

MASTER = "master"
MOMENTS = ("exp_avg", "exp_avg_sq")
Shapes = Sequence[Mapping[str, tuple[int, ...]]]  # for each flat vector, its tensors' names and shapes in order


def numbered_files(folder: Path, pattern: str) -> list[Path]:
    """Return the files matching `pattern`, sorted by the rank number that it captures. Raise if a rank is skipped."""
    found = {int(match[1]): path for path in folder.iterdir() if (match := re.fullmatch(pattern, path.name))}
    if absent := sorted(set(range(len(found))) - set(found)):
        raise DamagedCheckpoint(f"{folder} has {found[max(found)].name} but no such file for rank {absent[0]}.")
    return [found[rank] for rank in range(len(found))]


def group_states(base: Any) -> list[dict[str, Any]]:
    """Return the optimizer state of each flat vector, given the optimizer's `state_dict` as `base`."""
    if isinstance(base, list):  # DeepSpeed's "elastic" form, the default in 2021
        return base
    steps = [(index, group.get("step", 0)) for group in base["param_groups"] for index in group["params"]]
    return [{"step": step, **base["state"].get(index, {})} for index, step in steps]


class ZeroGroups:
    """The fp32 masters and moments in all ranks' ZeRO files. Subclasses define `read(name, key)`."""

    masters_key: str
    optimizer_key: str

    def __init__(self, ranks: Sequence[Mapping[str, Any]]) -> None:
        first = ranks[0]
        _check_count(first.get("partition_count", len(ranks)), len(ranks))
        self._places: dict[str, tuple[int, int, tuple[int, ...]]] = {}  # name -> flat location and shape
        self._pieces: dict[str, list[list[Tensor]]] = {MASTER: [rank[self.masters_key] for rank in ranks]}
        masters = self._pieces[MASTER][0]
        states = [group_states(rank.get(self.optimizer_key, [])) for rank in ranks]
        for key in MOMENTS:
            if len(states[0]) == len(masters) and all(key in state for rank in states for state in rank):
                self._pieces[key] = [[state[key] for state in rank] for rank in states]
        held = {key for rank in states for state in rank for key, value in state.items() if value is not None}
        self.unread_state = sorted(held - {"step", *self._pieces})
        if len({tuple(int(state.get("step", 0)) for state in rank) for rank in states}) > 1:
            raise CheckpointError("the ZeRO optimizer files of the ranks are from different steps. Copy them again.")
        shared_step = first.get("base_optimizer_state_step")
        self.steps = [int(shared_step or state.get("step", 0)) for state in states[0] or [{}] * len(masters)]
        self.dtypes = [master.dtype for master in masters]
        self.scaler = first.get("loss_scaler")
        base = first.get(self.optimizer_key)
        self.param_groups: list[dict[str, Any]] = base["param_groups"] if isinstance(base, dict) else []

    def has(self, key: str) -> bool:
        """Return whether the files hold the moment `key` for every group."""
        return key in self._pieces


def _check_count(saved: int | list[int], found: int) -> None:
    expected = max(saved) if isinstance(saved, list) else saved
    if expected > found:
        raise DamagedCheckpoint(f"{expected} ranks saved ZeRO optimizer files, and {found} are here. Copy them all.")
    if expected < found:
        problem = f"{found} ZeRO optimizer files are here for {expected} partitions"
        raise Unsupported(f"{problem}: they were saved under MiCS, or some are left from another run.")


class FlatGroups(ZeroGroups):
    """The layout of stages 1 and 2: each rank holds one contiguous slice of each group."""

    masters_key = "single_partition_of_fp32_groups"
    optimizer_key = "base_optimizer_state"

    def __init__(self, ranks: Sequence[Mapping[str, Any]], shapes: Shapes) -> None:
        super().__init__(ranks)
        paddings = ranks[0].get("param_alignment_paddings")
        for index, group in enumerate(shapes):
            start = 0
            for number, (name, shape) in enumerate(group.items()):
                self._places[name] = index, start, shape
                start += math.prod(shape) + (paddings[index][number] if paddings else 0)

    def read(self, name: str, key: str) -> Tensor:
        group, start, shape = self._places[name]
        return _slice_across([rank[group] for rank in self._pieces[key]], start, math.prod(shape), name).view(shape)


class Stage3Groups(ZeroGroups):
    """The layout of stage 3: each rank's vector concatenates an equal, padded shard of every parameter."""

    masters_key = "fp32_flat_groups"
    optimizer_key = "optimizer_state_dict"

    def __init__(self, ranks: Sequence[Mapping[str, Any]], shapes: Shapes) -> None:
        super().__init__(ranks)
        start = 0
        for group in shapes:
            for name, shape in group.items():
                size = -(-math.prod(shape) // len(ranks))
                self._places[name] = start, size, shape
                start += size
        # ZeRO-3 files hold no weights to check the masters against, so only the sizes can confirm the layout.
        for key, pieces in self._pieces.items():
            for rank, flats in enumerate(pieces):
                if (held := sum(map(len, flats))) != start:
                    raise Unsupported(
                        f"the ZeRO-3 file of rank {rank} holds {held} {key} values, and its parameters need {start}. "
                        "They were offloaded to NVMe, or partitioned in a way that is not read."
                    )

    def read(self, name: str, key: str) -> Tensor:
        start, size, shape = self._places[name]
        return joined([_slice_across(rank, start, size, name) for rank in self._pieces[key]], shape)


def joined(pieces: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Concatenate the ranks' shards into a tensor of `shape`, dropping the padding."""
    return torch.cat([borrowed(piece.flatten()) for piece in pieces])[: math.prod(shape)].view(tuple(shape))


def _slice_across(pieces: Sequence[Tensor], start: int, length: int, name: str) -> Tensor:
    """Return `torch.cat(pieces)[start : start + length]`, without building the full concatenation."""
    stop = start + length
    parts = []
    for piece in pieces:
        parts.append(borrowed(piece[max(start, 0) : max(stop, 0)]))
        start -= len(piece)
        stop -= len(piece)
    if stop > 0:
        raise CheckpointError(f"the ZeRO optimizer files end before {name} does. Copy the files of all ranks.")
    return torch.cat(parts)

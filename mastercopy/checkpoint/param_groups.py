"""Saving and restoring `param_groups`: learning rates, settings, and the state that some optimizers keep there."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mastercopy.checkpoint import values
from mastercopy.checkpoint.source import OptimizerInfo
from mastercopy.errors import some_of
from mastercopy.runtime import ranks

_MAX_VALUES = 1024  # a larger tensor does not go into the manifest
# Keys that list parameters or choose a kernel. They depend on the running program, so they are not saved.
_NEVER_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
RATE_KEYS = ("lr", "initial_lr")
_SCHEDULERS_KEYS = (*RATE_KEYS, "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_CLASS_KEYS = ("decoupled_weight_decay", "step")  # keys tied to a class: Adam versus AdamW, and Apex's step count


def _is_unsavable(value: Any) -> bool:
    if isinstance(value, defaultdict):
        return True
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return any(type(each) is not Tensor or each.numel() > _MAX_VALUES or each.is_complex() for each in tensors)


def _plain(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value.item()


def encode(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter group's numbers, strings and small tensors as JSON.

    Functions and other objects are left out: they are settings that the program creates again.
    """
    encoded = {}
    for key, value in group.items():
        if key not in _NEVER_SAVED and not _is_unsavable(value):
            with suppress(TypeError):
                encoded[key] = values.encode(tree_map_only((Tensor, np.number), _plain, value))
    return encoded


def describe(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Encode a parameter group for `OptimizerInfo`, with the parameters' names under "params"."""
    return encode(group) | {"params": list(names)}


def unsavable_entries(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for index, group in enumerate(groups):
        yield from (f"param_groups[{index}].{key}" for key in group.keys() - _NEVER_SAVED if _is_unsavable(group[key]))


def origins(live: OptimizerInfo, saved: OptimizerInfo) -> list[list[int]]:
    """For each parameter group of the running optimizer, return the indices of the saved groups that it overlaps.

    The groups need not correspond one to one, because engines drop and split groups.
    """
    if [set(group["params"]) for group in live.groups] == [set(group["params"]) for group in saved.groups]:
        return [[index] for index in range(len(live.groups))]  # this also matches up empty groups
    index_of = {name: index for index, group in enumerate(saved.groups) for name in group["params"]}
    return [sorted({index_of[name] for name in group["params"] if name in index_of}) for group in live.groups]


def saved_settings(
    live: OptimizerInfo, saved: OptimizerInfo, keep: Container[str] = ()
) -> tuple[list[dict[str, Any]], set[str]]:
    """Return the encoded settings to restore into each of the optimizer's groups, and the ambiguous keys.

    A key is ambiguous if groups that differ on it were merged or split. If the optimizer's class has changed, restore
    only the settings that both classes have, and the scheduler's keys.
    """
    sources = origins(live, saved)
    settings: list[dict[str, Any]] = [{} for _ in live.groups]
    unclear = set()
    for number, (group, indices) in enumerate(zip(live.groups, sources, strict=True)):
        saved_groups = [saved.groups[index] for index in indices]
        siblings = [each for each, others in zip(live.groups, sources, strict=True) if set(others) & set(indices)]
        # Other formats record no optimizer class, so an empty name counts as a match.
        is_same_class = all(saved.class_of(index) in ("", live.class_of(number)) for index in indices)
        for key, value in saved_groups[0].items() if saved_groups else ():
            is_common = key in _SCHEDULERS_KEYS or (key in group and key not in _CLASS_KEYS)
            if key == "params" or key in keep or not (is_same_class or is_common):
                continue
            if _agree(saved_groups, key) and _agree(siblings, key):
                settings[number][key] = value
            else:
                unclear.add(key)
    return settings, unclear


def restore(
    groups: list[dict[str, Any]], live: OptimizerInfo, saved: OptimizerInfo, keep: Container[str], device: torch.device
) -> None:
    """Give each of `groups` its saved settings, except for the keys in `keep`. `live` describes `groups`."""
    settings, unclear = saved_settings(live, saved, keep)
    for group, encoded in zip(groups, settings, strict=True):
        if "lr" in encoded and "initial_lr" not in {*encoded, *unclear}:  # a scheduler would use a stale initial_lr
            group.pop("initial_lr", None)
        group |= {key: values.decode(value, device) for key, value in encoded.items()}
    if unclear:
        ranks.warn(f"the parameters were grouped differently, so the groups keep their own {some_of(sorted(unclear))}.")


def _agree(groups: list[dict[str, Any]], key: str) -> bool:
    return len({json.dumps(group.get(key)) for group in groups}) == 1  # as JSON text, NaN equals itself

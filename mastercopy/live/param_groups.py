"""Saving and restoring `param_groups`: learning rates, settings, and the state that some optimizers keep there."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mastercopy import ranks
from mastercopy.errors import some_of
from mastercopy.sources.base import OptimizerInfo

_MAX_VALUES = 1024  # of a tensor that goes into the manifest
# These list parameters, or choose a kernel or an algorithm, and so belong to the running program.
_NEVER_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
_RATE_KEYS = ("lr", "initial_lr")


def dtype_from_name(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_small(leaf: Any) -> bool:
    """Return whether a value is simple and small enough to go into the manifest."""
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf.numel() <= _MAX_VALUES and not leaf.is_complex()
    return isinstance(leaf, int | float | str | np.number | None)


def _encode(value: Any) -> Any:
    """Convert a value to JSON. Tensors, dicts and tuples become tagged objects."""
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": dtype_name(value.dtype), "on_host": value.is_cpu}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(each)] for key, each in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(each) for each in value]}
    if isinstance(value, np.number):
        return value.item()
    return [_encode(each) for each in value] if isinstance(value, list) else value


def _decode(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_decode(each, device) for each in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decode(value["tuple"], device))
    if "dict" in value:
        return dict(_decode(value["dict"], device))
    dtype = dtype_from_name(value["dtype"])
    return torch.tensor(value["tensor"], dtype=dtype, device="cpu" if value["on_host"] else device)


def encode(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's numbers, strings and small tensors as JSON.

    Functions, dtypes and other objects are left out: they are settings that the program creates again.
    """
    saved = {key: value for key, value in group.items() if key not in _NEVER_SAVED}
    return {key: _encode(value) for key, value in saved.items() if all(map(_is_small, tree_leaves(value)))}


def decode(group: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Reverse `encode`. Tensors that were not on the host are put on `device`."""
    return {key: _decode(value, device) for key, value in group.items()}


def describe(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return a group as `OptimizerInfo` lists it: encoded, with the parameters' names under "params"."""
    return encode(group) | {"params": list(names)}


def unsavable_entries(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the names of group entries that hold a tensor which cannot go into the manifest."""
    for index, group in enumerate(groups):
        for key in group.keys() - _NEVER_SAVED:
            if any(isinstance(leaf, Tensor) and not _is_small(leaf) for leaf in tree_leaves(group[key])):
                yield f"param_groups[{index}].{key}"


def origins(live: OptimizerInfo, saved: OptimizerInfo) -> list[list[int]]:
    """Return, for each live group, the indices of the saved groups that its parameters were in.

    The two need not correspond one to one, because engines drop and split groups.
    """
    index_of = {name: index for index, group in enumerate(saved.groups) for name in group["params"]}
    return [sorted({index_of[name] for name in group["params"] if name in index_of}) for group in live.groups]


def restore(
    groups: list[dict[str, Any]], live: OptimizerInfo, saved: OptimizerInfo, keep: Container[str], device: torch.device
) -> None:
    """Update each of `groups` from the saved group with the same parameters, except for the keys in `keep`.

    `live` describes `groups`. From another class of optimizer, only the learning rates are copied.
    """
    sources = origins(live, saved)
    is_same_class = saved.class_name in ("", live.class_name)  # other programs' files do not name it
    unclear = set()
    for group, indices in zip(groups, sources, strict=True):
        saved_groups = [saved.groups[index] for index in indices]
        siblings = [each for each, others in zip(live.groups, sources, strict=True) if set(others) & set(indices)]
        for key in saved_groups[0] if saved_groups else ():
            if key == "params" or key in keep or not (is_same_class or key in _RATE_KEYS):
                continue
            # If groups were merged or split, a value on which they differ cannot be assigned to one of them.
            if _agree(saved_groups, key) and _agree(siblings, key):
                set_value(group, key, _decode(saved_groups[0][key], device))
            else:
                unclear.add(key)
    if unclear:
        ranks.warn(f"the parameters were grouped differently, so the groups keep their own {some_of(sorted(unclear))}.")


def _agree(groups: list[dict[str, Any]], key: str) -> bool:
    return all(group.get(key) == groups[0].get(key) for group in groups)


def set_value(group: dict[str, Any], key: str, value: Any) -> None:
    """Set an entry of a group. A learning rate that is a tensor is updated in place."""
    present = group.get(key)
    if isinstance(present, Tensor) and present.numel() == 1 and key in _RATE_KEYS:  # a captured graph may read it
        present.fill_(float(value))
    else:
        group[key] = value

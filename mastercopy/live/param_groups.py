"""An optimizer's `param_groups`: rates, settings, and the state that some optimizers keep there."""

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


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_small(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf.numel() <= _MAX_VALUES and not leaf.is_complex()
    return isinstance(leaf, int | float | str | np.number | None)


def _encode(value: Any) -> Any:
    """JSON, in which every object stands for something that JSON lacks."""
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": name_of(value.dtype), "on_host": value.is_cpu}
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
    return torch.tensor(
        value["tensor"], dtype=dtype_named(value["dtype"]), device="cpu" if value["on_host"] else device
    )


def encode(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's numbers and texts. Functions, dtypes and other objects are settings that the program makes again."""
    return {
        key: _encode(value)
        for key, value in group.items()
        if key not in _NEVER_SAVED and all(map(_is_small, tree_leaves(value)))
    }


def decode(group: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: _decode(value, device) for key, value in group.items()}


def described(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A group as `OptimizerInfo` lists it."""
    return encode(group) | {"params": list(names)}


def too_large(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for index, group in enumerate(groups):
        for key in group.keys() - _NEVER_SAVED:
            if any(isinstance(leaf, Tensor) and not _is_small(leaf) for leaf in tree_leaves(group[key])):
                yield f"param_groups[{index}].{key}"


def origins(live: OptimizerInfo, saved: OptimizerInfo) -> list[list[int]]:
    """For each live group, the saved groups that its parameters were in. Engines drop and split groups."""
    index_of = {name: index for index, group in enumerate(saved.groups) for name in group["params"]}
    return [sorted({index_of[name] for name in group["params"] if name in index_of}) for group in live.groups]


def restore(
    groups: list[dict[str, Any]], live: OptimizerInfo, saved: OptimizerInfo, keep: Container[str], device: torch.device
) -> None:
    """Set each of `groups`, which `live` describes, from the saved group of the same parameters."""
    sources = origins(live, saved)
    is_same_class = saved.class_name in ("", live.class_name)  # other programs' files do not name it
    unclear = set()
    for group, indices in zip(groups, sources, strict=True):
        theirs = [saved.groups[index] for index in indices]
        siblings = [each for each, others in zip(live.groups, sources, strict=True) if set(others) & set(indices)]
        for key in theirs[0] if theirs else ():
            if key == "params" or key in keep or not (is_same_class or key in _RATE_KEYS):
                continue
            # Where groups were joined or parted, a value that tells them apart has no one successor.
            if _agree(theirs, key) and _agree(siblings, key):
                set_value(group, key, _decode(theirs[0][key], device))
            else:
                unclear.add(key)
    if unclear:
        ranks.warn(f"the parameters were grouped otherwise, so the groups keep their own {some_of(sorted(unclear))}.")


def _agree(groups: list[dict[str, Any]], key: str) -> bool:
    return all(group.get(key) == groups[0].get(key) for group in groups)


def set_value(group: dict[str, Any], key: str, value: Any) -> None:
    present = group.get(key)
    if isinstance(present, Tensor) and present.numel() == 1 and key in _RATE_KEYS:  # a captured graph may read it
        present.fill_(float(value))
    else:
        group[key] = value

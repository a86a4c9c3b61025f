"""Layers that stay in fp32: choosing them by patterns of their names, and keeping them out of autocast."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mastercopy.errors import MastercopyError, did_you_mean
from mastercopy.live.notes import note, notes
from mastercopy.runtime import device


def matching_layers(module: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    """Return the layers that own a parameter whose dotted name matches one of the glob `patterns`, ignoring case.

    A pattern is first matched against whole dot-separated components of the names, and failing that against any
    substring. Raise if a pattern matches no layer.
    """
    owners = {
        f".{path}.{name}.".lower(): layer
        for path, layer in module.named_modules()
        for name, _ in layer.named_parameters(recurse=False)
    }
    kept: set[nn.Module] = set()
    for pattern in patterns:
        for wildcard in (f"*.{pattern}.*", f"*{pattern}*"):
            if found := {layer for name, layer in owners.items() if fnmatchcase(name, wildcard.lower())}:
                kept |= found
                break
        else:
            parts = sorted({part for name in owners for part in name.split(".")[:-2] if part[:1].isalpha()})
            raise MastercopyError(
                f"the fp32-modules pattern {pattern!r} matches no layer.{did_you_mean(pattern, parts)} "
                f"Layer names are made of: {', '.join(parts)}."
            )
    return kept


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def keep_out_of_autocast(layer: nn.Module) -> None:
    """Add hooks that run `layer` with autocast off and its inputs in fp32. A second call does nothing."""
    if _disable_autocast not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_disable_autocast, with_kwargs=True)
        layer.register_forward_hook(_restore_autocast, always_call=True)


def _disable_autocast(layer: Any, inputs: Any, keywords: Any) -> Any:
    # Turn autocast off on both CPU and GPU: a DataParallel replica has no parameters that would reveal its device.
    before = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", device.GPU_TYPE)}
    note(layer, autocast_before=before)
    for kind in before:
        torch.set_autocast_enabled(kind, False)
    return cast_floats((inputs, keywords), torch.float32)


def _restore_autocast(layer: Any, inputs: Any, output: Any) -> None:
    for kind, enabled in notes(layer)["autocast_before"].items():
        torch.set_autocast_enabled(kind, enabled)

"""Choosing layers by patterns of their names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from mastercopy.errors import MastercopyError, did_you_mean


def matching_layers(module: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    """Return the layers that own a parameter whose dotted name matches one of the glob `patterns`, ignoring case.

    A pattern is matched against whole components of the names. If that finds nothing, it may match any substring. Raise
    if a pattern matches no layer.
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

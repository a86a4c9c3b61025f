"""Looking through wrappers, by what the objects are."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


class ModuleWrapper(nn.Module):
    """Base of wrappers whose `module` is the real model, and which leave no trace in its names."""

    module: nn.Module


def is_a(value: object, package: str, *class_names: str) -> bool:
    """`isinstance` for an optional package, without importing it."""
    return any(
        base.__name__ in class_names and base.__module__.partition(".")[0] == package for base in type(value).__mro__
    )


def layers(model: Any) -> Iterator[nn.Module]:
    """The model as given, then each thing inside it, down to the bare module."""
    yield model
    if isinstance(model, ModuleWrapper | DistributedDataParallel | DataParallel) or is_a(
        model, "deepspeed", "DeepSpeedEngine"
    ):
        yield from layers(model.module)
    elif is_a(model, "torch", "OptimizedModule"):
        yield from layers(model._orig_mod)


def unwrap(model: nn.Module) -> Any:
    return [*layers(model)][-1]


def optimizer_layers(optimizer: Any) -> Iterator[Any]:
    """The optimizer as given, then each one it wraps, down to the one that holds the moments."""
    while optimizer is not None:
        yield optimizer
        optimizer = vars(optimizer).get("optimizer")

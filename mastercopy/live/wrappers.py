"""Unwrapping models and optimizers by the types of their wrappers, and refusing unsupported wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from mastercopy.errors import Unsupported

# Unsupported wrapper classes, by package. They shard weights or keep masters in ways that we cannot read.
_REFUSED = {
    "colossalai": ("GeminiDDP", "LowLevelZeroModel", "HybridParallelModule"),
    "deepspeed": ("InferenceEngine",),
    "fairscale": ("FullyShardedDataParallel", "FlattenParamsWrapper"),
    "megatron": ("FullyShardedDataParallel", "DistributedDataParallel", "Float16Module"),
    "smdistributed": ("DistributedModel",),
    "torch_xla": ("XlaFullyShardedDataParallel", "SpmdFullyShardedDataParallel"),
}


class ModuleWrapper(nn.Module):
    """Base class of model wrappers that keep the real model in `module`, and add no prefix to its tensor names."""

    module: nn.Module


class OptimizerWrapper:
    """Base class of optimizer wrappers that keep all moments in `optimizer`, and attach the masters to the weights."""

    optimizer: Any


def is_a(value: object, package: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of the named classes, without importing `package`."""
    kind: Any = type(value)
    return _derives(kind, package, class_names)


@lru_cache(4096)
def _derives(kind: type, package: str, class_names: tuple[str, ...]) -> bool:
    return any(base.__name__ in class_names and base.__module__.partition(".")[0] == package for base in kind.__mro__)


def is_fsdp1(module: object) -> bool:
    return is_a(module, "torch", "FullyShardedDataParallel")


def layers(model: Any) -> Iterator[nn.Module]:
    """Yield `model`, then each module that it wraps in turn, down to the bare module."""
    yield model
    is_simple = isinstance(model, ModuleWrapper | DistributedDataParallel | DataParallel)
    if is_simple or is_fsdp1(model) or is_a(model, "deepspeed", "DeepSpeedEngine"):
        yield from layers(model.module)
    elif is_a(model, "torch", "OptimizedModule"):
        yield from layers(model._orig_mod)


def unwrap(model: nn.Module) -> Any:
    return [*layers(model)][-1]


def refuse_unknown_wrappers(model: nn.Module) -> None:
    one_of_each_type = {type(module): module for module in model.modules()}
    for kind, module in one_of_each_type.items():
        for package, class_names in _REFUSED.items():
            if is_a(module, package, *class_names):
                raise Unsupported(f"{package}'s {kind.__name__} is not supported. Use DDP, FSDP or DeepSpeed's ZeRO.")


def optimizer_layers(optimizer: Any) -> Iterator[Any]:
    """Yield `optimizer`, then each optimizer that it wraps in turn, down to the one that holds the moments."""
    while optimizer is not None:
        yield optimizer
        optimizer = vars(optimizer).get("optimizer")


@contextmanager
def replacing(target: object, **attributes: Any) -> Iterator[None]:
    """Replace attributes of `target` inside the block, bypassing a module's `__setattr__`."""
    before = {name: vars(target)[name] for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)

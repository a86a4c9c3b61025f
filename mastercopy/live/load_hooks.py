"""Letting a module take part in a load, as `load_state_dict` does: it may resize, rename or derive its tensors."""

from collections import OrderedDict
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mastercopy.checkpoint import values
from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.checkpoint.source import Source
from mastercopy.live.state import LiveState, uncompiled_name

_USUAL_LOADERS = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)


def has_load_hooks(module: nn.Module) -> bool:
    """Return whether `load_state_dict` would do more than copy each tensor. An engine's own hooks do not count."""
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(map(_takes_part, module.modules()))


def _takes_part(layer: nn.Module) -> bool:
    hooks = (*layer._load_state_dict_pre_hooks.values(), *layer._load_state_dict_post_hooks.values())
    origins = (str(getattr(getattr(hook, "hook", hook), "__module__", "")) for hook in hooks)
    return (
        type(layer)._load_from_state_dict not in _USUAL_LOADERS
        or type(layer).set_extra_state is not nn.Module.set_extra_state
        or any(not origin.startswith("torch.distributed.") for origin in origins)
    )


def materialise_lazy(module: nn.Module, source: Source) -> None:
    """Give the saved values to the tensors of lazy layers, which have no shape before their first forward pass."""
    for key, tensor in module.state_dict(keep_vars=True).items():
        if is_lazy(tensor) and uncompiled_name(key) in source.tensors:
            tensor.materialize(source.tensors[uncompiled_name(key)].shape)
            tensor.detach().copy_(source.read(uncompiled_name(key)))


def call_load_state_dict(state: LiveState, source: Source, left_out: Container[str]) -> None:
    """Give the source, except the names `left_out`, to the module's `load_state_dict`.

    It raises `RuntimeError` if the source does not fit.
    """
    with state.unwrapped():
        live = state.module.state_dict()
        keys = {uncompiled_name(key): key for key in live}
        omitted = {key for name, key in keys.items() if state.ties.get(name, name) in left_out}
        stored = source.ties | state.ties | {name: name for name in source.tensors}
        entries: Any = OrderedDict()
        for name, stored_name in stored.items():
            key = keys.get(name, name)
            if stored_name in source.tensors and key not in omitted:
                entries[key] = _in_half_if_live_is(source.read(stored_name), live.get(key))
        entries |= {keys.get(name, name): values.unpack(value) for name, value in source.extra_state.items()}
        entries._metadata = _metadata(getattr(live, "_metadata", {}), source)
        if not omitted:
            state.module.load_state_dict(entries)
            return
        missing, unexpected = state.module.load_state_dict(entries, strict=False) or ((), ())
        if unmatched := [*unexpected, *(key for key in missing if key not in omitted)]:
            raise RuntimeError(f"only one of them has {unmatched[0]}")


def _in_half_if_live_is(value: Tensor, live: Any) -> Tensor:
    return value.to(live.dtype) if isinstance(live, Tensor) and live.dtype in HALF_DTYPES else value


def _metadata(live: dict[str, Any], source: Source) -> dict[str, Any]:
    """Return each layer's version as it was saved, by which its hooks decide how to read it."""
    if source.layer_versions is None:
        return live
    versions = source.layer_versions
    return {path: each | {"version": versions.get(uncompiled_name(f"{path}."), 1)} for path, each in live.items()}

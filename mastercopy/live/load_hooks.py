"""Letting a module take part in a load, as `load_state_dict` does: it may resize, rename or derive its tensors."""

from collections import OrderedDict
from collections.abc import Container

from torch import nn
from torch.nn.parameter import is_lazy

from mastercopy import values
from mastercopy.live.state import LiveState, plain_name
from mastercopy.sources.base import Source

_USUAL_LOADERS = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)


def has_load_hooks(module: nn.Module) -> bool:
    """Return whether `load_state_dict` would do more than copy each tensor."""
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        type(layer)._load_from_state_dict not in _USUAL_LOADERS
        or layer._load_state_dict_pre_hooks
        or layer._load_state_dict_post_hooks
        for layer in module.modules()
    )


def materialise_lazy(module: nn.Module, source: Source) -> None:
    """Give the tensors of lazy layers, which have no shape before their first forward pass, the saved shapes."""
    for key, tensor in module.state_dict(keep_vars=True).items():
        if is_lazy(tensor) and plain_name(key) in source.tensors:
            tensor.materialize(source.tensors[plain_name(key)].shape)


def call_load_state_dict(state: LiveState, source: Source, in_place: Container[str]) -> None:
    """Give the source to the module's `load_state_dict`, which raises `RuntimeError` if it does not fit.

    For the names `in_place` it gets the model's own tensors, which are then neither read from the source nor changed.
    """
    with state.unwrapped():
        live = state.module.state_dict()
        keys = {plain_name(key): key for key in live}
        entries = OrderedDict((key, live[key]) for name, key in keys.items() if state.ties.get(name, name) in in_place)
        for name in (*source.tensors, *source.ties):
            if keys.get(name) not in entries:
                entries[keys.get(name, name)] = source.read(name if name in source.tensors else source.ties[name])
        entries |= {keys.get(name, name): values.unpack(value) for name, value in source.extra_state.items()}
        vars(entries).update(getattr(live, "__dict__", {}))  # without `_metadata`, layers expect their oldest layout
        state.module.load_state_dict(entries)

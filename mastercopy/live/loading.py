"""Loading weights into a model. Loading is strict: the checkpoint's names and shapes must match the model's.

As in `load_state_dict`, a module's own hooks may resize, rename or derive its tensors.
"""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mastercopy.checkpoint import values
from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.checkpoint.rank_buffers import WithOwnBuffers
from mastercopy.checkpoint.shares import Key
from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.checkpoint.tensorfile import tensor_bytes
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.state import LiveState, uncompiled_name
from mastercopy.runtime import ranks

_USUAL_LOADERS = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)


def differences(expected: Mapping[str, TensorInfo], found: Mapping[str, TensorInfo]) -> str:
    """Describe the missing, unexpected and wrongly shaped tensors in `found`. Return "" if there are none."""
    differing = [name for name in expected if name in found and found[name].shape != expected[name].shape]
    misshapen = [f"{n} is {list(found[n].shape)} there and {list(expected[n].shape)} here" for n in differing]
    findings = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": misshapen,
    }
    return "; ".join(f"{label}: {some_of(names)}" for label, names in findings.items() if names)


def _misfit(location: str, problems: str) -> CheckpointError:
    return CheckpointError(f"{location} does not fit the model: {problems}. Check the path and the model's settings.")


class _TiedLike(View):
    """A view of `source` whose tied weights follow the model's. Some formats store a copy under each tied name."""

    def __init__(self, source: Source, state: LiveState) -> None:
        super().__init__(source)
        self._stored = {alias: name for alias, name in source.ties.items() if alias in state.tensors}
        self.tensors |= {alias: source.tensors[name] for alias, name in self._stored.items()}
        self.widened = source.widened | {alias for alias, name in self._stored.items() if name in source.widened}
        for alias, name in state.ties.items():
            if alias in self.tensors and name in self.tensors and torch.equal(self.read(alias), self.read(name)):
                del self.tensors[alias]

    def read(self, name: str) -> Tensor:
        return self.inner.read(self._stored.get(name, name))

    def _passes_on(self, key: Key) -> bool:
        return key[0] not in self._stored


def load_weights(state: LiveState, source: Source, may_lack: Container[str] = ()) -> None:
    """Load a source's tensors into the model's masters and weights. Every rank must call this."""
    saved = _TiedLike(source, state)
    source = WithOwnBuffers(saved, state.interchangeable_buffers())
    absent = {name for name in state.tensors if name in may_lack and name not in source.tensors}
    problems = differences({name: info for name, info in state.tensors.items() if name not in absent}, source.tensors)
    has_own_load = type(state.module).load_state_dict is not nn.Module.load_state_dict
    has_hooks = has_own_load or any(map(_has_load_hooks, state.module.modules()))
    if problems and not has_hooks:
        raise _misfit(source.location, problems)
    takes_part = has_hooks or bool(source.extra_state) or bool(ranks.union(_differing_computed(state, source)))
    # Load sharded tensors before running load hooks, which may derive other tensors from them.
    hooks_run_last = takes_part and bool(state.sharded)
    hooks_run_first = takes_part and (problems or not hooks_run_last)
    if hooks_run_first:
        _load_by_module(state, source, absent, problems)
        state.scan()
    writable = [name for name in state.tensors if name not in absent and state.owner(name) is not None]
    overruled = _set_by_hooks(state, source, writable) if hooks_run_first else {}
    with state.writing():
        with ranks.all_or_fail():
            for name in writable:
                if name in overruled:  # a hook has set this weight, and the master must match it
                    state.write(name, overruled[name], state.store.dtype(state.tensor(name)) in HALF_DTYPES)
                    continue
                if name in source.own:
                    state.write(name, source.own[name], name in source.widened)
                state.mark_rounded_at_start(name, name in source.rounded_at_start)
        state.write_from(saved, [name for name in writable if name in source.tensors])
    if hooks_run_last:
        _load_by_module(state, source, absent, "")
    with ranks.all_or_fail():
        if takes_part and not has_hooks and (wrong := _differing_computed(state, source)):
            raise CheckpointError(
                f"{some_of(wrong)} could not be loaded: the model's state_dict computes them, and they did not take "
                "the saved values. Do not continue training this model. Load it before it is sharded."
            )


def _load_by_module(state: LiveState, source: Source, absent: set[str], problems: str) -> None:
    """Load the unsharded tensors with `load_state_dict`. If it rejects mismatched names or shapes, roll back."""
    names = [name for name in state.tensors if name not in state.sharded] if problems else []
    before = {name: state.tensor(name).detach().to("cpu", copy=True) for name in names}
    shards = {name for name in state.sharded if source.tensors.get(name) == state.tensors[name]}
    with ranks.all_or_fail():
        try:
            _call_load_state_dict(state, source, absent | shards)
        except RuntimeError as error:
            for name, value in before.items():
                if state.tensor(name).shape == value.shape:
                    state.tensor(name).detach().copy_(value)
            raise _misfit(source.location, problems or " ".join(str(error).split()).rstrip(".")) from error


def _set_by_hooks(state: LiveState, source: Source, names: list[str]) -> dict[str, Tensor]:
    """Return the weights among `names` that the module's load hooks set to something other than the saved value."""
    found = {}
    for name in (name for name in names if name not in state.sharded):
        weight = state.tensor(name).detach()
        saved = source.read(name).to(weight.dtype) if name in source.tensors else None
        if saved is None or saved.shape != weight.shape or tensor_bytes(saved) != tensor_bytes(weight):
            found[name] = weight.clone()
    return found


def _differing_computed(state: LiveState, source: Source) -> list[str]:
    """Return the names of computed `state_dict` entries (not parameters or buffers) that differ from `source`."""
    names = [name for name in state.tensors if state.owner(name) is None and name in source.tensors]
    with state.unwrapped():
        live = {uncompiled_name(key): value for key, value in state.module.state_dict().items()} if names else {}
    return [name for name in names if not torch.equal(live[name].cpu(), source.read(name).to(live[name].dtype))]


def _has_load_hooks(layer: nn.Module) -> bool:
    """Return whether loading a layer does more than copy its tensors. Hooks from `torch.distributed` are ignored."""
    hooks = (*layer._load_state_dict_pre_hooks.values(), *layer._load_state_dict_post_hooks.values())
    origins = (str(getattr(getattr(hook, "hook", hook), "__module__", "")) for hook in hooks)
    return (
        type(layer)._load_from_state_dict not in _USUAL_LOADERS
        or type(layer).set_extra_state is not nn.Module.set_extra_state
        or any(not origin.startswith("torch.distributed.") for origin in origins)
    )


def materialise_lazy(module: nn.Module, source: Source) -> None:
    """Materialise lazy layers from the saved tensors, as they have no shape before their first forward pass."""
    for key, tensor in module.state_dict(keep_vars=True).items():
        if is_lazy(tensor) and uncompiled_name(key) in source.tensors:
            tensor.materialize(source.tensors[uncompiled_name(key)].shape)
            tensor.detach().copy_(source.read(uncompiled_name(key)))


def _call_load_state_dict(state: LiveState, source: Source, left_out: Container[str]) -> None:
    """Call `load_state_dict` with every tensor not in `left_out`. Raise `RuntimeError` if the source does not fit."""
    with state.unwrapped():
        live = state.module.state_dict()
        keys = {uncompiled_name(key): key for key in live}
        omitted = {key for name, key in keys.items() if state.ties.get(name, name) in left_out}
        stored = source.ties | state.ties | {name: name for name in source.tensors}
        entries: Any = OrderedDict()
        for name, stored_name in stored.items():
            key = keys.get(name, name)
            if stored_name in source.tensors and key not in omitted:
                value = source.read(stored_name)
                is_half = isinstance(live.get(key), Tensor) and live[key].dtype in HALF_DTYPES
                entries[key] = value.to(live[key].dtype) if is_half else value
        entries |= {keys.get(name, name): values.unpack(value) for name, value in source.extra_state.items()}
        entries._metadata = dict(getattr(live, "_metadata", {}))
        if (versions := source.layer_versions) is not None:  # load hooks need each layer's saved version
            for path, each in entries._metadata.items():
                entries._metadata[path] = each | {"version": versions.get(uncompiled_name(f"{path}."), 1)}
        if not omitted:
            state.module.load_state_dict(entries)
            return
        missing, unexpected = state.module.load_state_dict(entries, strict=False) or ((), ())
        if unmatched := [*unexpected, *(key for key in missing if key not in omitted)]:
            raise RuntimeError(f"only one of them has {unmatched[0]}")

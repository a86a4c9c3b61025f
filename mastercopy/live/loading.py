"""Loading weights. It is strict: a source must hold exactly what the model holds."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.checkpoint.rank_buffers import with_own_buffers
from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.checkpoint.tensorfile import tensor_bytes
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.load_hooks import call_load_state_dict, has_load_hooks
from mastercopy.live.state import LiveState, uncompiled_name
from mastercopy.runtime import ranks


def differences(expected: Mapping[str, TensorInfo], found: Mapping[str, TensorInfo]) -> str:
    """Describe how the names and shapes that were found differ from those expected. Return "" if they do not."""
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
    """A view of a source whose tensors are tied as the model's are.

    Some formats record no ties, and store a tied tensor under each of its names.
    """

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


def load_weights(state: LiveState, source: Source, may_lack: Container[str] = ()) -> None:
    """Load a source's tensors into the model's masters and weights. Every rank must call this.

    Only the names in `may_lack` may be missing from the source.
    """
    source = _TiedLike(with_own_buffers(source, state.interchangeable_buffers()), state)
    absent = {name for name in state.tensors if name in may_lack and name not in source.tensors}
    problems = differences({name: info for name, info in state.tensors.items() if name not in absent}, source.tensors)
    has_hooks = has_load_hooks(state.module)
    if problems and not has_hooks:
        raise _misfit(source.location, problems)
    takes_part = has_hooks or bool(source.extra_state) or bool(ranks.union(_differing_computed(state, source)))
    # Shards must be in place before a hook derives anything from them.
    hooks_run_last = takes_part and bool(state.sharded)
    hooks_run_first = takes_part and (problems or not hooks_run_last)
    if hooks_run_first:
        _load_by_module(state, source, absent, problems)
        state.scan()
    writable = [name for name in state.tensors if name not in absent and state.owner(name) is not None]
    overruled = _set_by_hooks(state, source, writable) if hooks_run_first else {}
    with state.writing(), ranks.all_or_fail():
        for name in writable:
            if name in overruled:  # a hook has set this weight, and the master must match it
                state.write(name, overruled[name], state.store.dtype(state.tensor(name)) in HALF_DTYPES)
            else:
                state.write(name, source.read(name), name in source.widened)
                state.mark_rounded_at_start(name, name in source.rounded_at_start)
    if hooks_run_last:
        _load_by_module(state, source, absent, "")
    with ranks.all_or_fail():
        if takes_part and not has_hooks and (wrong := _differing_computed(state, source)):
            raise CheckpointError(
                f"{some_of(wrong)} could not be loaded: the model's state_dict computes them, and they did not take "
                "the saved values. Do not continue training this model. Load it before it is sharded."
            )


def _load_by_module(state: LiveState, source: Source, absent: set[str], problems: str) -> None:
    """Let the module load all that is not sharded. If names or shapes differ and it refuses them, undo that."""
    names = [name for name in state.tensors if name not in state.sharded] if problems else []
    before = {name: state.tensor(name).detach().to("cpu", copy=True) for name in names}
    shards = {name for name in state.sharded if source.tensors.get(name) == state.tensors[name]}
    with ranks.all_or_fail():
        try:
            call_load_state_dict(state, source, absent | shards)
        except RuntimeError as error:
            for name, value in before.items():
                if state.tensor(name).shape == value.shape:
                    state.tensor(name).detach().copy_(value)
            raise _misfit(source.location, problems or " ".join(str(error).split()).rstrip(".")) from error


def _set_by_hooks(state: LiveState, source: Source, names: list[str]) -> dict[str, Tensor]:
    """Return those of the weights `names` to which the module's own load has given other values than the saved ones."""
    found = {}
    for name in (name for name in names if name not in state.sharded):
        weight = state.tensor(name).detach()
        saved = source.read(name).to(weight.dtype) if name in source.tensors else None
        if saved is None or saved.shape != weight.shape or tensor_bytes(saved) != tensor_bytes(weight):
            found[name] = weight.clone()
    return found


def _differing_computed(state: LiveState, source: Source) -> list[str]:
    """Return the entries that the module computes for its `state_dict`, and that are not the saved ones."""
    names = [name for name in state.tensors if state.owner(name) is None and name in source.tensors]
    with state.unwrapped():
        live = {uncompiled_name(key): value for key, value in state.module.state_dict().items()} if names else {}
    return [name for name in names if not torch.equal(live[name].cpu(), source.read(name).to(live[name].dtype))]

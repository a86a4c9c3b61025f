"""Loading weights. It is strict: a source must hold exactly what the model holds."""

from collections.abc import Container, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.load_hooks import call_load_state_dict, has_load_hooks
from mastercopy.live.masters import HALF_DTYPES
from mastercopy.live.state import LiveState, plain_name
from mastercopy.rank_buffers import with_own_buffers
from mastercopy.sources.base import Source, TensorInfo, View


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


def check_match(expected: Mapping[str, TensorInfo], found: Mapping[str, TensorInfo], location: str) -> None:
    """Check that the tensors found in the source at `location` have the expected names and shapes."""
    if problems := differences(expected, found):
        remedy = "Check the path and the model's settings."
        raise CheckpointError(f"{location} does not fit the model: {problems}. {remedy}")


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

    def expected() -> dict[str, TensorInfo]:
        return {name: info for name, info in state.tensors.items() if name in source.tensors or name not in may_lack}

    def in_place() -> set[str]:
        """Return the tensors that we write ourselves, and those that stay as they are."""
        return {*_writable(state, source), *(state.tensors.keys() - expected().keys())}

    has_hooks = has_load_hooks(state.module)
    is_adapted = False
    if has_hooks and differences(expected(), source.tensors):  # the model may resize or rename what it is given
        with suppress(RuntimeError):
            call_load_state_dict(state, source, in_place())
            is_adapted = True
    if has_hooks and ranks.all_sum(is_adapted)[0] == ranks.world_size():
        state.scan()
    else:
        check_match(expected(), source.tensors, source.location)
    if unmatched := state.extra_state.keys() ^ source.extra_state.keys():
        raise CheckpointError(f"only one of the model and {source.location} has {some_of(sorted(unmatched))}.")

    writable = set(_writable(state, source))
    computed = [name for name in expected() if state.owner(name) is None]
    by_hooks = {name: state.read_weight(name) for name in expected() if name not in writable and name not in computed}
    with state.writing(), ranks.all_or_fail():
        for name in _writable(state, source):
            state.write(name, source.read(name), name in source.widened)
            state.mark_rounded_at_start(name, name in source.rounded_at_start)
        for name, weight in by_hooks.items():  # its master follows the weight that a hook has set
            state.write(name, weight, state.store.dtype(state.tensor(name)) in HALF_DTYPES)
    with ranks.all_or_fail():
        if source.extra_state or ((has_hooks or computed) and not state.is_sharded()):
            call_load_state_dict(state, source, in_place())
        _check_computed(state, source, [name for name in computed if name in source.tensors])


def _writable(state: LiveState, source: Source) -> list[str]:
    """Return the model's parameters and buffers that the source holds under the same name and shape."""
    found = (name for name in state.tensors if name in source.tensors and state.owner(name) is not None)
    return [name for name in found if source.tensors[name].shape == state.tensors[name].shape]


def _check_computed(state: LiveState, source: Source, names: list[str]) -> None:
    """Check that the entries which a module computes for its `state_dict` have taken the saved values."""
    with state.unwrapped():
        live = {plain_name(key): value for key, value in state.module.state_dict().items()} if names else {}
    if wrong := [name for name in names if not torch.equal(live[name].cpu(), source.read(name).to(live[name].dtype))]:
        raise CheckpointError(
            f"{some_of(wrong)} could not be loaded: the model's state_dict computes them, and they did not take "
            "the saved values. Do not continue training this model. Load it before it is sharded."
        )

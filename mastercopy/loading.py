"""Loading weights and optimizer state. It is strict: a source must hold exactly what the model holds."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live import optimizers, param_groups
from mastercopy.live.state import LiveState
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
    source = _TiedLike(source, state)
    expected = {name: info for name, info in state.tensors.items() if name in source.tensors or name not in may_lack}
    check_match(expected, source.tensors, source.location)
    computed = [name for name in expected if state.owner(name) is None]
    with state.writing(), ranks.all_or_fail():
        for name in expected:
            state.write(name, source.read(name), name in source.widened)
            state.mark_rounded_at_start(name, name in source.rounded_at_start)
    if computed:
        _load_computed(state, source, computed)


def _load_computed(state: LiveState, source: Source, names: list[str]) -> None:
    """Load the entries that a module computes for its `state_dict`, such as extra state, with `load_state_dict`."""

    def differing() -> list[str]:
        live = state.module.state_dict()
        return [name for name in names if not torch.equal(live[name].cpu(), source.read(name).to(live[name].dtype))]

    with ranks.all_or_fail(), state.unwrapped():
        if differing() and not state.is_collective:
            state.module.load_state_dict(state.module.state_dict() | {name: source.read(name) for name in names})
        if wrong := differing():
            raise CheckpointError(
                f"{some_of(wrong)} could not be loaded: the model's state_dict computes them, and they did not take "
                "the saved values. Do not continue training this model. Load it before it is sharded."
            )


def check_optimizer_fits(state: LiveState, source: Source) -> None:
    """Refuse state that the optimizer would ignore or misread. Call it before anything is loaded."""
    with ranks.all_or_fail():
        if state.unreachable_state:
            names = some_of(state.unreachable_state)
            raise CheckpointError(f"{source.location} cannot restore {names}. Load it without the optimizer.")
        if source.unread_state:
            raise CheckpointError(
                f"{source.location} lacks {some_of(source.unread_state)}, which its optimizer held and which could not "
                "be read. Load it without the optimizer."
            )
        saved_class = source.optimizer.class_name
        live_class = state.optimizer.class_name
        for group, described in zip(state.store.groups, state.optimizer.groups, strict=True):
            expected = optimizers.expected_keys(state.store.optimizer, group)
            for name in described["params"]:
                saved = {*source.moments.get(name, ()), *source.scalars.get(name, ())}
                if saved and not _fits(saved, expected, saved_class, live_class):
                    needs = "" if expected is None else f", which keeps {', '.join(sorted(expected)) or 'none'}"
                    raise CheckpointError(
                        f"the optimizer state in {source.location} does not fit this {live_class}{needs}: for {name}, "
                        f"{saved_class or 'the optimizer'} saved {', '.join(sorted(saved))}. "
                        "Use the optimizer and settings of the saved run, or load only the weights."
                    )


def _fits(saved: set[str], expected: frozenset[str] | None, saved_class: str, live_class: str) -> bool:
    """Return whether a parameter's saved state keys suit the optimizer. `expected` is None if its keys are unknown."""
    if expected is None:
        return saved_class in ("", live_class)
    surplus = saved - expected
    if saved_class == live_class:  # a program may store its own values beside the optimizer's
        surplus &= set(optimizers.OPTIONAL_STATE_KEYS.values())
    return expected <= saved and not surplus


def load_optimizer(state: LiveState, source: Source, keep: Container[str] = ()) -> None:
    """Load the optimizer's state and the settings of its groups, except the settings named in `keep`."""
    has_state = source.moments.keys() | source.scalars.keys()
    untrained = [name for name in state.tensors if name in has_state and not state.is_trained(name)]
    fresh = [name for name in state.tensors if name not in has_state and state.is_trained(name)]
    if untrained:
        ranks.warn(f"{source.location} holds optimizer state for parameters not trained here: {some_of(untrained)}.")
    if has_state and fresh:
        ranks.warn(f"{source.location} holds no optimizer state for {some_of(fresh)}, which start without any.")
    with ranks.all_or_fail():
        params = state.optimizer_state.optimizer_params.values()
        device = next((param.device for param in params), torch.device("cpu"))
        param_groups.restore(state.store.groups, state.optimizer, source.optimizer, keep, device)
        state.write_optimizer(source)

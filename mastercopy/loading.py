"""Strict loading: a source must hold what the model holds, no more and no less."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live import optimizers, param_groups
from mastercopy.live.state import LiveState
from mastercopy.sources.base import Source, TensorInfo
from mastercopy.sources.views import View


def check_match(wanted: Mapping[str, TensorInfo], offered: Mapping[str, TensorInfo], location: str) -> None:
    misshapen = [
        f"{name} is {list(offered[name].shape)} there and {list(info.shape)} here"
        for name, info in wanted.items()
        if name in offered and offered[name].shape != info.shape
    ]
    findings = {
        "missing": [name for name in wanted if name not in offered],
        "unexpected": [name for name in offered if name not in wanted],
        "wrong shape": misshapen,
    }
    if problems := "; ".join(f"{label}: {some_of(names)}" for label, names in findings.items() if names):
        raise CheckpointError(
            f"{location} does not fit the model: {problems}. Check the path and the model's settings."
        )


class _TiedLike(View):
    """A source with the model's ties. Some formats record none, and store a tied tensor under each of its names."""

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
    source = _TiedLike(source, state)
    wanted = {name: info for name, info in state.tensors.items() if name in source.tensors or name not in may_lack}
    check_match(wanted, source.tensors, source.location)
    computed = [name for name in wanted if state.owner(name) is None]
    with state.writing(), ranks.all_or_fail():
        for name in wanted:
            state.write(name, source.read(name), name in source.widened)
            state.mark_rounded_at_start(name, name in source.rounded_at_start)
    if computed:
        _load_computed(state, source, computed)


def _load_computed(state: LiveState, source: Source, names: list[str]) -> None:
    """Entries that a module makes for its `state_dict`, such as extra state, go back through its own code."""

    def differing() -> list[str]:
        entries = state.module.state_dict()
        return [
            name for name in names if not torch.equal(entries[name].cpu(), source.read(name).to(entries[name].dtype))
        ]

    with ranks.all_or_fail(), state.unwrapped():
        if differing() and not state.is_collective:
            state.module.load_state_dict(state.module.state_dict() | {name: source.read(name) for name in names})
        if wrong := differing():
            raise CheckpointError(
                f"{some_of(wrong)} could not be loaded: the model's state_dict computes them, and they did not take "
                "the saved values. Do not train on with this model. Load it before it is sharded."
            )


def check_optimizer_fits(state: LiveState, source: Source) -> None:
    """Refuse state that the optimizer would ignore or misread. Call it before anything is loaded."""
    with ranks.all_or_fail():
        if state.foreign_state:
            raise CheckpointError(
                f"{source.location} cannot restore {some_of(state.foreign_state)}. Load it without the optimizer."
            )
        if source.unread_state:
            raise CheckpointError(
                f"{source.location} lacks {some_of(source.unread_state)}, which its optimizer held and which could not "
                "be read. Load it without the optimizer."
            )
        for group, described in zip(state.store.groups, state.optimizer.groups, strict=True):
            expected = optimizers.expected_keys(state.store.optimizer, group)
            for name in described["params"]:
                saved = {*source.moments.get(name, ()), *source.scalars.get(name, ())}
                if saved and not _fits(saved, expected, source.optimizer.class_name, state.optimizer.class_name):
                    raise _misfit(state, source, name, saved, expected)


def _fits(saved: set[str], expected: frozenset[str] | None, saved_class: str, live_class: str) -> bool:
    if expected is None:
        return saved_class in ("", live_class)
    surplus = saved - expected
    if saved_class == live_class:  # a program may file values of its own beside the optimizer's
        surplus &= set(optimizers.SWITCHES.values())
    return expected <= saved and not surplus


def _misfit(
    state: LiveState, source: Source, name: str, saved: set[str], expected: frozenset[str] | None
) -> CheckpointError:
    needs = "" if expected is None else f", which keeps {', '.join(sorted(expected)) or 'none'}"
    return CheckpointError(
        f"the optimizer state in {source.location} does not fit this {state.optimizer.class_name}{needs}: for {name}, "
        f"{source.optimizer.class_name or 'the optimizer'} saved {', '.join(sorted(saved))}. "
        "Use the optimizer and settings of the saved run, or load only the weights."
    )


def load_optimizer(state: LiveState, source: Source, keep: Container[str] = ()) -> None:
    """Set the optimizer's state, and the values in its groups but those under the keys in `keep`."""
    has_state = source.moments.keys() | source.scalars.keys()
    if untrained := [name for name in state.tensors if name in has_state and not state.is_trained(name)]:
        ranks.warn(f"{source.location} holds optimizer state for parameters not trained here: {some_of(untrained)}.")
    if has_state and (fresh := [name for name in state.tensors if state.is_trained(name) and name not in has_state]):
        ranks.warn(f"{source.location} holds no optimizer state for {some_of(fresh)}, which start without any.")
    with ranks.all_or_fail():
        device = next((holder.device for holder in state.optimizer_state.holders.values()), torch.device("cpu"))
        param_groups.restore(state.store.groups, state.optimizer, source.optimizer, keep, device)
        state.write_optimizer(source)

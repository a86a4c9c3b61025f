"""Loading an optimizer's state and settings, after checking that the optimizer can resume from them."""

from collections.abc import Container
from functools import cache, partial
from typing import Any

import torch

from mastercopy.checkpoint import param_groups, values
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live import optimizers
from mastercopy.live.optimizer_state import RECOMPUTED
from mastercopy.live.state import LiveState
from mastercopy.runtime import ranks

_TRIAL_SIZE = 256  # a dummy parameter's longest side; some optimizers treat smaller matrices as vectors


def check_optimizer_fits(state: LiveState, source: Source, keep: Container[str] = ()) -> None:
    """Raise if the optimizer would ignore or misread the state in `source`. Call this before loading anything."""
    with ranks.all_or_fail():
        if state.unreachable_state:
            names = some_of(state.unreachable_state)
            raise CheckpointError(f"{source.location} cannot restore {names}. Load it without the optimizer.")
        if source.unread_state:
            raise CheckpointError(
                f"{source.location} lacks {some_of(source.unread_state)}, which its optimizer held and which could not "
                "be read. Load it without the optimizer."
            )
        settings, _ = param_groups.saved_settings(state.optimizer, source.optimizer, keep)
        for group, described, saved in zip(state.store.groups, state.optimizer.groups, settings, strict=True):
            optimizer = state.store.optimizer_of(group)
            as_loaded = group | {key: values.decode(value) for key, value in saved.items()}
            _check_keys(optimizer, as_loaded, described["params"], state, source)
        _check_flat_scalars(state, source)


def _check_keys(optimizer: Any, group: dict[str, Any], names: list[str], state: LiveState, source: Source) -> None:
    """Check that the saved state of a group's parameters has the keys that the optimizer will look for."""
    live_class = type(optimizer).__name__
    saved_classes = source.optimizer.classes_by_param()
    expected = optimizers.expected_keys(optimizer, group)
    keys_for_shape = cache(partial(optimizers.keys_for_shape, optimizer, group))
    for name in names:
        saved = {*source.moments.get(name, ()), *source.scalars.get(name, ())}
        saved_class = saved_classes.get(name, "")
        if saved and not _fits(saved, expected, saved_class, live_class):
            needs = "" if expected is None else f", which keeps {', '.join(sorted(expected)) or 'none'}"
            raise CheckpointError(
                f"the optimizer state in {source.location} does not fit this {live_class}{needs}: for {name}, "
                f"{saved_class or 'the optimizer'} saved {', '.join(sorted(saved))}. "
                "Use the optimizer and settings of the saved run, or load only the weights."
            )
        if saved and expected is None:
            shape = tuple(min(size, _TRIAL_SIZE) for size in state.optimizer_state.optimizer_params[name].shape)
            # An optimizer may drop keys after its first step, so require only the keys that a vector would not get.
            needed, for_a_vector = keys_for_shape(shape[-2:]), keys_for_shape((_TRIAL_SIZE,))
            if lacking := sorted((needed or set()) - (for_a_vector or needed or set()) - saved):
                raise CheckpointError(
                    f"the optimizer state in {source.location} cannot be continued under this engine: {live_class} "
                    f"needs {name}.{lacking[0]}, which it did not keep while the parameter was part of a flat vector. "
                    "Resume under the engine that saved it, or load only the weights."
                )


def _check_flat_scalars(state: LiveState, source: Source) -> None:
    """Raise if parameters that share one flat vector were saved with different values of an optimizer scalar.

    A flat vector has one value per scalar. Parameters with different step counts are not compared.
    """
    seen: dict[tuple[int, str, float | None], float] = {}
    for name, param in state.optimizer_state.optimizer_params.items():
        scalars = source.scalars.get(name, {})
        for key in scalars.keys() - RECOMPUTED:
            if seen.setdefault((id(param), key, scalars.get("step")), scalars[key]) != scalars[key]:
                raise CheckpointError(
                    f"the optimizer state in {source.location} cannot be continued under this engine: {name} has a "
                    f"{key} of its own, and the engine joins it with other parameters in one flat vector. "
                    "Resume under the engine that saved it, or load only the weights."
                )


def _fits(saved: set[str], expected: frozenset[str] | None, saved_class: str, live_class: str) -> bool:
    """Return whether a parameter's saved state keys suit the optimizer. `expected` is None for an unknown optimizer."""
    if expected is None:
        return saved_class in ("", live_class)
    surplus = saved - expected
    if saved_class == live_class:  # allow extra keys, which the user's code may have added to the state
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

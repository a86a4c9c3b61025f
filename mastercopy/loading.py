"""Strict loading: a source must hold what the model holds, no more and no less."""

from collections.abc import Container, Mapping

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.state import LiveState
from mastercopy.sources.base import Source, TensorInfo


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


def load_weights(state: LiveState, source: Source, may_lack: Container[str] = ()) -> None:
    wanted = {name: info for name, info in state.tensors.items() if name in source.tensors or name not in may_lack}
    check_match(wanted, source.tensors, source.location)
    state.begin_writing()
    with ranks.together():
        for name in wanted:
            state.write(name, source.read(name), name in source.widened)


def load_optimizer(state: LiveState, source: Source) -> None:
    trained = [name for name in state.tensors if state.is_trained(name)]
    has_state = source.moments.keys() | source.scalars.keys()
    if untrained := [name for name in state.tensors if name in has_state and name not in trained]:
        ranks.warn(f"{source.location} holds optimizer state for parameters not trained here: {some_of(untrained)}.")
    if has_state and (fresh := [name for name in trained if name not in has_state]):
        ranks.warn(f"{source.location} holds no optimizer state for {some_of(fresh)}, which start without any.")
    with ranks.together():
        state.write_optimizer(source)

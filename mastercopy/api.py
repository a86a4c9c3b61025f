"""The library's public functions. In a distributed job every rank calls them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.masters import note_fp32
from mastercopy.live.recovery import recover, recover_frozen
from mastercopy.live.state import LiveState
from mastercopy.live.zero import is_partitioned
from mastercopy.loading import load_optimizer, load_weights
from mastercopy.runfolder import locate
from mastercopy.saving import Save
from mastercopy.sources.native import NativeCheckpoint


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None, *, extra: Any = None) -> None:
    """Write the fp32 masters, the optimizer's state if one is given, and the JSON value `extra` to a folder."""
    with ranks.together():
        try:
            extra = json.loads(json.dumps(extra))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"`extra` must be a JSON value, as a checkpoint holds no pickle: {error}.") from error
    state = _readable(model, optimizer)
    if optimizer is not None and state.unsaved_optimizer_state:
        raise CheckpointError(
            f"optimizer state that lacks its parameter's shape cannot be saved: "
            f"{some_of(state.unsaved_optimizer_state)}. Save without the optimizer."
        )
    record = {"extra": extra, "has_optimizer": optimizer is not None}
    Save(Path(path).resolve(), state, record, with_optimizer=optimizer is not None).now()
    _warn_of_widened(state)


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None) -> Any:
    """Set the masters and weights, and the optimizer's state if one is given. Returns the saved `extra`."""
    source = NativeCheckpoint(Path(ranks.decided_once(lambda: str(locate(path)))))
    if optimizer is not None and not source.record.get("has_optimizer"):
        raise CheckpointError(f"{source.location} was saved without an optimizer. Load it without one.")
    state = LiveState(model, optimizer)
    load_weights(state, source)
    if optimizer is not None:
        load_optimizer(state, source)
    return source.record.get("extra")


def fp32_state_dict(model: nn.Module, optimizer: Any = None) -> dict[str, Tensor]:
    """Copies of the whole fp32 masters, on the CPU of every rank. Tied names share one tensor."""
    state = _readable(model, optimizer)
    tensors = {name: state.read(name).to("cpu", copy=True) for name in state.tensors}
    _warn_of_widened(state)
    return tensors | {alias: tensors[name] for alias, name in state.ties.items()}


@contextmanager
def whole_fp32(model: nn.Module, optimizer: Any = None, *, on_this_rank: bool = True) -> Iterator[Any]:
    """Gives the bare module, whose tensors inside the block are whole fp32 copies on the CPU.

    A rank that will not look at them saves their memory with `on_this_rank=False`.
    """
    state = _readable(model, optimizer)
    copies: dict[int, Tensor] = {}
    for name in state.tensors:
        value, live = state.read(name), state.tensor(name)
        if on_this_rank:
            value = value.to("cpu", copy=True)
            copies[id(live)] = nn.Parameter(value, live.requires_grad) if isinstance(live, nn.Parameter) else value
    _warn_of_widened(state)
    tables = [table for module in state.module.modules() for table in (module._parameters, module._buffers)]
    swaps = [(table, key, live) for table in tables for key, live in table.items() if id(live) in copies]
    try:
        for table, key, live in swaps:
            table[key] = copies[id(live)]
        yield state.module
    finally:
        for table, key, live in swaps:
            table[key] = live


def remember_fp32(model: nn.Module) -> None:
    """Note a model's fp32 values in host memory, before an engine rounds them. Frozen ones are saved from the note."""
    for tensor in model.state_dict(keep_vars=True).values():
        if isinstance(tensor, Tensor) and not is_partitioned(tensor):
            note_fp32(tensor)


def restore_fp32(model: nn.Module, optimizer: Any = None) -> None:
    """Once the engine is built, undo its rounding of the masters, from the notes or the model's source files."""
    state = LiveState(model, optimizer)
    recover(state, list(state.tensors))


def _readable(model: nn.Module, optimizer: Any) -> LiveState:
    state = LiveState(model, optimizer)
    recover_frozen(state)
    return state


def _warn_of_widened(state: LiveState) -> None:
    if widened := sorted({name for names in ranks.gather(sorted(state.widened)) for name in names}):
        ranks.warn(
            f"only half precision was to be had for {some_of(widened)}. "
            "Call mastercopy.remember_fp32(model) before the model is rounded."
        )

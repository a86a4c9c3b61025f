"""The library's public functions. In a distributed job every rank calls them."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.masters import note_fp32
from mastercopy.live.state import LiveState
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
    state = LiveState(model, optimizer)
    if optimizer is not None and state.unsaved_optimizer_state:
        raise CheckpointError(
            f"optimizer state that lacks its parameter's shape cannot be saved: "
            f"{some_of(state.unsaved_optimizer_state)}. Save without the optimizer."
        )
    record = {"extra": extra, "has_optimizer": optimizer is not None}
    Save(Path(path).resolve(), state, record, with_optimizer=optimizer is not None).now()
    if state.widened:
        ranks.warn(
            f"only half precision was to be had for {some_of(sorted(state.widened))}; the manifest says so. "
            "Call mastercopy.remember_fp32(model) before the model is rounded."
        )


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
    state = LiveState(model, optimizer)
    tensors = {name: state.read(name).to("cpu", copy=True) for name in state.tensors}
    return tensors | {alias: tensors[name] for alias, name in state.ties.items()}


def remember_fp32(model: nn.Module) -> None:
    """Note the fp32 values of frozen parameters and buffers, before an engine rounds them."""
    for tensor in model.state_dict(keep_vars=True).values():
        if isinstance(tensor, Tensor) and not tensor.requires_grad:
            note_fp32(tensor)

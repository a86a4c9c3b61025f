"""The library's public functions. In a distributed job every rank calls them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from mastercopy.checkpoint import values
from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.saving import save_to
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, Unsupported, some_of
from mastercopy.live.loading import load_weights, materialise_lazy
from mastercopy.live.masters import back_up_fp32
from mastercopy.live.optimizer_loading import check_optimizer_fits, load_optimizer
from mastercopy.live.recovery import recover, recover_frozen, warn_of_widened
from mastercopy.live.state import LiveState
from mastercopy.live.whole import whole_module
from mastercopy.live.wrappers import unwrap
from mastercopy.live.zero import is_partitioned
from mastercopy.runs.locating import locate, locate_remote
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.location import Url, as_location


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None, *, extra: Any = None) -> None:
    """Save the fp32 master weights, optimizer state and `extra` to a folder or URL. `optimizer` may be a list."""
    with ranks.all_or_fail():
        place = as_location(path)
        extra = _packed(extra)
    state = LiveState(model, optimizer)
    recover_frozen(state, state.tensors)
    record = {"extra": extra, "has_optimizer": bool(optimizer)}
    if len(ranks.distinct(extra)) > 1:
        record["extra"], *record["extra_of_other_ranks"] = ranks.gather(extra)
    save_to(place, state, record, {}, with_optimizer=bool(optimizer))
    warn_of_widened(state)


def _packed(extra: Any) -> Any:
    """Return `extra` as JSON. Raise if it would not come back unchanged, or is too large."""
    try:
        text = json.dumps(values.pack(extra))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"`extra` would not come back as it was given, as a checkpoint holds no pickle: {error}. Nothing was "
            "saved. Use numbers, strings, bytes, tensors, arrays, lists, tuples, sets and dicts."
        ) from error
    if len(text) > manifest.MAX_BYTES:
        raise CheckpointError(
            f"`extra` takes {len(text) / 2**20:.1f} MiB as JSON, and a manifest holds {manifest.MAX_BYTES >> 20} MiB. "
            "Nothing was saved. Keep large values in a file of their own."
        )
    return json.loads(text)


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Any = None, *, extra_of_rank: int | None = None
) -> Any:
    """Load a checkpoint into the model and optimizer, and return the saved `extra`. `optimizer` may be a list.

    As with `optimizer.load_state_dict`, each parameter group gets its saved rate and settings.
    If the ranks saved different values of `extra`, each rank gets its own. `extra_of_rank` picks one rank's instead.
    """
    source = open_native(as_location(ranks.run_on_rank_0(lambda: _locate_native(path))), bool(optimizer))
    try:
        if optimizer and not source.record.get("has_optimizer"):
            raise CheckpointError(f"{source.location} was saved without an optimizer. Load it without one.")
        with ranks.all_or_fail():
            extra = _own_extra(source, extra_of_rank, continues=bool(optimizer))
            materialise_lazy(unwrap(model), source)
        state = LiveState(model, optimizer)
        if optimizer:
            check_optimizer_fits(state, source)
        base = state.frozen & set(source.record.get("left_out", ()))  # a Trainer saves an adapter without its base
        load_weights(state, source, may_lack=base)
        if base:
            ranks.warn(f"{source.location} leaves out frozen weights, which stay as they are: {some_of(sorted(base))}.")
        if optimizer:
            load_optimizer(state, source)
        if optimizer and not source.optimizer.groups:
            ranks.warn(f"{source.location} holds no parameter groups. Set the rate that the run had reached yourself.")
    finally:
        source.discard()
    return values.unpack(extra)


def _own_extra(source: Source, rank: int | None, continues: bool) -> Any:
    """Return the `extra` saved by `rank`, or by this rank. A single process loading only weights gets rank 0's."""
    by_rank = [source.record.get("extra"), *source.record.get("extra_of_other_ranks", ())]
    if len(by_rank) == 1:
        return by_rank[0]
    problem = f"each of the {len(by_rank)} ranks that saved {source.location} gave its own `extra`"
    if rank is None and len(by_rank) != ranks.world_size() and (continues or ranks.world_size() > 1):
        raise CheckpointError(f"{problem}. Load it on {len(by_rank)} ranks, or choose one, as in extra_of_rank=0.")
    if rank is not None and rank not in range(len(by_rank)):
        raise CheckpointError(f"{problem}, so extra_of_rank must be from 0 to {len(by_rank) - 1}.")
    return by_rank[ranks.rank() if rank is None else rank]


def fp32_state_dict(model: nn.Module, optimizer: Any = None) -> dict[str, Any]:
    """Return unsharded CPU copies of the fp32 master weights, on every rank. Tied names share one tensor."""
    state = _checked_state(model, optimizer)
    tensors = {name: state.read(name).to("cpu", copy=True) for name in state.tensors}
    warn_of_widened(state)
    tied = {alias: tensors[name] for alias, name in state.ties.items()}
    return tensors | tied | {name: values.unpack(value) for name, value in state.extra_state.items()}


@contextmanager
def whole_fp32(model: nn.Module, optimizer: Any = None, *, on_this_rank: bool = True) -> Iterator[Any]:
    """Yield the unwrapped module. Inside the block, its tensors are unsharded fp32 copies on the CPU.

    A rank that does not need the tensors can pass `on_this_rank=False` to save the memory.
    """
    state = _checked_state(model, optimizer)
    with whole_module(state, state.tensors, on_this_rank) as module:
        warn_of_widened(state)
        yield module


def remember_fp32(model: nn.Module) -> None:
    """Back up a model's fp32 values in host memory before an engine rounds them.

    Frozen weights are later saved from this backup.
    """
    for tensor in model.state_dict(keep_vars=True).values():
        if isinstance(tensor, Tensor) and not is_partitioned(tensor):
            back_up_fp32(tensor)


def restore_fp32(model: nn.Module, optimizer: Any = None) -> None:
    """Restore master weights that an engine rounded, from the fp32 backups or the model's source files.

    Call it once the engine is built. An engine or optimizer whose state could not be saved is refused here, before
    training starts.
    """
    state = LiveState(model, optimizer)
    if optimizer is not None and state.unreachable_state:
        names = some_of(state.unreachable_state)
        raise Unsupported(f"this optimizer is not supported: no checkpoint could hold {names}.")
    recover(state, state.tensors)


def _locate_native(path: str | os.PathLike[str]) -> str:
    place = as_location(path)
    if isinstance(place, Url):
        if found := locate_remote(place):
            return str(found)
        raise CheckpointError(f"{place} holds no mastercopy checkpoint. Check the URL, or use `mastercopy import`.")
    folder = locate(place)
    if (folder / "trainer_state.json").is_file() and not (folder / manifest.FILE_NAME).exists():
        raise CheckpointError(f"{folder} is a Trainer's folder. Convert it first, with `mastercopy import`.")
    return str(folder)


def _checked_state(model: nn.Module, optimizer: Any) -> LiveState:
    state = LiveState(model, optimizer)
    recover_frozen(state, state.tensors)
    state.check(state.tensors, with_optimizer=False)
    return state

"""Where a load writes this rank's share of a model's masters and moments, piece by piece."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.checkpoint.shares import UNCUT, Share, Target
from mastercopy.checkpoint.split import Split
from mastercopy.live.checks import CheckedState, Written
from mastercopy.live.holdings import share_of
from mastercopy.live.masters import master_of, set_master
from mastercopy.live.notes import notes
from mastercopy.live.store import Piece


def _split_of(state: CheckedState, name: str) -> Split | None:
    split = state.splits.get(name)
    return split if isinstance(split, Split) else None


def nowhere(state: CheckedState, name: str) -> Target:
    """Return the target of a rank that needs nothing of a tensor."""
    return Target(Share(), _split_of(state, name), lambda offset, values: None)


def for_whole(state: CheckedState, name: str, write: Callable[[Tensor], None]) -> Target:
    """Return a target that takes a tensor in one piece, for a layout that cannot be written by ranges."""
    shape = state.tensors[name].shape
    share = Share(UNCUT, 0, math.prod(shape))
    return Target(share, _split_of(state, name), lambda _, values: write(values.view(shape)))


def _is_writable(piece: Piece) -> bool:
    is_plain = type(piece.values) in (Tensor, nn.Parameter)
    return is_plain and piece.start is not None and piece.values.is_contiguous()


def for_moment(state: CheckedState, name: str, key: str, local: Tensor) -> Target | None:
    """Return None if the moment must be written whole."""
    piece = state.store.piece(state.tensor(name), local, key)
    place = share_of(state, name, piece)
    if not (place and _is_writable(piece)):
        return None

    def write(offset: int, values: Tensor) -> None:
        piece.values.view(-1)[offset : offset + len(values)].copy_(values)

    return Target(*place, write, piece.values.view(-1))


def for_master(state: CheckedState, name: str, widened: bool, written: list[Written]) -> Target | None:
    """Return a target that sets a tensor's weight, and its master or fp32 backup. Return None if it cannot.

    `widened` says that the values were upcast from half precision. Each range that is set is added to `written`.
    """
    store, tensor = state.store, state.tensor(name)
    master, weight = store.live_master(tensor), store.writable_weight(tensor)
    if weight is None:
        return None
    own = weight if master is None else store.piece(tensor, master)
    place = share_of(state, name, own)
    needs_backup = master is None and weight.values.dtype in HALF_DTYPES and not notes(tensor).get("for_inference")
    backup_shape = store.backup_shape(tensor) if needs_backup else ()
    if not (place and _is_writable(own) and _is_writable(weight)) or backup_shape is None:
        return None
    start = place[0].start
    weights = weight.values.view(-1)[start - (weight.start or 0) :]
    copies = [] if master is None else [own.values.view(-1)]  # the fp32 values: the master, or a backup

    def back_up(length: int) -> None:
        set_master(tensor, backup := torch.zeros(backup_shape, dtype=torch.float32, device="cpu"))
        copies.append(backup.view(-1))
        copies[0][:length].copy_(weights[:length])

    if master is not master_of(tensor):
        set_master(tensor, None)
    # A frozen tensor needs no backup for as long as its weight holds its values exactly.
    if needs_backup and not (widened and name in state.frozen and store.optimizer_param(tensor) is None):
        back_up(0)

    def write(offset: int, values: Tensor) -> None:
        part = slice(offset, offset + len(values))
        on_device = values.to(weights.device)
        rounded = on_device.to(weights.dtype)
        weights[part].copy_(rounded)
        written.append(Written.of(start + offset, rounded))
        if needs_backup and not copies and not fits_in(on_device, weights.dtype):
            back_up(offset)
        for copy in copies:
            copy[part].copy_(values if copy.is_cpu else on_device)

    return Target(*place, write, own.values.view(-1))

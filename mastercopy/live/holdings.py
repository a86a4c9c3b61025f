"""What this rank holds of a model's masters and moments, as a save reads it."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in, stored_dtype
from mastercopy.checkpoint.shares import Holding, Share, piece_ranges
from mastercopy.checkpoint.split import Split
from mastercopy.checkpoint.tensorfile import flattened
from mastercopy.live.checks import CheckedState
from mastercopy.live.dtensor import local_values
from mastercopy.live.masters import master_of
from mastercopy.live.notes import notes
from mastercopy.live.store import Piece, best_fp32_weight
from mastercopy.runtime import ranks


def share_of(state: CheckedState, name: str, piece: Piece) -> tuple[Share, Split | None] | None:
    """Return where a piece lies in the whole tensor. Return None if it is not one range of one of our shards."""
    split = state.splits.get(name)
    if piece.start is None or not isinstance(split, Split | None):
        return None
    return Share(dist.get_rank(split.group) if split else 0, piece.start, piece.values.numel()), split


def of_whole(value: Tensor) -> Holding:
    return Holding(Share(length=value.numel()), None, flattened(value).__getitem__)


def of_moment(state: CheckedState, name: str, key: str) -> Holding | None:
    piece = state.store.piece(state.tensor(name), state.local_moment(name, key), key)
    if not (place := share_of(state, name, piece)):
        return None
    values = flattened(piece.values)
    return Holding(*place, lambda part: values[part].to(stored_dtype(values.dtype)))


def of_master(state: CheckedState, name: str) -> Holding | None:
    """Reading the result adds the tensor to `state.widened`, if this rank has only half precision for its share."""
    store, tensor = state.store, state.tensor(name)
    master = store.live_master(tensor)
    piece = store.weight_piece(tensor) if master is None else store.piece(tensor, master)
    if not (place := share_of(state, name, piece)):
        return None
    values = flattened(piece.values)
    backup = master_of(tensor) if master is None else None
    if backup is not None:
        backup = local_values(backup)
        backup = flattened(backup)[piece.start if backup.shape == store.shape(tensor) else 0 :]

    def read(part: slice) -> Tensor:
        value, is_exact = best_fp32_weight(values[part], None if backup is None else backup[part])
        if not is_exact:
            state.widened.add(name)
        return value

    return Holding(*place, read)


def still_widened(state: CheckedState, names: Iterable[str]) -> list[str]:
    """Name the tensors that were loaded from half precision, and still fit it in every rank's share.

    Every rank must call this.
    """
    names = list(names)
    misfits = ranks.all_sum(*(not _fits(state, name, dtype) for name in names for dtype in HALF_DTYPES))
    return [name for name, *counts in zip(names, misfits[::2], misfits[1::2], strict=True) if not all(counts)]


def _fits(state: CheckedState, name: str, dtype: torch.dtype) -> bool:
    tensor = state.tensor(name)
    is_bare_half = state.store.dtype(tensor) in HALF_DTYPES and master_of(tensor) is None
    if not notes(tensor).get("loaded_from_half") or (is_bare_half and state.store.live_master(tensor) is None):
        return False  # a save finds by itself that a tensor has only half precision
    holding = of_master(state, name)
    return holding is not None and all(
        fits_in(holding.read(part), dtype) for part in piece_ranges(holding.share.length)
    )

"""The fp32 value of a half-precision tensor: its master, or a backup from before it was rounded."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.live.notes import note, notes


def master_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor's fp32 master or backup, or None if it has neither."""
    return notes(tensor).get("master")


def set_master(tensor: Tensor, master: Tensor | None) -> None:
    note(tensor, master=master)


def back_up_fp32(tensor: Tensor) -> None:
    """Keep a copy, in host memory, of an fp32 tensor that is about to be rounded."""
    if tensor.dtype == torch.float32 and tensor.numel() and not tensor.is_meta:
        set_master(tensor, tensor.detach().to("cpu", copy=True))


def back_up_written(tensor: Tensor, value: Tensor) -> None:
    """Keep an fp32 copy of the `value` that a half-precision tensor was just set to, unless it is for inference."""
    if tensor.dtype in HALF_DTYPES and not notes(tensor).get("for_inference"):
        set_master(tensor, value.to("cpu", torch.float32, copy=True))


def drop_backup_that_fits(tensor: Tensor, dtype: torch.dtype) -> None:
    """Free a backup that adds nothing to the weight, as that of a frozen bf16 model which runs in bf16."""
    backup = master_of(tensor)
    if backup is not None and not backup.requires_grad and fits_in(backup, dtype):
        set_master(tensor, None)


def skip_fp32_backups(tensors: Iterable[Tensor]) -> None:
    """Mark tensors that will be neither trained nor saved, so that loading them keeps no fp32 backups."""
    for tensor in tensors:
        note(tensor, for_inference=True)


def best_fp32_value(half: Tensor, backup: Tensor | None) -> tuple[Tensor, bool]:
    """Return the fp32 value of `half`, and whether all of it is exact.

    Each element comes from the backup if that still rounds to `half`, and is otherwise widened from `half`.
    """
    if backup is None:
        return half.float(), False
    backup = backup.detach().to(half.device)
    still_valid = backup.to(half.dtype) == half
    return (backup, True) if still_valid.all() else (torch.where(still_valid, backup, half.float()), False)

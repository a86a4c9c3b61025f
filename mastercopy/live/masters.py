"""The fp32 value kept for a half-precision tensor: the optimizer's master, or a backup made before rounding."""

from collections.abc import Iterable

import torch
from torch import Tensor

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


def skip_fp32_backups(tensors: Iterable[Tensor]) -> None:
    """Mark tensors that will be neither trained nor saved, so that loading them keeps no fp32 backups."""
    for tensor in tensors:
        note(tensor, for_inference=True)


def best_fp32_value(half: Tensor, backup: Tensor | None) -> tuple[Tensor, bool]:
    """Return the fp32 value of `half`, and whether all of it is exact.

    Each element comes from `backup` if it still rounds to the element of `half`. Other elements are upcast from `half`.
    """
    if backup is None:
        return half.float(), False
    backup = backup.detach().to(half.device)
    still_valid = backup.to(half.dtype) == half
    return (backup, True) if still_valid.all() else (torch.where(still_valid, backup, half.float()), False)

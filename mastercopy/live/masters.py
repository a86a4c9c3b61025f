"""The fp32 value behind a half-precision tensor.

It hangs on the tensor itself, so code that is given only the model finds it. While an optimizer
updates it, it requires a gradient. Otherwise it is a note of what the tensor was before rounding.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def master_of(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "fp32_master", None)


def set_master(tensor: Any, master: Tensor | None) -> None:
    tensor.fp32_master = master


def back_up_fp32(tensor: Tensor) -> None:
    """Keep the value of a tensor that is about to be rounded. Notes live in host memory."""
    if tensor.dtype == torch.float32 and tensor.numel() and not tensor.is_meta:
        set_master(tensor, tensor.detach().to("cpu", copy=True))


def back_up_written(tensor: Tensor, value: Tensor) -> None:
    """Keep the value from which a half-precision tensor was just set, unless that will never be read."""
    if tensor.dtype in HALF_DTYPES and not getattr(tensor, "for_inference", False):
        set_master(tensor, value.to("cpu", torch.float32, copy=True))


def skip_fp32_backups(tensors: Iterable[Any]) -> None:
    """Mark tensors that will be neither trained nor saved."""
    for tensor in tensors:
        tensor.for_inference = True


def best_fp32_value(half: Tensor, noted: Tensor | None) -> tuple[Tensor, bool]:
    """The fp32 value of `half`, and whether it is exact. A note counts only where it still rounds to `half`."""
    if noted is None:
        return half.float(), False
    noted = noted.detach().to(half.device)
    current = noted.to(half.dtype) == half
    return (noted, True) if current.all() else (torch.where(current, noted, half.float()), False)


def fits_in(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)

"""Helpers for half precision: the dtype that a checkpoint stores, and tests for exact rounding."""

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


def rounds_to(original: Tensor, rounded: Tensor) -> bool:
    """Return whether rounding `original` to fp16 or to bf16 yields exactly `rounded`."""
    rounds = (torch.equal(original.to(half).to(rounded.dtype), rounded) for half in HALF_DTYPES)
    return original.shape == rounded.shape and any(rounds)


def fits_in(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)

"""The dtypes and the loss scaler that the precision flags ask for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from arguments import Settings
from fp16 import DynamicLossScaler, LossScaler
from mastercopy.device import current_device


def compute_dtype(args: Settings) -> torch.dtype:
    if args.fp16:
        return torch.float16
    return torch.bfloat16 if args.bf16 else torch.float32


def fp32_patterns(args: Settings) -> list[str]:
    """Return the patterns of the layers that stay in fp32."""
    shorthands = {"*layernorm": args.fp32_layernorm, "*_embeddings": args.fp32_embedding}
    return [*args.fp32_modules, *(pattern for pattern, given in shorthands.items() if given)]


def loss_scaler(args: Settings) -> LossScaler:
    """Build the run's loss scaler. Outside fp16 it has a scale of 1, and only detects overflow."""
    if not args.fp16:
        return LossScaler(1)
    if args.loss_scale:
        return LossScaler(args.loss_scale)
    return DynamicLossScaler(args.initial_loss_scale, 2.0, args.loss_scale_window, args.min_scale, args.hysteresis)


@contextmanager
def creating_weights_in(dtype: torch.dtype) -> Iterator[None]:
    """Create new layers on the device and in `dtype`. In fp32 on the host they would cost 4 bytes a parameter."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with current_device():
            yield
    finally:
        torch.set_default_dtype(usual)

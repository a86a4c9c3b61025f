"""NVIDIA Apex's fused kernels, where they are installed."""

import importlib
from functools import cache
from typing import Any

from mastercopy.device import has_gpu

_allowed = True


def allow_apex(allowed: bool) -> None:
    global _allowed
    _allowed = allowed


def apex_adam() -> Any:
    """Apex's `FusedAdam` if it is allowed and can run here, else None."""
    return _imported("optimizers", "FusedAdam", "amp_C") if _allowed else None


def apex_layer_norm() -> Any:
    """Apex's `fused_layer_norm_affine` if it is allowed and can run here, else None."""
    if not _allowed:
        return None
    return _imported("normalization.fused_layer_norm", "fused_layer_norm_affine", "fused_layer_norm_cuda")


@cache
def _imported(module: str, name: str, extension: str) -> Any:
    if not has_gpu():
        return None
    try:
        importlib.import_module(extension)
        return getattr(importlib.import_module(f"apex.{module}"), name)
    except Exception:  # PyPI's unrelated `apex` fails to import in many ways
        return None

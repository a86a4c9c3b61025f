"""NVIDIA Apex's fused kernels, where they are installed."""

import importlib
from functools import cache
from typing import Any

_PLACES = {  # each kernel's module, and the compiled extension that it needs
    "FusedAdam": ("apex.optimizers", "amp_C"),
    "fused_layer_norm_affine": ("apex.normalization.fused_layer_norm", "fused_layer_norm_cuda"),
}


@cache
def import_apex(name: str) -> Any:
    """Return Apex's kernel of that name, or None if it cannot be imported."""
    module, extension = _PLACES[name]
    try:
        importlib.import_module(extension)
        return getattr(importlib.import_module(module), name)
    except Exception:  # PyPI's unrelated `apex` fails to import in many ways
        return None

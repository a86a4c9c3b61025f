"""NVIDIA Apex's fused kernels, where they are installed."""

import importlib
from functools import cache
from typing import Any

import torch


@cache
def from_apex(module: str, name: str, extension: str) -> Any:
    """`apex.<module>.<name>` on a CUDA machine where its compiled extension imports, else None."""
    if not torch.cuda.is_available():
        return None
    try:
        importlib.import_module(extension)
        return getattr(importlib.import_module(f"apex.{module}"), name)
    except Exception:  # PyPI's unrelated `apex` fails to import in many ways
        return None

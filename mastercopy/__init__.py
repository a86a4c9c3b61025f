"""A trainer, and checkpoints that hold the consolidated fp32 master copy of any PyTorch model."""

from typing import TYPE_CHECKING, Any

from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.functions import finetune, predict, pretrain

if TYPE_CHECKING:
    from mastercopy.api import fp32_state_dict, load, remember_fp32, restore_fp32, save, whole_fp32

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "MastercopyError",
    "finetune",
    "fp32_state_dict",
    "load",
    "predict",
    "pretrain",
    "remember_fp32",
    "restore_fp32",
    "save",
    "whole_fp32",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `mastercopy --help` should not pay for it.
    if name in __all__:
        from mastercopy import api

        return getattr(api, name)
    raise AttributeError(f"module 'mastercopy' has no attribute {name!r}")

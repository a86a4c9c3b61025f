"""Reading other programs' `torch.save` files without running anything they name."""

import pickle
import re
import warnings
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mastercopy.errors import CheckpointError

_STAND_INS = (
    "fp16.loss_scaler.DynamicLossScaler",
    "fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    # NumPy's arrays hold only its random state, which is of no use here.
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.ndarray",
)


class StandIn:
    """Takes the place of a known class, and only keeps what the file says about the object."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


@cache
def _allowed() -> list[Any]:
    stand_ins = [(type(name.rpartition(".")[2], (StandIn,), {}), name) for name in _STAND_INS]
    return [*stand_ins, np.dtype, np.dtypes.UInt32DType]


def read_pickle(path: Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals(_allowed()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named:
            raise CheckpointError(
                f"{path} names {named[1]}, which no checkpoint needs. The file was refused, and nothing in it was run."
            ) from error
        raise CheckpointError(
            f"{path} is damaged or no PyTorch file ({type(error).__name__}). Copy it again."
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a checkpoint's dictionary.")
    return content

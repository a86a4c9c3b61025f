"""`Notes`: all that mastercopy remembers about a tensor, a layer or an engine that it does not own.

The notes are one attribute of their subject, so code that has only the model finds them.
They are a plain dict, so that a parameter which a user pickles still loads without this package.
"""

from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from mastercopy.checkpoint.split import Split


class Notes(TypedDict, total=False):
    # About a tensor
    master: Tensor | None  # an optimizer's fp32 master, or without `requires_grad` a backup
    gradient_sum: Tensor | None  # the fp32 sum of the gradients of this step's earlier microbatches
    split: Split  # how tensor parallelism has cut the tensor
    for_inference: bool  # the tensor is never trained or saved, so it needs no backup
    loaded_from_half: bool
    rounded_at_start: bool  # the fp32 values were lost before training began
    recovery_tried: bool  # the fp32 values have been looked for in the model's files
    times_written: int
    stand_ins: list[nn.Parameter]  # for the parameters that FSDP1 dropped to make this flat one
    # About a layer
    compute_dtype: torch.dtype
    autocast_before: dict[str, bool]  # autocast's state by device type, before an fp32 layer turned it off
    # About an engine or its optimizer
    sums_in_fp32: bool  # this DDP wrapper reduces the gradient sums too
    steps_before_loading: int  # the steps that this DeepSpeed engine had counted when its state was replaced
    engine: Any  # the trainer's `Engine`, since the 2021 signatures pass only the optimizer around


def notes(subject: Any) -> Notes:
    """Return what has been noted about `subject`. Change it only through `note`."""
    return subject.__dict__.get("_mastercopy_notes", {})


def note(subject: Any, **changes: Unpack[Notes]) -> None:
    """Update the notes about `subject`. A shallow copy of it, such as a DataParallel replica, keeps its own."""
    subject.__dict__["_mastercopy_notes"] = notes(subject) | changes


def declare_split(parameter: Any, split: Split) -> None:
    note(parameter, split=split)
    parameter.model_parallel = True  # DeepSpeed's gradient norm reads this name


def split_of(parameter: Tensor) -> Split | None:
    """Return the parameter's declared split, or None if it has none or is on a single rank."""
    split = notes(parameter).get("split")
    return split if split is not None and split.ranks > 1 else None

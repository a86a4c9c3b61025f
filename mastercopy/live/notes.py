"""`Notes`: the metadata that mastercopy attaches to the user's tensors, layers and engines.

The notes live in one attribute of the object, so any code that has the model can find them.
They are a plain dict, so that a pickled parameter still loads without this package.
"""

from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from mastercopy.checkpoint.split import Split


class Notes(TypedDict, total=False):
    # About a tensor
    master: Tensor | None  # the optimizer's fp32 master if it has `requires_grad`, otherwise an fp32 backup
    gradient_sum: Tensor | None  # the fp32 sum of the gradients of this step's earlier microbatches
    split: Split  # how tensor parallelism shards the tensor
    for_inference: bool  # the tensor is never trained or saved, so it needs no fp32 backup
    loaded_from_half: bool
    rounded_at_start: bool  # the fp32 values were lost before training began
    recovery_tried: bool  # the model's files have already been searched for the fp32 values
    times_written: int
    stand_ins: list[nn.Parameter]  # dummies for the parameters that FSDP1 merged into this flat parameter
    # About a layer
    compute_dtype: torch.dtype
    autocast_before: dict[str, bool]  # autocast's state by device type, before an fp32 layer turned it off
    # About an engine or its optimizer
    sums_in_fp32: bool  # this DDP wrapper also all-reduces each parameter's `gradient_sum`
    steps_before_loading: int  # this DeepSpeed engine's step count when its optimizer state was last loaded
    engine: Any  # the `Engine` that owns this optimizer, for the 2021 API, which passes only the optimizer


def notes(subject: Any) -> Notes:
    """Return the metadata that mastercopy has attached to `subject`. Change it only through `note`."""
    return subject.__dict__.get("_mastercopy_notes", {})


def note(subject: Any, **changes: Unpack[Notes]) -> None:
    """Update the metadata on `subject`, without affecting shallow copies such as DataParallel replicas."""
    subject.__dict__["_mastercopy_notes"] = notes(subject) | changes


def declare_split(parameter: Any, split: Split) -> None:
    note(parameter, split=split)
    parameter.model_parallel = True  # DeepSpeed reads this attribute when it computes the gradient norm


def split_of(parameter: Tensor) -> Split | None:
    """Return how tensor parallelism shards the parameter, or None if it is not sharded over several ranks."""
    split = notes(parameter).get("split")
    return split if split is not None and split.ranks > 1 else None

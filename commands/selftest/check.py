"""`Check`, one item of the selftest, and the comparisons that checks share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mastercopy.errors import MastercopyError
from mastercopy.runtime.device import supports_bf16

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# The largest relative error allowed in each precision. In half precision, this is a few rounding errors.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Finding(NamedTuple):
    detail: str = ""  # shown beside a check that has passed
    tokens_per_second: float | None = None


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], Finding]  # called on all ranks; raises if the check fails
    why_skipped: str | None = None


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise MastercopyError(complaint)


def skip_reason(precision: str) -> str | None:
    return "this GPU has no bf16" if precision == "bf16" and not supports_bf16() else None


def require_within(error: float, dtype: torch.dtype, precision: str) -> None:
    limit = _TOLERANCES[dtype]
    require(error <= limit, f"in {precision} it is {error:.1e} off its reference, and {limit:.0e} is allowed")


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the larger of the relative L2 error and half the relative max error. A NaN counts as infinite."""
    wanted = wanted.detach()
    difference = (found.detach().cpu().double() - wanted).nan_to_num(torch.inf)
    return max(float(difference.norm() / wanted.norm()), float(difference.abs().max() / wanted.abs().max()) / 2)

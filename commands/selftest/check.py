"""`Check`, one item of the selftest."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mastercopy.errors import MastercopyError
from mastercopy.runtime.device import supports_bf16

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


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

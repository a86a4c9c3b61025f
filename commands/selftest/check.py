"""The types and helpers that the selftest's checks share."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mastercopy.device import supports_bf16

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class CheckFailed(Exception):
    """A check found a wrong result."""


class Finding(NamedTuple):
    """What a check that passed has to report."""

    detail: str = ""
    tokens_per_second: float | None = None


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], Finding]  # all ranks call it; it raises if the check fails
    why_skipped: str | None = None


def require(condition: object, complaint: str) -> None:
    """Fail the running check with the message `complaint` unless `condition` holds."""
    if not condition:
        raise CheckFailed(complaint)


def skip_reason(precision: str) -> str | None:
    """Return the reason to skip the checks in this precision, or None if the device supports it."""
    return "this GPU has no bf16" if precision == "bf16" and not supports_bf16() else None

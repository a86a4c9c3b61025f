"""`Check`, one item of the selftest, and the report of all items."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

import torch

import mastercopy
from commands.reporting import table
from mastercopy.errors import MastercopyError, printable
from mastercopy.runtime import ranks
from mastercopy.runtime.device import device_name, supports_bf16

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Finding(NamedTuple):
    """What a check that passed has to report."""

    detail: str = ""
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


class Row(NamedTuple):
    group: str
    name: str
    status: str
    detail: str
    tokens_per_second: float | None = None
    seconds: float = 0.0


def format_report(rows: Sequence[Row], seconds: float, as_json: bool) -> str:
    installed = {name: metadata.version(name) for name in ("torch", "deepspeed") if find_spec(name)}
    versions = {"mastercopy": mastercopy.__version__, **installed}
    counts = Counter(row.status for row in rows)
    if as_json:
        result = {
            "passed": not counts[FAILED],
            "device": device_name(),
            "ranks": ranks.world_size(),
            "versions": versions,
            "seconds": seconds,
            "checks": [row._asdict() for row in rows],
        }
        return json.dumps(result)
    cells = [["", "check", "result", "tokens/s", ""]]
    for row in rows:
        speed = f"{row.tokens_per_second:8,.0f}" if row.tokens_per_second else ""
        status = row.status.upper() if row.status == FAILED else row.status
        cells.append([row.group, row.name, status, speed, row.detail])
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    title = f"{ranks.world_size()} rank(s) on {device_name()}; {software}"
    summary = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED))
    return "\n".join([printable(title), *table(cells), f"{summary}, in {seconds:.0f} s."])

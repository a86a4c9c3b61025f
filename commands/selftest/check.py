"""`Check`, one item of the selftest, and the report of all items as a table or as JSON."""

import json
import time
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import Any, NamedTuple, TextIO

import torch

import mastercopy
from commands.reporting import table
from mastercopy.errors import printable
from mastercopy.runtime import ranks
from mastercopy.runtime.device import device_name, supports_bf16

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


class Row(NamedTuple):
    group: str
    name: str
    status: str
    detail: str
    tokens_per_second: float | None = None
    seconds: float = 0.0


class Report:
    """The results of the checks so far, a row each."""

    def __init__(self, output: TextIO, as_json: bool) -> None:
        self._output, self._as_json = output, as_json
        self._started = time.monotonic()
        self.rows: list[Row] = []

    @property
    def passed(self) -> bool:
        return all(row.status != FAILED for row in self.rows)

    def write(self) -> None:
        """Print the results, as JSON or as a table."""
        result = {
            "passed": self.passed,
            "device": device_name(),
            "ranks": ranks.world_size(),
            "versions": _versions(),
            "seconds": time.monotonic() - self._started,
            "checks": [row._asdict() for row in self.rows],
        }
        print(json.dumps(result) if self._as_json else self._text(result), file=self._output, flush=True)

    def write_error(self, problem: str) -> None:
        """Print, as JSON, an error that kept the checks from running."""
        print(json.dumps({"passed": False, "error": problem}), file=self._output, flush=True)

    def _text(self, result: dict[str, Any]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
        cells = [["", "check", "result", "tokens/s", ""]]
        for row in self.rows:
            speed = f"{row.tokens_per_second:8,.0f}" if row.tokens_per_second else ""
            status = row.status.upper() if row.status == FAILED else row.status
            cells.append([row.group, row.name, status, speed, row.detail])
        counts = Counter(row.status for row in self.rows)
        summary = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED))
        title = f"{result['ranks']} rank(s) on {result['device']}; {versions}"
        return "\n".join([printable(title), *table(cells), f"{summary}, in {result['seconds']:.0f} s."])


def _versions() -> dict[str, str]:
    installed = {name: metadata.version(name) for name in ("torch", "deepspeed") if find_spec(name)}
    return {"mastercopy": mastercopy.__version__, **installed}

"""Running the selftest on one rank. A check that fails or hangs on any rank ends in a report."""

import gc
import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

import mastercopy
from arguments import Settings
from commands.reporting import table
from commands.selftest import kernels, storage, training
from commands.selftest.check import Check, Finding
from mastercopy.errors import MastercopyError, printable
from mastercopy.runtime import ranks
from mastercopy.runtime.device import device_name
from training import signals
from training.process import init_distributed, run_as_program

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
CHECK_SECONDS = 120  # a check that takes longer has hung
STRAGGLER_SECONDS = 20  # after a failed check, how long a rank waits for the other ranks to finish it


class Row(NamedTuple):
    group: str
    name: str
    status: str
    detail: str
    tokens_per_second: float | None = None
    seconds: float = 0.0


def run_checks(save: Path | None, local_rank: int, as_json: bool) -> None:
    """Run every check on this rank, print the report from rank 0, and exit with 1 if any failed."""
    # Libraries print from C, so redirect descriptor 1 to stderr and keep the real stdout for the report.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    started = time.monotonic()

    def report(rows: list[Row]) -> None:
        print(_format_report(rows, time.monotonic() - started, as_json), file=output, flush=True)

    with run_as_program(watched=False):
        try:
            timeout = CHECK_SECONDS / 60 + 0.5
            init_distributed(Settings(local_rank=local_rank, deterministic=True, timeout_minutes=timeout))
        except MastercopyError as error:
            if as_json and ranks.rank() == 0:
                print(json.dumps({"passed": False, "error": str(error)}), file=output, flush=True)
            raise
        workspace = storage.Workspace(save)
        for number in signals.handled():
            signal.signal(number, partial(_interrupt, workspace))
        try:
            runner = _Runner(report, workspace)
            for check in _checks(workspace):
                runner.run(check)
        finally:
            workspace.remove()
        if ranks.rank() == 0:
            report(runner.rows)
    if any(row.status == FAILED for row in runner.rows):
        sys.exit(1)


def _interrupt(workspace: storage.Workspace, *_: object) -> NoReturn:
    """Clean up and exit at once. Unwinding would enter collectives that other ranks have left."""
    workspace.remove(on_this_rank=True)
    os._exit(128 + signal.SIGINT)


def _checks(workspace: storage.Workspace) -> Iterator[Check]:
    ranks.log("Checking the kernels...")
    torch.set_float32_matmul_precision("highest")  # some containers enable the less precise TF32
    torch.use_deterministic_algorithms(False)  # test the nondeterministic kernels that runs use by default
    yield from kernels.checks()
    torch.use_deterministic_algorithms(True)
    ranks.log("Checking the ranks and the file system...")
    yield from storage.checks(workspace)
    ranks.log("Training, saving and resuming...")
    yield from training.checks(workspace.path if workspace.is_shared else None)
    ranks.log("Compiling a layer...")  # last, since compiling is the likeliest to be slow
    torch.use_deterministic_algorithms(False)
    yield kernels.compile_check()


class _Runner:
    """Runs checks. Ranks share results through the store, since collectives may not match after a failure."""

    def __init__(self, report: Callable[[list[Row]], None], workspace: storage.Workspace) -> None:
        self._report, self._workspace = report, workspace
        self.rows: list[Row] = []
        self._store: Any = dist.PrefixStore("selftest", dist.distributed_c10d._get_default_store())

    def run(self, check: Check) -> None:
        if check.why_skipped:
            self.rows.append(Row(check.group, check.name, SKIPPED, check.why_skipped))
            return
        watchdog = threading.Timer(CHECK_SECONDS, self._abort, [check, f"it did not end within {CHECK_SECONDS} s"])
        watchdog.daemon = True
        watchdog.start()
        started = time.monotonic()
        finding, failure = self._attempt(check)
        failure = self._first_failure(check, failure)
        watchdog.cancel()
        status, seconds = FAILED if failure else PASSED, time.monotonic() - started
        row = Row(check.group, check.name, status, failure or finding.detail, finding.tokens_per_second, seconds)
        self.rows.append(row)

    @staticmethod
    def _attempt(check: Check) -> tuple[Finding, str]:
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                return check.run(), ""
        except MastercopyError as error:
            problem = str(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"{type(error).__name__}: {error} ({'/'.join(Path(place.filename).parts[-3:])}:{place.lineno})"
        finally:
            gc.collect()  # reference cycles in an engine keep its GPU memory allocated
            gc.freeze()  # the next collection then skips the survivors
        return Finding(), f"rank {ranks.rank()}: {' '.join(problem.split())}"

    def _first_failure(self, check: Check, own: str) -> str:
        """Wait until every rank has ended the check, and return the failure that was reported first, if any."""
        key = str(len(self.rows))
        if own:
            self._store.compare_set(f"{key}/failure", "", own)
        self._store.add(f"{key}/ended", 1)
        deadline = time.monotonic() + STRAGGLER_SECONDS
        while self._store.add(f"{key}/ended", 0) < ranks.world_size():
            if own and time.monotonic() > deadline:
                self._abort(check, own)
            time.sleep(0.005)
        return self._store.get(f"{key}/failure").decode() if self._store.check([f"{key}/failure"]) else ""

    def _abort(self, check: Check, cause: str) -> NoReturn:
        """Exit because a rank is stuck. The first rank to notice prints the report; the launcher kills the rest."""
        try:
            if self._store.add("reporters", 1) == 1:
                self.rows.append(Row(check.group, check.name, FAILED, cause))
                self.rows.append(Row(check.group, "all later checks", SKIPPED, "a rank is stuck"))
                self._report(self.rows)
                self._workspace.remove(on_this_rank=True)
            else:
                time.sleep(3)
        finally:
            os._exit(1)


def _format_report(rows: list[Row], seconds: float, as_json: bool) -> str:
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

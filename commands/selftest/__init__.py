"""`mastercopy selftest`: check that this machine or cluster computes, trains, saves and resumes correctly."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from commands.launching import Ranks
from commands.reporting import tool_parser
from mastercopy.errors import MastercopyError, refuse_url
from training import signals

_EPILOG = """Run alone, it starts a rank for each GPU that has a core, or two on a CPU. Under torchrun it uses the ranks
that were launched. It downloads nothing, leaves nothing behind, and exits with 1 if any check fails."""


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("selftest", __doc__, _EPILOG)
    parser.add_argument("--save", metavar="DIR", help="check this folder's file system, and save there")
    parser.add_argument("--local-rank", "--local_rank", type=int, default=0, help="set by the launcher")
    options = parser.parse_args(argv)
    try:
        if options.save == "":
            raise MastercopyError("--save is empty. Give a folder on a mounted file system.")
        refuse_url(options.save, "--save")
        count = 1 if "RANK" in os.environ else _ranks_to_start()
        if count > 1:
            _run_in_children(argv, count)
    except MastercopyError as error:
        if options.json and os.environ.get("RANK", "0") == "0":
            print(json.dumps({"passed": False, "error": str(error)}))
        raise
    from commands.selftest.rank import run_checks

    run_checks(options.save and Path(options.save), options.local_rank, options.json)


def _ranks_to_start() -> int:
    from mastercopy.runtime.device import gpu_count
    from training.hardware import usable_cores

    return min(gpu_count() or 2, max(2, len(usable_cores())))


def _run_in_children(argv: Sequence[str], count: int) -> NoReturn:
    environment = {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": str(count)}
    job = Ranks(["selftest", *argv], count, environment)
    for number in signals.handled():
        signal.signal(number, lambda *_: job.send_signal(signal.SIGTERM))
    status = job.wait()
    if status not in (0, 1, 128 + signal.SIGINT, -signal.SIGINT, -signal.SIGTERM):  # no rank reported the crash
        raise MastercopyError(f"a rank of the selftest crashed with status {status}.")
    sys.exit(status if status >= 0 else 128 - status)

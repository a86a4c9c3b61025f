"""The shell scripts' wrapper of torchrun. It drops torchrun's traceback, which would bury the ranks' error line."""

from training import signals

if __name__ == "__main__":
    signals.install_startup_handlers()  # the imports below take seconds

import logging
import signal
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run


def main() -> None:
    for part in ("multiprocessing.api", "agent.server.api"):
        logging.getLogger(f"torch.distributed.elastic.{part}").setLevel(logging.CRITICAL)
    options = parse_args(sys.argv[1:])
    if signal.SIGHUP not in signals.handled() and hasattr(options, "signals_to_handle"):  # under nohup
        options.signals_to_handle = ",".join(name for name in options.signals_to_handle.split(",") if name != "SIGHUP")
    try:
        run(options)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        for rank, failure in sorted(error.failures.items()):
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # torchrun stops the rest by SIGTERM
                print(f"error: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        statuses = [failure.exitcode for failure in error.failures.values()]
        sys.exit(max(1, *statuses))


if __name__ == "__main__":
    main()

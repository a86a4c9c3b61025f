"""Starting `mastercopy` commands as child processes on this machine."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO

from mastercopy import trainer

_PR_SET_PDEATHSIG = 1


def _end_with_parent() -> None:
    """Have Linux kill this process when its parent exits, since an orphan would keep its run's folder locked."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reserve_port() -> socket.socket:
    """Return a socket that holds a port on 127.0.0.1. Until it is closed, the system gives that port to nobody.

    A server that is told the port can still listen on it. It takes seconds to start, and a port that was merely
    free could be gone by then.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Ranks:
    """Starts one child process per rank for a `mastercopy` command. If a rank fails, `status` stops the rest."""

    def __init__(
        self, arguments: Sequence[str], count: int, environment: Mapping[str, str], log: IO[str] | None = None
    ) -> None:
        self._port_holder = reserve_port()
        port = self._port_holder.getsockname()[1]
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
        command = [sys.executable, "-P", "-m", "mastercopy", *arguments]
        start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=_end_with_parent)
        shared = {**os.environ, **environment, **rendezvous}
        if trainer.IS_CHECKOUT:  # a checkout need not be installed
            shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(trainer.ROOT), os.environ.get("PYTHONPATH")]))
        self._processes = [start(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(count)]

    def status(self) -> int | None:
        """Return None while the job runs, then 0 or the exit status of a rank that failed."""
        statuses = [process.poll() for process in self._processes]
        failure = next(filter(None, statuses), None)
        if failure is None and None in statuses:
            return None
        for process in self._processes:
            try:
                process.wait(5)  # give the rank time to print its error
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._port_holder.close()
        return failure or 0

    def wait(self) -> int:
        while (status := self.status()) is None:
            time.sleep(0.1)
        return status

    def stop(self) -> None:
        """Signal the ranks to save and exit, and wait for them."""
        self.send_signal(signal.SIGUSR1)
        self.wait()

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

"""A watchdog that ends all ranks when one fails, wherever the others are waiting.

It takes a thread, as a rank that waits in a collective hears of no error and runs no signal handler.
"""

import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mastercopy.runtime import ranks
from training.signals import exit_now, join_in_stopping, received

_RUNNING, _FINISHED, _FAILED = 0, -1, 1  # a failed rank's status is its exit code, 1 or more
_HEARTBEAT_SECONDS = 0.25
_GRACE_HEARTBEATS = 8  # heartbeats that the other ranks get to notice a failure and clean up
_TIMEOUT_SECONDS = 8.0  # a failed rank exits after this long, even if another rank is stuck
LOST_RANK = "another rank has ended with no message: it crashed or was killed, perhaps for lack of memory."


def describe_timeout() -> str:
    return (
        f"another rank did not answer for {ranks.timeout() / timedelta(minutes=1):g} minute(s). "
        "If it was only busy, as with a slow disk or a large corpus, raise --timeout-minutes."
    )


class Watchdog:
    """A thread that exchanges this rank's status with the other ranks, over a gloo group of its own.

    Every rank must construct one.
    """

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=ranks.timeout())
        self._rank = dist.get_rank()
        # Allocated in advance: while ZeRO-3 builds a model it changes PyTorch's constructors, for every thread.
        self._states = torch.zeros(3, dist.get_world_size(), dtype=torch.int64, device="cpu")
        self._status = _RUNNING
        self._message: str | None = None
        self._main_thread_waits = False
        self._wake_up = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mastercopy-watchdog", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait until all ranks have finished. If one fails instead, end the process."""
        self._status = self._status or _FINISHED
        self._join()
        if self._status != _FINISHED:
            raise SystemExit(self._status)

    def fail(self, line: str | None, status: int) -> None:
        """Report a failure to all ranks; one prints its `line`. Return if every rank calls this, or else exit."""
        self._report_failure(line, status)
        self._join()

    def abort(self, line: str, status: int) -> None:
        """End the job within seconds, and block the calling thread until then. Any thread may call this."""
        self._report_failure(line, status)
        if not self._main_thread_waits:
            self._thread.join()

    def _join(self) -> None:
        """Wait for the watchdog thread, and destroy its group. Only the main thread may call this."""
        self._main_thread_waits = True
        self._wake_up.set()
        self._thread.join()
        dist.destroy_process_group(self._group)

    def _report_failure(self, line: str | None, status: int) -> None:
        """Set this rank's failure for the next heartbeat, unless it has already failed or finished."""
        if self._status != _RUNNING:
            return
        self._message = line
        self._status = status
        self._wake_up.set()
        threading.Thread(target=self._exit_if_stuck, daemon=True).start()

    def _exit_if_stuck(self) -> None:
        self._thread.join(_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            exit_now(self._message, self._status)

    def _heartbeat(self) -> tuple[list[int], bool]:
        """All-reduce the ranks' statuses. Return them, and whether every main thread is waiting for its watchdog."""
        if not self._main_thread_waits:
            self._wake_up.wait(_HEARTBEAT_SECONDS)
            self._wake_up.clear()
        self._states.numpy().fill(0)
        statuses, waiting, signalled = self._states.numpy()
        statuses[self._rank] = self._status
        waiting[self._rank] = self._main_thread_waits
        signalled[self._rank] = received()
        self._group.allreduce([self._states]).wait()
        if signalled.any():
            join_in_stopping()
        return statuses.tolist(), bool(waiting.all())

    def _watch(self) -> None:
        try:
            statuses, all_wait = self._heartbeat()
            while max(statuses) < _FAILED and not all_wait:
                statuses, all_wait = self._heartbeat()
            if max(statuses) >= _FAILED:
                self._shut_down(statuses, all_wait)
        except RuntimeError as error:  # gloo has lost a connection, or a rank is frozen
            if self._status == _RUNNING:
                time.sleep(0.5)  # give this rank time to report its own error
            cause = describe_timeout() if "Timed out" in str(error) else LOST_RANK
            exit_now(self._message or f"error: {cause}", max(self._status, _FAILED))

    def _shut_down(self, statuses: list[int], all_wait: bool) -> None:
        """Wait briefly for the main threads, and have the lowest rank that has failed print its message.

        Then end the process, unless this rank failed too and every rank's main thread is waiting to exit by itself.
        """
        first_failed = next(rank for rank, status in enumerate(statuses) if status >= _FAILED)
        status = statuses[first_failed]
        try:
            for _ in range(_GRACE_HEARTBEATS):
                if not all_wait:
                    _, all_wait = self._heartbeat()
        except RuntimeError:
            all_wait = False
        if self._rank == first_failed and self._message:
            print(self._message, file=sys.stderr, flush=True)
        self._message = None
        with suppress(RuntimeError):
            self._group.allreduce([self._states]).wait()  # barrier: a launcher kills all ranks once one exits
        if not all_wait or self._status == _FINISHED:
            exit_now(None, status)

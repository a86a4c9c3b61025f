"""Ending all ranks when one fails, wherever the others are waiting."""

import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from training.signals import exit_now

_RUNNING, _FINISHED, _FAILED = 0, -1, 1  # a failed rank reports its exit status
_BEAT_SECONDS = 0.25
_BEATS_OF_GRACE = 8  # for the other ranks to notice the failure themselves, and tidy up
_PATIENCE_SECONDS = 8.0  # for a rank so stuck that even its watchdog is silent
LOST_RANK = "another rank has ended without a word: it crashed or was killed, as for lack of memory."


class Watchdog:
    """A thread on each rank, which compares notes with the others over a gloo group of its own. All ranks make one."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        self._rank = dist.get_rank()
        # Made here: while ZeRO-3 builds a model it changes PyTorch's constructors, for every thread.
        self._states = torch.zeros(2, dist.get_world_size(), dtype=torch.int64, device="cpu")
        self._status = _RUNNING
        self._line: str | None = None
        self._main_thread_waits = False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mastercopy-watchdog", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Wait until all ranks have finished. If one fails instead, the process ends."""
        self._status = self._status or _FINISHED
        self._main_thread_waits = True
        self._news.set()
        self._thread.join()
        dist.destroy_process_group(self._group)
        if self._status != _FINISHED:
            raise SystemExit(self._status)

    def fail(self, line: str | None, status: int) -> None:
        """Have one rank print why the job failed. This returns if all ranks call it, and else ends the process."""
        self._raise_alarm(line, status)
        self._main_thread_waits = True
        self._news.set()
        self._thread.join()
        dist.destroy_process_group(self._group)

    def abort(self, line: str, status: int) -> None:
        """End the job within seconds, and hold the calling thread until then. Any thread may call."""
        self._raise_alarm(line, status)
        if not self._main_thread_waits:
            self._thread.join()

    def _raise_alarm(self, line: str | None, status: int) -> None:
        if self._status != _RUNNING:
            return
        self._line = line
        self._status = status
        self._news.set()
        threading.Thread(target=self._lose_patience, daemon=True).start()

    def _lose_patience(self) -> None:
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive():
            exit_now(self._line, self._status)

    def _beat(self) -> tuple[list[int], bool]:
        """Every rank's status, and whether all main threads are waiting for their watchdogs."""
        if not self._main_thread_waits:
            self._news.wait(_BEAT_SECONDS)
            self._news.clear()
        own = self._states.numpy()
        own[:] = 0
        own[:, self._rank] = self._status, self._main_thread_waits
        self._group.allreduce([self._states]).wait()
        return own[0].tolist(), bool(own[1].all())

    def _watch(self) -> None:
        try:
            statuses, all_wait = self._beat()
            while max(statuses) < _FAILED and not all_wait:
                statuses, all_wait = self._beat()
            if max(statuses) >= _FAILED:
                self._end(statuses, all_wait)
        except RuntimeError:  # gloo has lost a connection
            if self._status == _RUNNING:
                time.sleep(0.5)  # this rank may be about to name a cause of its own
            exit_now(self._line or f"error: {LOST_RANK}", max(self._status, _FAILED))

    def _end(self, statuses: list[int], all_wait: bool) -> None:
        first = next(rank for rank, status in enumerate(statuses) if status >= _FAILED)
        status = statuses[first]
        try:
            for _ in range(_BEATS_OF_GRACE):
                if not all_wait:
                    _, all_wait = self._beat()
        except RuntimeError:
            all_wait = False
        if self._rank == first and self._line:
            print(self._line, file=sys.stderr, flush=True)
        self._line = None
        with suppress(RuntimeError):
            self._group.allreduce([self._states]).wait()  # a launcher kills the other ranks as soon as one exits
        if not all_wait or self._status == _FINISHED:
            exit_now(None, status)

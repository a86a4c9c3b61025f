"""Dividing work on a cache among the ranks, by the cache's file locks.

No rank is assigned anything, so the cache may be shared by all nodes, local to each, or in use by another job.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from mastercopy.runtime import ranks
from mastercopy.storage.locking import LockHeld

T = TypeVar("T")


class _Abandoned(Exception):
    """Another rank has failed, and will report why."""


class SharedWork:
    """Jobs that all ranks do together in the cache `folder`. Every rank must construct this, and call `run`."""

    def __init__(self, folder: Path) -> None:
        self._alarm = folder / f".failed-{ranks.gather(secrets.token_hex(8))[0]}"

    def run(self, jobs: Sequence[Callable[[float], T]]) -> list[T]:
        """Return every job's result on every rank, however long they take. If a job raises, so do all ranks.

        A job returns its cached result, or else makes it under a lock. It is given the seconds to wait for that lock.
        """
        first = len(jobs) * ranks.rank() // ranks.world_size()
        try:
            results = ranks.run_patiently(lambda: self._take_turns(jobs, first), ranks.MAIN)
        finally:
            with suppress(OSError):
                self._alarm.unlink()
        return [results[index] for index in range(len(jobs))]

    def until_failure(self, steps: Iterable[T]) -> Iterator[T]:
        """Yield `steps`, but abandon the job as soon as another rank with the same folder has failed."""
        for step in steps:
            if self._alarm.exists():
                raise _Abandoned
            yield step

    def _take_turns(self, jobs: Sequence[Callable[[float], T]], first: int) -> dict[int, T]:
        """Do all jobs, from number `first` on. One that another process holds is put off, and then waited for."""
        turns = [(index % len(jobs), 0.0) for index in range(first, first + len(jobs))]
        results = {}
        try:
            for index, seconds in self.until_failure(turns):
                try:
                    with ranks.as_only_process():  # rank 0 may never see what this job has to report
                        results[index] = jobs[index](seconds)
                except LockHeld:
                    turns.append((index, math.inf))
        except _Abandoned:
            pass
        except Exception:
            with suppress(OSError):
                self._alarm.touch()
            raise
        return results

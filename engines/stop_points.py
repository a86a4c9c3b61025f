"""Stop points: places in a step or a validation where all ranks can agree to abort after a signal."""

import time
from collections.abc import Callable

from mastercopy.runtime import ranks

_SECONDS_BETWEEN_VOTES = 1.0
_MAX_STRIDE = 16


class Interrupted(Exception):
    """The ranks have agreed to stop at a stop point."""


class StopPoints:
    """Lets the ranks vote on aborting a loop. If stop points are frequent, only every few points hold a vote.

    Every rank must construct this.
    """

    def __init__(self, wants_to_stop: Callable[[], object]) -> None:
        ranks.open_channel(ranks.STOPPING)
        self._wants_to_stop = wants_to_stop
        self._stride = 1  # stop points per vote; equal on all ranks, so tensor-parallel ranks vote together
        self._passed = 0
        self._last_vote = time.monotonic()

    def reach(self) -> None:
        """Mark a stop point. If a vote is due and any rank wants to stop, raise `Interrupted` on all ranks."""
        self._passed += 1
        if self._passed >= self._stride:
            self._vote(is_busy=True)

    def wait_for_others(self) -> None:
        """Keep voting until every rank has called this, since ranks may reach different numbers of stop points."""
        while self._vote(is_busy=False):
            pass

    def _vote(self, is_busy: bool) -> bool:
        """All-reduce the stop requests, and raise `Interrupted` if there is one. Return whether any rank is busy."""
        is_late = time.monotonic() - self._last_vote > _SECONDS_BETWEEN_VOTES
        stopping, busy, late = ranks.all_sum(bool(self._wants_to_stop()), is_busy, is_late, channel=ranks.STOPPING)
        if stopping:
            raise Interrupted
        self._stride = max(1, self._stride // 4) if late else min(2 * self._stride, _MAX_STRIDE)
        self._passed = 0
        self._last_vote = time.monotonic()
        return bool(busy)

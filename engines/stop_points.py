"""Places inside a step or a validation at which all ranks can agree to abandon it, because a signal has come."""

import time
from collections.abc import Callable

from mastercopy.runtime import ranks

_SECONDS_BETWEEN_VOTES = 1.0
_MAX_STRIDE = 16


class Interrupted(Exception):
    """The ranks have agreed to stop at a stop point."""


class StopPoints:
    """The stop points of one kind of work. Where they come quickly, the ranks vote only at every few.

    Every rank must construct this.
    """

    def __init__(self, wants_to_stop: Callable[[], object]) -> None:
        ranks.open_channel(ranks.STOPPING)
        self._wants_to_stop = wants_to_stop
        self._stride = 1  # equal on all ranks, since a model's ranks must vote at the same point
        self._passed = 0
        self._last_vote = time.monotonic()

    def reach(self) -> None:
        """Pass a stop point, or raise `Interrupted` on all ranks."""
        self._passed += 1
        if self._passed >= self._stride:
            self._vote(is_busy=True)

    def wait_for_others(self) -> None:
        """Vote until every rank has called this, since ranks may pass unequal numbers of points."""
        while self._vote(is_busy=False):
            pass

    def _vote(self, is_busy: bool) -> bool:
        """Return whether any rank is busy."""
        is_late = time.monotonic() - self._last_vote > _SECONDS_BETWEEN_VOTES
        stopping, busy, late = ranks.all_sum(bool(self._wants_to_stop()), is_busy, is_late, channel=ranks.STOPPING)
        if stopping:
            raise Interrupted
        self._stride = max(1, self._stride // 4) if late else min(2 * self._stride, _MAX_STRIDE)
        self._passed = 0
        self._last_vote = time.monotonic()
        return bool(busy)

"""Comparing two contenders turn by turn, so that a machine's drift cancels."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

CONFIDENCE = 0.95
PRECISION = 0.05  # how far from its median a precise ratio's interval reaches


class Ratio(NamedTuple):
    """The median ratio of paired measurements, with its confidence interval at level `CONFIDENCE`."""

    median: float
    interval: tuple[float, float] | None  # None if there are too few measurements

    @staticmethod
    def of(values: Sequence[float], baseline: Sequence[float]) -> "Ratio":
        """Compute the median ratio and its sign-test interval, which is distribution-free and needs six pairs."""
        ratios = sorted(value / other for value, other in zip(values, baseline, strict=True))
        count = len(ratios)
        interval = None
        chance_below = 0.0  # the chance that the true median lies below `ratios[index]`
        for index in range(count // 2):
            chance_below += math.comb(count, index) / 2**count
            if 1 - 2 * chance_below >= CONFIDENCE:
                interval = ratios[index], ratios[-1 - index]
        return Ratio(median(ratios), interval)

    @property
    def is_precise(self) -> bool:
        return self.interval is not None and all(abs(end / self.median - 1) <= PRECISION for end in self.interval)

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.median:.2f} (too few turns)"
        low, high = self.interval
        return f"{self.median:.2f} ({low:.2f} to {high:.2f}){', a tie' if low <= 1 <= high else ''}"

"""The learning rate as a function of the number of updates made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class AnnealingLR:
    """A learning-rate schedule with warm-up and decay.

    The rate rises to `start_lr` over `warmup_iter` updates, falls to `decay_ratio * start_lr` by
    update `planned_iters`, and then stays constant. In the style "wsd" (warm-up, stable, decay) it falls
    only in the last `decay_fraction` of the whole schedule, and linearly.
    """

    optimizer: Any
    start_lr: float
    warmup_iter: float
    planned_iters: float
    decay_style: str
    decay_ratio: float
    decay_fraction: float
    num_iters: float = 0  # the updates made so far
    _added_iters: float = 0.0  # updates that `resume_at` has added to the schedule's length

    def __post_init__(self) -> None:
        self.step(self.num_iters)

    @property
    def _total_iters(self) -> float:
        return self.planned_iters + self._added_iters

    def get_lr(self) -> float:
        if self.warmup_iter > 0 and self.num_iters <= self.warmup_iter:
            return self.start_lr * self.num_iters / self.warmup_iter
        done = self._decay_done()
        if self.decay_style == "exponential":
            return self.start_lr * self.decay_ratio**done
        left = {"linear": 1 - done, "wsd": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.start_lr * (self.decay_ratio + (1 - self.decay_ratio) * left[self.decay_style])

    def _decay_done(self) -> float:
        """Return the fraction of the decay phase that is complete, from 0 to 1."""
        start = self.warmup_iter
        if self.decay_style == "wsd":
            start = max(start, (1 - self.decay_fraction) * self._total_iters)
        if self.num_iters < start:
            return 0.0
        span = self._total_iters - start
        return min(1.0, (self.num_iters - start) / span) if span > 0 else 1.0

    def step(self, step_num: float | None = None) -> None:
        """Advance by one update, or jump to `step_num`. Set every parameter group's learning rate."""
        self.num_iters = self.num_iters + 1 if step_num is None else step_num
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr() * group.get("lr_scale", 1)

    def resume_at(self, fraction: float, warmup: float, steps_left: float) -> None:
        """Jump to a fraction of the schedule, and spread the rest of it over `steps_left` updates."""
        self._added_iters = steps_left / (1 - fraction) - self.planned_iters
        self.warmup_iter = warmup * self._total_iters
        self.step(fraction * self._total_iters)

    def state_dict(self) -> dict[str, Any]:
        state = {"warmup_iter": self.warmup_iter, "num_iters": self.num_iters}
        return state | {"added_iters": self._added_iters} if self._added_iters else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.warmup_iter = state.get("warmup_iter", self.warmup_iter)
        self._added_iters = state.get("added_iters", 0)
        self.step(state["num_iters"])

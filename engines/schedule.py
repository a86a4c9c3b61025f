"""The learning rate as a function of the number of updates made."""

import math
from collections.abc import Mapping
from typing import Any


class AnnealingLR:
    """A learning-rate schedule with warm-up and decay.

    The rate rises to `start_lr` over `warmup_iter` updates, falls over `num_iters` more to `decay_ratio` of that,
    and then stays. In the style "wsd" (warm-up, stable, decay) it stays at `start_lr` until the last
    `decay_fraction` of the whole schedule, and then falls linearly.
    """

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        num_iters: float,
        decay_style: str | None = None,
        last_iter: int = -1,
        decay_ratio: float = 0.5,
        decay_fraction: float = 0.1,
    ) -> None:
        self.optimizer = optimizer
        self.start_lr = start_lr
        self.warmup_iter = warmup_iter
        self.decay_style = (decay_style or "constant").lower()
        self._planned_iters = warmup_iter + num_iters
        self._final_ratio = decay_ratio
        self._decay_fraction = decay_fraction
        self._added_iters = 0.0  # by `resume_at`
        self.step(last_iter + 1)

    @property
    def _total_iters(self) -> float:
        return self._planned_iters + self._added_iters

    def get_lr(self) -> float:
        if self.warmup_iter > 0 and self.num_iters <= self.warmup_iter:
            return self.start_lr * self.num_iters / self.warmup_iter
        done = self._decay_done()
        if self.decay_style == "exponential":
            return self.start_lr * self._final_ratio**done
        left = {"linear": 1 - done, "wsd": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.start_lr * (self._final_ratio + (1 - self._final_ratio) * left[self.decay_style])

    def _decay_done(self) -> float:
        """Return how much of the decay lies behind, from 0 to 1."""
        start = self.warmup_iter
        if self.decay_style == "wsd":
            start = max(start, (1 - self._decay_fraction) * self._total_iters)
        if self.num_iters < start:
            return 0.0
        span = self._total_iters - start
        return min(1.0, (self.num_iters - start) / span) if span > 0 else 1.0

    def step(self, step_num: float | None = None) -> None:
        """Advance by one update, or to update `step_num`, and set each group's rate."""
        self.num_iters: float = self.num_iters + 1 if step_num is None else step_num
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr() * group.get("lr_scale", 1)

    def resume_at(self, fraction: float, warmup: float, steps_left: float) -> None:
        """Jump to a fraction of the schedule, and spread the rest of it over `steps_left` updates."""
        self._added_iters = steps_left / (1 - fraction) - self._planned_iters
        self.warmup_iter = warmup * self._total_iters
        self.step(fraction * self._total_iters)

    def state_dict(self) -> dict[str, Any]:
        state = {"warmup_iter": self.warmup_iter, "num_iters": self.num_iters}
        return state | {"added_iters": self._added_iters} if self._added_iters else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.warmup_iter = state.get("warmup_iter", self.warmup_iter)
        self._added_iters = state.get("added_iters", 0)
        self.step(state["num_iters"])

"""The learning rate as a function of the number of updates made."""

import math
from collections.abc import Mapping
from typing import Any


class AnnealingLR:
    """Rises to `start_lr` over `warmup_iter` updates, falls over `num_iters` more to `decay_ratio` of it, and stays."""

    def __init__(
        self,
        optimizer: Any,
        start_lr: float,
        warmup_iter: float,
        num_iters: float,
        decay_style: str | None = None,
        last_iter: int = -1,
        decay_ratio: float = 0.5,
    ) -> None:
        self.optimizer, self.start_lr = optimizer, start_lr
        self.warmup_iter, self._planned_iters = warmup_iter, warmup_iter + num_iters
        self.decay_style, self._final_share = (decay_style or "constant").lower(), decay_ratio
        self._added_iters = 0.0  # by `resume_at`
        self.step(last_iter + 1)

    @property
    def _total_iters(self) -> float:
        return self._planned_iters + self._added_iters

    def get_lr(self) -> float:
        if self.warmup_iter > 0 and self.num_iters <= self.warmup_iter:
            return self.start_lr * self.num_iters / self.warmup_iter
        span = self._total_iters - self.warmup_iter
        done = min(1.0, (self.num_iters - self.warmup_iter) / span) if span > 0 else 1.0
        if self.decay_style == "exponential":
            return self.start_lr * self._final_share**done
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[self.decay_style]
        return self.start_lr * (self._final_share + (1 - self._final_share) * left)

    def step(self, step_num: float | None = None) -> None:
        self.num_iters: float = self.num_iters + 1 if step_num is None else step_num
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr()

    def resume_at(self, share: float, warmup_share: float, steps_left: float) -> None:
        """Go to a share of the schedule, and spread the rest of it over `steps_left` updates."""
        self._added_iters = steps_left / (1 - share) - self._planned_iters
        self.warmup_iter = warmup_share * self._total_iters
        self.step(share * self._total_iters)

    def state_dict(self) -> dict[str, Any]:
        state = {"warmup_iter": self.warmup_iter, "num_iters": self.num_iters}
        return state | {"added_iters": self._added_iters} if self._added_iters else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.warmup_iter = state.get("warmup_iter", self.warmup_iter)
        self._added_iters = state.get("added_iters", 0)
        self.step(state["num_iters"])

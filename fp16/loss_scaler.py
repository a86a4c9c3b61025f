"""Loss scaling, which keeps small gradients from underflowing in fp16."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class LossScaler:
    """A fixed loss scale. Overflow is still detected, and the step skipped."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale
        self.consecutive_overflows = 0  # counts only overflows at a scale that cannot be lowered

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return any(param.grad is not None and not param.grad.isfinite().all() for param in params)

    def update_scale(self, overflow: bool) -> None:
        """Record whether the last step overflowed. A dynamic scaler also adjusts its scale."""
        self.consecutive_overflows = self.consecutive_overflows + 1 if overflow else 0

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.cur_scale).backward(retain_graph=retain_graph)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing, since a fixed scale comes from the settings."""


@dataclass(eq=False)
class DynamicLossScaler(LossScaler):
    """A loss scale that falls on overflow, and rises after `scale_window` steps in a row without one.

    The first `delayed_shift` - 1 overflows do not lower the scale. That allowance is renewed when the scale rises or,
    with `consecutive_hysteresis`, after every step without overflow.
    """

    init_scale: float = 2**16
    scale_factor: float = 2.0
    scale_window: float = 1000
    min_scale: float = 1
    delayed_shift: int = 1
    consecutive_hysteresis: bool = False

    def __post_init__(self) -> None:
        super().__init__(max(self.init_scale, self.min_scale))
        self.cur_hysteresis = self.delayed_shift
        self.clean_steps = 0

    def update_scale(self, overflow: bool) -> None:
        if not overflow or self.cur_scale <= self.min_scale:
            super().update_scale(overflow)
        self.clean_steps = 0 if overflow else self.clean_steps + 1
        if overflow and self.cur_hysteresis > 1:
            self.cur_hysteresis -= 1
        elif overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, self.min_scale)
        elif self.clean_steps % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
            self.cur_hysteresis = self.delayed_shift
        elif self.consecutive_hysteresis:
            self.cur_hysteresis = self.delayed_shift

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self.cur_scale), "hysteresis": self.cur_hysteresis, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self.cur_scale = max(state["scale"], self.min_scale)
            self.cur_hysteresis = state["hysteresis"]
            self.clean_steps = state["clean_steps"]

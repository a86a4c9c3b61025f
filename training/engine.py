"""What the loop needs of an engine, and what is the same in all of them: loss scaling and divergence."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp16 import DynamicLossScaler, FP16_Module, LossScaler
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.live.wrappers import layers, unwrap

PATIENCE = 5  # steps in a row that may be non-finite when no lower loss scale is left to try


class Update(NamedTuple):
    grad_norm: float  # before clipping; not finite if the step was skipped
    loss_scale: float
    retries: int = 0  # times that the batch was run again, at a lower scale

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine(ABC):
    def __init__(self, model: nn.Module, optimizer: Any, scaler: LossScaler) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.passes = 0  # backward passes since the last update
        self.last_update = Update(0.0, scaler.loss_scale)
        self._watches: list[Any] = []
        self._non_finite: set[str] = set()

    @abstractmethod
    def one_pass(self, last: bool) -> AbstractContextManager[Any]:
        """Surrounds a forward and backward pass. The last of an update averages the gradients over the ranks."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the gradients of the scaled loss."""

    @abstractmethod
    def _apply(self, max_norm: float) -> float:
        """Unscale, clip, update unless any rank overflowed, clear the gradients, tell the scaler, give the norm."""

    def update(self, max_norm: float) -> Update:
        scale = self.scaler.loss_scale
        self.last_update, self.passes = Update(self._apply(max_norm), scale), 0
        if self.scaler.consecutive_overflows >= PATIENCE:
            raise self.divergence()
        self._watch(bool(self.scaler.consecutive_overflows))
        return self.last_update

    def _watch(self, wanted: bool) -> None:
        """Look at each gradient as it arrives, but only while the run is in trouble: it costs a wait for the device."""
        if wanted and not self._watches:
            trained = [(name, p) for name, p in unwrap(self.model).named_parameters() if p.requires_grad]
            self._watches = [parameter.register_hook(partial(self._inspect, name)) for name, parameter in trained]
        elif not wanted:
            while self._watches:
                self._watches.pop().remove()
            self._non_finite.clear()

    def _inspect(self, name: str, grad: Tensor) -> None:
        if not grad.isfinite().all():
            self._non_finite.add(name)

    def divergence(self) -> MastercopyError:
        seen = {name for names in ranks.gather(sorted(self._non_finite)) for name in names}
        affected = [name for name, _ in unwrap(self.model).named_parameters() if name in seen]
        where = (
            f"The first parameter affected is {affected[0]}"
            if affected
            else "No single parameter was seen to be affected"
        )
        if len(affected) > 1:
            where += f" and the one nearest the loss is {affected[-1]}"
        dtype = next((str(layer.dtype) for layer in layers(self.model) if isinstance(layer, FP16_Module)), "")
        remedy = "Lower --lr, lengthen --warmup, or check the data and the loaded weights"
        if dtype == "torch.float16":
            lower = "--min-scale" if isinstance(self.scaler, DynamicLossScaler) else "--loss-scale"
            remedy = f"Try --bf16, --fp32-modules for the layers affected, a lower --lr or a lower {lower}"
        return MastercopyError(
            f"the loss or its gradients were not finite for {self.scaler.consecutive_overflows} steps in a row, "
            f"at loss scale {self.last_update.loss_scale:g}. {where}. {remedy}. "
            "No such step was applied or saved."
        )

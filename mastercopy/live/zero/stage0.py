"""What DeepSpeed's stages share, and stage 0, where each parameter has a master of its own."""

from itertools import chain
from typing import Any

from torch import Tensor

from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a

MUON_MOMENTUM = "momentum_buffer"


class EngineStore(Store):
    engine: Any = None

    @property
    def has_stepped(self) -> bool:  # type: ignore[override]
        if self.engine is None or self.engine.torch_autocast_enabled():  # PyTorch's scaler skips steps unseen
            return False
        return self._steps_taken() > getattr(self.engine, "steps_before_loading", 0)

    def _steps_taken(self) -> int:
        return self.engine.global_steps - self.engine.skipped_steps

    def clear_state(self) -> None:
        super().clear_state()
        if self.engine is not None:
            self.engine.steps_before_loading = self._steps_taken()

    def chooses_dtype(self, tensor: Tensor, key: str) -> bool:
        """Muon's momentum has the dtype in which the engine keeps or sends gradients."""
        is_muon = is_a(self.optimizer, "deepspeed", "MuonWithAuxAdam") and getattr(tensor, "use_muon", False)
        return is_muon and key == MUON_MOMENTUM


def unfused_store(zero: Any) -> EngineStore:
    return EngineStore(zero.optimizer, dict(zip(chain(*zero.fp16_groups), chain(*zero.fp32_groups), strict=True)))

"""The base `Store` for DeepSpeed engines, and the `Store` for ZeRO stage 0 with one fp32 master per parameter."""

from itertools import chain
from typing import Any

from torch import Tensor

from mastercopy.live.notes import note, notes
from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a

MUON_MOMENTUM = "momentum_buffer"


class EngineStore(Store):
    """The base `Store` for a DeepSpeed engine. It also tracks whether the engine has taken a step."""

    engine: Any = None

    @property
    def has_stepped(self) -> bool:  # type: ignore[override]
        if self.engine is None or self.engine.torch_autocast_enabled():  # `GradScaler`'s skips are not counted
            return False
        return self._steps_taken() > notes(self.engine).get("steps_before_loading", 0)

    def _steps_taken(self) -> int:
        return self.engine.global_steps - self.engine.skipped_steps

    def clear_state(self) -> None:
        super().clear_state()
        if self.engine is not None:
            note(self.engine, steps_before_loading=self._steps_taken())

    def chooses_dtype(self, tensor: Tensor, key: str) -> bool:
        """Return whether DeepSpeed decides this moment's dtype: Muon's momentum takes the gradients' dtype."""
        is_muon = is_a(self.optimizer, "deepspeed", "MuonWithAuxAdam") and getattr(tensor, "use_muon", False)
        return is_muon and key == MUON_MOMENTUM


def unfused_store(zero: Any) -> EngineStore:
    return EngineStore(zero.optimizer, dict(zip(chain(*zero.fp16_groups), chain(*zero.fp32_groups), strict=True)))

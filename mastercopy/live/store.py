"""The few operations that every engine offers on a parameter, and their plain PyTorch form."""

from typing import Any

import torch
from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES, best_known, master_of, note_written, set_master
from mastercopy.sources.base import Run


class Store:
    """Masters and moments that each rank holds whole. Engines that partition them override this.

    Values are whole as far as data parallelism goes, but still tensor-parallel shards.
    """

    is_collective = False

    def __init__(self, optimizer: Any, masters: dict[Tensor, Tensor] | None = None) -> None:
        self.optimizer = optimizer
        self._masters = masters or {}
        groups = optimizer.param_groups if optimizer is not None else []
        self._groups = {holder: group for group in groups for holder in group["params"]}

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def holder(self, tensor: Tensor) -> Tensor | None:
        """The tensor under which the optimizer files this parameter's state, if it trains it."""
        for candidate in (self._masters.get(tensor), master_of(tensor), tensor):
            if candidate is not None and candidate in self._groups:
                return candidate
        return None

    def extract(self, tensor: Tensor, held: Tensor) -> Tensor:
        """The parameter's values in `held`, which is laid out like its holder."""
        return held.detach()

    def runs(self, tensor: Tensor, held: Tensor) -> list[Run]:
        """The same values where they lie, if they are partitioned over all ranks."""
        return []

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor) -> None:
        held.detach().copy_(value)

    def begin_writing(self) -> None:
        """Drop whatever the engine has cached from the present weights."""

    def read_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The value, and whether it is exact rather than a widened half."""
        master = self.live_master(tensor)
        if master is not None:
            return self.extract(tensor, master), master.dtype not in HALF_DTYPES
        return self._read_untrained(tensor)

    def write_master(self, tensor: Tensor, value: Tensor) -> None:
        master = self.live_master(tensor)
        if master is not None:
            self.insert(tensor, master, value)
            self.drop_needless_note(tensor)
        self._write_weight(tensor, value, keep_note=master is None)

    def drop_needless_note(self, tensor: Tensor) -> None:
        """Free the note of a tensor whose master an engine holds: nothing reads it any more."""
        master = self.live_master(tensor)
        if master is not None and master is not master_of(tensor):
            set_master(tensor, None)

    def live_master(self, tensor: Tensor) -> Tensor | None:
        holder, master = self.holder(tensor), master_of(tensor)
        if holder is not None and holder is not tensor:
            return holder
        return master if master is not None and master.requires_grad else None

    def _read_untrained(self, tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor.dtype in HALF_DTYPES:
            return best_known(tensor.detach(), master_of(tensor))
        return tensor.detach(), True

    def _write_weight(self, tensor: Tensor, value: Tensor, keep_note: bool) -> None:
        tensor.detach().copy_(value)
        if keep_note:
            note_written(tensor, value)

    def optimizer_state(self, tensor: Tensor) -> dict[str, Any]:
        holder = self.holder(tensor)
        state = dict(self.optimizer.state.get(holder, {})) if holder is not None else {}
        if state and self._counts_steps_by_group():
            state["step"] = self._groups[holder].get("step", 0)
        return state

    def write_moment(self, tensor: Tensor, key: str, value: Tensor) -> None:
        holder = self.holder(tensor)
        assert holder is not None
        state = self.optimizer.state[holder]
        if state.get(key) is None:
            state[key] = torch.zeros_like(holder, requires_grad=False)
        self.insert(tensor, state[key], value)

    def write_scalar(self, tensor: Tensor, key: str, value: float) -> None:
        holder = self.holder(tensor)
        assert holder is not None
        if key == "step" and self._counts_steps_by_group():
            self._groups[holder]["step"] = int(value)
        elif any(base.__module__.startswith("torch.optim.") for base in type(self.optimizer).__mro__[:-2]):
            on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
            device = holder.device if on_device else "cpu"
            self.optimizer.state[holder][key] = torch.tensor(float(value), device=device)
        else:
            self.optimizer.state[holder][key] = value

    def _counts_steps_by_group(self) -> bool:
        return type(self.optimizer).__module__.startswith("apex.")

"""The few operations that every engine offers on a parameter, and their plain PyTorch form."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES, back_up_written, best_fp32_value, master_of, set_master
from mastercopy.sources.base import Run


class Piece(NamedTuple):
    """The values of a tensor that one rank holds. Ranks that name the same `place` must hold the same values."""

    place: str | None  # None if no other rank can hold them
    values: Tensor


def best_of(weight: Tensor, tensor: Tensor) -> tuple[Tensor, bool]:
    """The whole weight of `tensor`, or its note where that is more precise, and whether the result is exact."""
    return best_fp32_value(weight, master_of(tensor)) if weight.dtype in HALF_DTYPES else (weight, True)


class Store:
    """Masters and moments that each rank holds whole. Engines that partition them override this.

    Values are whole as far as data parallelism goes, but still tensor-parallel shards.
    A parameter's `holder` is the tensor under which the optimizer files its state.
    `held` is the tensor that contains its master, or with a `key`, that moment.
    """

    is_collective = False
    has_stepped = False  # as far as the engine knows; a plain optimizer does not tell

    def __init__(self, optimizer: Any, masters: dict[Tensor, Tensor] | None = None) -> None:
        self.optimizer = optimizer
        self._masters = masters or {}
        self.groups: list[dict[str, Any]] = getattr(optimizer, "param_groups", [])
        self._group_of = {holder: group for group in self.groups for holder in group["params"]}

    # Where things are

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype

    def holder(self, tensor: Tensor) -> Tensor | None:
        """None if the optimizer does not train the parameter."""
        if tensor in self._group_of:
            return tensor
        master = self._masters.get(tensor, master_of(tensor))
        return master if master in self._group_of else None

    def group(self, holder: Tensor) -> dict[str, Any]:
        return self._group_of[holder]

    def live_master(self, tensor: Tensor) -> Tensor | None:
        holder, master = self.holder(tensor), master_of(tensor)
        if holder is not None and holder is not tensor:
            return holder
        return master if master is not None and master.requires_grad else None

    def trained_besides(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The parameters that the optimizer trains, and that are none of `tensors`."""
        found = {self.holder(tensor) for tensor in tensors}
        return [holder for holder in self._group_of if holder not in found and holder.requires_grad]

    # Reading and writing values

    def extract(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Tensor:
        return held.detach()

    def runs(self, tensor: Tensor, held: Tensor, key: str | None = None) -> list[Run]:
        """The same values where they lie, if they are partitioned over all ranks."""
        return []

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor, key: str | None = None) -> None:
        held.detach().copy_(value)

    def read_weight(self, tensor: Tensor) -> Tensor:
        """The values that the next forward pass will use."""
        return tensor.detach()

    def read_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """The value, and whether it is exact rather than a widened half."""
        master = self.live_master(tensor)
        if master is not None:
            return self.extract(tensor, master), master.dtype not in HALF_DTYPES
        return self._read_without_master(tensor)

    def _read_without_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        return best_of(self.read_weight(tensor), tensor)

    def begin_writing(self) -> None:
        """Drop whatever the engine has cached from the present weights."""

    def end_writing(self) -> None:
        """Give the engine back what it expects to have cached."""

    def write_master(self, tensor: Tensor, value: Tensor) -> None:
        master = self.live_master(tensor)
        if master is not None:
            self.insert(tensor, master, value)
        self._write_weight(tensor, value)
        if master is None:
            self._note(tensor, value)
        elif master is not master_of(tensor):
            set_master(tensor, None)

    def _write_weight(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value)

    def _note(self, tensor: Tensor, value: Tensor) -> None:
        back_up_written(tensor, value)

    def drop_needless_note(self, tensor: Tensor) -> None:
        """Free a note that nothing reads any more, because an engine or the tensor itself holds the fp32 values."""
        master = self.live_master(tensor)
        if master is not master_of(tensor) and (master is not None or self.dtype(tensor) not in HALF_DTYPES):
            set_master(tensor, None)

    # What the checks compare. None of these is a collective.

    def weight_piece(self, tensor: Tensor) -> Piece:
        return Piece("whole", tensor.detach())

    def piece(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Piece:
        return Piece("whole", held.detach())

    def weights_beside(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """This rank's values of the master, paired with each copy of the weight that must be their rounding."""
        master = self.live_master(tensor)
        return [] if master is None else [(master.detach(), tensor.detach())]

    def is_linked(self, tensor: Tensor) -> bool:
        """Whether the weight lies in the very memory that the engine fills from what we take for its master."""
        return True

    # The optimizer's state

    def has_state_here(self, tensor: Tensor) -> bool:
        """Whether this rank holds some of the parameter's optimizer state, once there is any."""
        return self.holder(tensor) is not None

    def optimizer_state(self, tensor: Tensor) -> dict[str, Any]:
        holder = self.holder(tensor)
        state = dict(self.optimizer.state.get(holder, {})) if holder is not None else {}
        if holder is not None and state and self.counts_steps_by_group():
            state["step"] = self._group_of[holder].get("step", 0)
        return state

    def moment_shape(self, tensor: Tensor, key: str) -> tuple[int, ...]:
        """The shape of `held` for state that has a value for each of the parameter's."""
        holder = self.holder(tensor)
        assert holder is not None
        return tuple(holder.shape)

    def chooses_dtype(self, tensor: Tensor, key: str) -> bool:
        """Whether the engine, and not the optimizer, decides on this moment's dtype."""
        return False

    def clear_state(self) -> None:
        self.optimizer.state.clear()

    def write_moment(self, tensor: Tensor, key: str, value: Tensor, dtype: torch.dtype | None) -> None:
        """`dtype` is the holder's unless it is given."""
        holder = self.holder(tensor)
        assert holder is not None
        state = self.optimizer.state[holder]
        if state.get(key) is None:
            shape = self.moment_shape(tensor, key)
            # Only `zeros_like` keeps a DTensor's placements and a convolution's memory format.
            template = holder if shape == holder.shape else holder.new_empty(shape)
            state[key] = torch.zeros_like(template, dtype=dtype, requires_grad=False)
        self.insert(tensor, state[key], value, key)

    def write_scalar(self, tensor: Tensor, key: str, value: Any) -> None:
        holder = self.holder(tensor)
        assert holder is not None
        if key == "step" and self.counts_steps_by_group():
            self._group_of[holder]["step"] = int(value)
        else:
            self.optimizer.state[holder][key] = value

    def counts_steps_by_group(self) -> bool:
        return type(self.optimizer).__module__.startswith("apex.")

"""`Store` and `FlatStore`: one interface to a parameter's weight, fp32 master and moments under any engine."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, rounds_to
from mastercopy.live.masters import best_fp32_value, master_of, set_master
from mastercopy.live.notes import notes
from mastercopy.live.optimizers import OptimizerList
from mastercopy.runtime import ranks


class Piece(NamedTuple):
    """The part of a tensor that one rank holds. Ranks that report the same `place` must hold the same values."""

    place: str | None  # identifies the shard; None if no other rank holds a replica
    values: Tensor
    start: int | None = 0  # where `values` begin in the flattened tensor; None if they are not one range of it


def best_fp32_weight(weight: Tensor, backup: Tensor | None) -> tuple[Tensor, bool]:
    """Return the most precise values known for `weight`, using its fp32 backup, and whether they are exact."""
    if weight.dtype in HALF_DTYPES:
        return best_fp32_value(weight, backup)
    if backup is not None and rounds_to(backup.detach(), weight.to(backup.device)):  # upcast by `model.float()`
        return backup.detach().to(weight.device), True
    return weight, True


class Store:
    """Reads and writes a model's fp32 masters and optimizer moments. This base class assumes that none is sharded.

    Engines that shard them have subclasses. Values that are read or written are unsharded across data-parallel
    ranks, but are still tensor-parallel shards. The methods share these arguments:

    `tensor` is a parameter or buffer of the model.
    `key` names a moment, such as "exp_avg". None means the master.
    `local` is this rank's tensor that contains the master or the moment. It may be a flat vector of many parameters.
    """

    is_collective = False
    has_stepped = False  # stays False for a plain optimizer; only an engine counts its steps

    def __init__(self, optimizer: Any, masters: dict[Tensor, Tensor] | None = None) -> None:
        self.optimizer = optimizer
        self._masters = masters or {}
        self.groups: list[dict[str, Any]] = getattr(optimizer, "param_groups", [])
        self._group_of = {param: group for group in self.groups for param in group["params"]}

    # Locating a parameter's state

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape that the tensor has when it is not partitioned."""
        return tuple(tensor.shape)

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype

    def optimizer_param(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor that keys this parameter's optimizer state, or None if the optimizer does not train it.

        The key is the parameter itself, its fp32 master, or a flat vector that contains either.
        """
        if tensor in self._group_of:
            return tensor
        master = self._masters.get(tensor, master_of(tensor))
        return master if master in self._group_of else None

    def group(self, param: Tensor) -> dict[str, Any]:
        return self._group_of[param]

    def optimizer_of(self, group: dict[str, Any]) -> Any:
        """Return the optimizer that owns a parameter group. A model may have several optimizers."""
        return self.optimizer.owner(group) if isinstance(self.optimizer, OptimizerList) else self.optimizer

    def live_master(self, tensor: Tensor) -> Tensor | None:
        """Return the optimizer's tensor that contains this parameter's master, or None if it has no separate master."""
        param = self.optimizer_param(tensor)
        if param is not None and param is not tensor:
            return param
        master = master_of(tensor)
        return master if master is not None and master.requires_grad else None

    def other_trained_params(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        found = {self.optimizer_param(tensor) for tensor in tensors}
        return [param for param in self._group_of if param not in found and param.requires_grad]

    # Reading and writing values

    def extract(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Tensor:
        """Return a parameter's whole master, or its moment `key`, gathering it from each rank's `local` tensor."""
        return local.detach()

    def insert(self, tensor: Tensor, local: Tensor, value: Tensor, key: str | None = None) -> None:
        """Copy this rank's part of the whole `value` into `local`."""
        local.detach().copy_(value)

    def read_weight(self, tensor: Tensor) -> Tensor:
        """Return the values that the next forward pass will use."""
        return tensor.detach()

    def witness_weight(self, tensor: Tensor) -> Piece:
        """Return values that the next forward pass will use, found as the engine finds them. This is a collective."""
        return Piece("whole", self.read_weight(tensor))

    def read_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        """Return the unsharded master, and whether it is exact rather than upcast from half precision."""
        master = self.live_master(tensor)
        if master is not None:
            return self.extract(tensor, master), master.dtype not in HALF_DTYPES
        return self._read_without_master(tensor)

    def _read_without_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        return best_fp32_weight(self.read_weight(tensor), master_of(tensor))

    def begin_writing(self) -> None:
        """Prepare for writing weights: drop any copies of the old weights that the engine has cached."""

    def end_writing(self) -> None:
        """Finish writing weights: rebuild the caches that the engine expects."""

    def write_master(self, tensor: Tensor, value: Tensor) -> None:
        """Write `value` to the model's weight and to its fp32 master. Without a master, keep an fp32 backup."""
        master = self.live_master(tensor)
        if master is not None:
            self.insert(tensor, master, value)
        self._write_weight(tensor, value)
        if master is None:
            self._back_up(tensor, value)
        elif master is not master_of(tensor):
            set_master(tensor, None)

    def _write_weight(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value)

    def _back_up(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.dtype in HALF_DTYPES and not notes(tensor).get("for_inference"):
            set_master(tensor, value.to("cpu", torch.float32, copy=True))

    def writable_weight(self, tensor: Tensor) -> Piece | None:
        """Return `weight_piece` if writing to it sets the weight. Return None if that needs `write_master`."""
        return self.weight_piece(tensor)

    def backup_shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """Return the shape of an fp32 backup of `weight_piece`, or None if a backup must hold more than that."""
        return self.shape(tensor) if self.weight_piece(tensor).values.shape == self.shape(tensor) else None

    def share_weight(self, tensor: Tensor) -> None:
        """Complete a weight that each rank has written only where it holds the master. This is a collective."""

    # This rank's values, which are checked, saved and loaded. None of these methods is a collective.

    def weight_piece(self, tensor: Tensor) -> Piece:
        return Piece("whole", tensor.detach())

    def piece(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Piece:
        """Return this rank's part of the master or moment."""
        return Piece("whole", local.detach())

    def master_weight_pairs(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return a (master, weight) pair for each local copy of the weight. The master must round to the weight."""
        master = self.live_master(tensor)
        return [] if master is None else [(self.piece(tensor, master).values, self.weight_piece(tensor).values)]

    def is_linked(self, tensor: Tensor) -> bool:
        """Return whether the weight's memory address proves that the engine updates it from `live_master(tensor)`."""
        return True

    # The optimizer's state

    def has_state_here(self, tensor: Tensor) -> bool:
        """Return whether this rank holds some of the parameter's optimizer state, or will after a step."""
        return self.optimizer_param(tensor) is not None

    def optimizer_state(self, param: Tensor) -> dict[str, Any]:
        """Return this rank's optimizer state for `param`, adding the step count if its group keeps that (Apex)."""
        state = dict(self.optimizer.state.get(param, {}))
        if state and self._counts_steps_by_group(param):
            state["step"] = self._group_of[param].get("step", 0)
        return state

    def moment_shape(self, tensor: Tensor, key: str) -> tuple[int, ...]:
        """Return the shape of this rank's optimizer tensor that contains the parameter's moment `key`."""
        param = self.optimizer_param(tensor)
        assert param is not None
        return tuple(param.shape)

    def chooses_dtype(self, tensor: Tensor, key: str) -> bool:
        """Return whether the engine, rather than the optimizer, decides this moment's dtype."""
        return False

    def clear_state(self) -> None:
        self.optimizer.state.clear()

    def ensure_moment(self, tensor: Tensor, key: str, dtype: torch.dtype | None) -> Tensor:
        """Return this rank's tensor that contains a moment. A new one gets `dtype`, or else its parameter's dtype."""
        param = self.optimizer_param(tensor)
        assert param is not None
        state = self.optimizer.state[param]
        if state.get(key) is None:
            shape = self.moment_shape(tensor, key)
            # Only `zeros_like` keeps a DTensor's placements and a convolution's memory format.
            template = param if shape == param.shape else param.new_empty(shape)
            state[key] = torch.zeros_like(template, dtype=dtype, requires_grad=False)
        return state[key]

    def write_scalar(self, param: Tensor, key: str, value: Any) -> None:
        if key == "step" and self._counts_steps_by_group(param):
            self._group_of[param]["step"] = int(value)
        else:
            self.optimizer.state[param][key] = value

    def _counts_steps_by_group(self, param: Tensor) -> bool:
        """Return whether the optimizer keeps its step count in `param_groups`, as Apex's optimizers do."""
        return type(self.optimizer_of(self._group_of[param])).__module__.startswith("apex.")


class Part(NamedTuple):
    """A contiguous range of a flattened parameter, with the rank that holds it and its offset in that rank's vector."""

    rank: int
    start: int  # the start index in the flattened parameter
    length: int
    offset: int  # the start index in the rank's flat vector

    def in_vector(self, vector: Tensor) -> Tensor:
        return vector.detach().view(-1)[self.offset : self.offset + self.length]

    def in_param(self, whole: Tensor) -> Tensor:
        """Return this part's range of the unsharded parameter `whole`, as a view if `whole` is contiguous."""
        return whole.detach().reshape(-1)[self.start : self.start + self.length]


class FlatStore(Store):
    """A `Store` for engines that shard flat vectors. Subclasses say which rank holds which part of a parameter."""

    is_collective = True

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        """Return the parts that make up the parameter's master or moment, in order."""
        raise NotImplementedError

    def process_group(self, tensor: Tensor) -> Any:
        """Return the process group that the parameter is sharded over, or None if it is not sharded."""
        raise NotImplementedError

    def device(self, tensor: Tensor) -> torch.device:
        """Return the device on which the parameter's process group communicates."""
        return tensor.device

    def own_part(self, tensor: Tensor, key: str | None) -> Part:
        """Return this rank's part of the parameter, which has length 0 if the rank holds none."""
        mine = (part for part in self.parts(tensor, key) if part.rank == ranks.rank())
        return next(mine, Part(ranks.rank(), 0, 0, 0))

    def extract(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Tensor:
        whole = torch.empty(self.shape(tensor), dtype=local.dtype, device=self.device(tensor))
        group = self.process_group(tensor)
        for part in self.parts(tensor, key):
            if part.rank == ranks.rank():
                part.in_param(whole).copy_(part.in_vector(local))
            if group is not None:
                dist.broadcast(part.in_param(whole), part.rank, group=group)
        return whole

    def _spans_all_ranks(self, tensor: Tensor) -> bool:
        group = self.process_group(tensor)
        return group is not None and dist.get_world_size(group) == ranks.world_size()

    def insert(self, tensor: Tensor, local: Tensor, value: Tensor, key: str | None = None) -> None:
        part = self.own_part(tensor, key)
        part.in_vector(local).copy_(part.in_param(value))

    def piece(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Piece:
        part = self.own_part(tensor, key)
        place = None if self._spans_all_ranks(tensor) else f"{part.length} values from {part.start}"
        return Piece(place, part.in_vector(local), part.start)

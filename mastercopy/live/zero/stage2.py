"""`Store` classes for DeepSpeed layouts with one flat master vector per parameter group, mainly ZeRO-1 and ZeRO-2."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mastercopy.live.store import FlatStore, Part, Piece
from mastercopy.live.zero.stage0 import MUON_MOMENTUM, EngineStore
from mastercopy.runtime import ranks


class _GroupStore(EngineStore, FlatStore):
    """A `Store` with one flat vector per parameter group, sharded evenly (or unsharded, for FusedAdam at stage 0)."""

    def __init__(self, zero: Any) -> None:
        super().__init__(zero.optimizer)
        self._zero = zero
        self._flat_masters: dict[Tensor, Tensor] = {}
        self._parts: dict[Tensor, list[Part]] = {}
        self._process_groups: dict[Tensor, Any] = {}
        self._half_vectors: dict[Tensor, Tensor] = {}

    def add_group(self, index: int, parameters: list[Tensor], halves: Tensor, group: Any, paddings: Any = None) -> None:
        """Record where each parameter of group `index` lies in the flat vector, which is sharded over `group`'s ranks.

        `halves` is this rank's slice of the half-precision weights. `paddings[index]` has each parameter's padding.
        """
        flat_master = self.groups[index]["params"][0]
        self._process_groups[flat_master] = group
        self._half_vectors[flat_master] = halves
        gaps = paddings[index] if paddings else [0] * len(parameters)
        peers = [ranks.rank()] if group is None else dist.get_process_group_ranks(group)
        size = flat_master.numel()
        lengths = (parameter.numel() + gap for parameter, gap in zip(parameters, gaps, strict=True))
        for parameter, first in zip(parameters, accumulate(lengths, initial=0), strict=False):
            end = first + parameter.numel()
            if end > size * len(peers):
                raise AttributeError("the ranks' partitions are shorter than the parameters")
            borders = [first, *range(first - first % size + size, end, size), end]
            self._flat_masters[parameter] = flat_master
            self._parts[parameter] = [
                Part(peers[start // size], start - first, stop - start, start % size)
                for start, stop in pairwise(borders)
                if stop > start
            ]

    def optimizer_param(self, tensor: Tensor) -> Tensor | None:
        return self._flat_masters.get(tensor)

    def other_trained_params(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return list(self._flat_masters.keys() - set(tensors))

    def process_group(self, tensor: Tensor) -> Any:
        return self._process_groups[self._flat_masters[tensor]]

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        return self._parts[tensor]

    def master_weight_pairs(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        if tensor not in self._flat_masters:
            return []
        part = self.own_part(tensor, None)
        return [(part.in_vector(self._flat_masters[tensor]), part.in_param(tensor))]

    def share_weight(self, tensor: Tensor) -> None:
        if tensor in self._flat_masters and (group := self.process_group(tensor)) is not None:
            for part in self._parts[tensor]:
                dist.broadcast(part.in_param(tensor), part.rank, group=group)

    def is_linked(self, tensor: Tensor) -> bool:
        part = self.own_part(tensor, None)
        halves = self._half_vectors[self._flat_masters[tensor]]
        return part.in_param(tensor).data_ptr() == part.in_vector(halves).data_ptr()

    def clear_state(self) -> None:
        super().clear_state()
        self._zero._hp_optimizer_states_linked = False  # makes DeepSpeed relink the moments at the next step


class Stage2Store(_GroupStore):
    """The `Store` for ZeRO-1 and 2. Without offload, a rank with any part of a matrix has its full Muon momentum."""

    def __init__(self, zero: Any) -> None:
        super().__init__(zero)
        paddings = getattr(zero, "round_robin_bit16_padding", None)  # `parameter_alignment` adds padding
        self._momentum_parts: dict[Tensor, list[Part]] = {}
        self._momentum_sizes: dict[Tensor, int] = {}
        for index, parameters in enumerate(zero.round_robin_bit16_groups):
            group = zero.real_dp_process_group[index] or dist.group.WORLD
            halves = zero.parallel_partitioned_bit16_groups[index][dist.get_rank(group)]
            self.add_group(index, parameters, halves, group, paddings)
            if self.chooses_dtype(parameters[0], MUON_MOMENTUM) and not zero.cpu_offload:
                self._add_momentum(parameters)

    def _add_momentum(self, parameters: list[Tensor]) -> None:
        filled: dict[int, int] = {}
        for parameter in parameters:
            self._momentum_parts[parameter] = []
            for rank in (part.rank for part in self._parts[parameter]):
                self._momentum_parts[parameter].append(Part(rank, 0, parameter.numel(), filled.get(rank, 0)))
                filled[rank] = filled.get(rank, 0) + parameter.numel()
        self._momentum_sizes[self._flat_masters[parameters[0]]] = filled.get(ranks.rank(), 0)

    def _copies(self, tensor: Tensor, key: str | None) -> list[Part]:
        """Return the location of each rank's full copy of a parameter's Muon momentum. Return [] for other keys."""
        return self._momentum_parts.get(tensor, []) if key == MUON_MOMENTUM else []

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        copies = self._copies(tensor, key)
        return [copies[0]] if copies else super().parts(tensor, key)

    def own_part(self, tensor: Tensor, key: str | None) -> Part:
        mine = [part for part in self._copies(tensor, key) if part.rank == ranks.rank()]
        return mine[0] if mine else super().own_part(tensor, key)

    def piece(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Piece:
        piece = super().piece(tensor, local, key)
        return piece._replace(place="whole") if len(self._copies(tensor, key)) > 1 else piece

    def has_state_here(self, tensor: Tensor) -> bool:
        if tensor in self._momentum_parts:
            return self.own_part(tensor, MUON_MOMENTUM).length > 0
        return super().has_state_here(tensor)

    def moment_shape(self, tensor: Tensor, key: str) -> tuple[int, ...]:
        if self._copies(tensor, key):
            return (self._momentum_sizes[self._flat_masters[tensor]],)
        return super().moment_shape(tensor, key)


def bf16_store(zero: Any) -> _GroupStore:
    store = _GroupStore(zero)
    for index, parameters in enumerate(zero.bf16_groups):
        group = zero.real_dp_process_group[index] or dist.group.WORLD
        halves = zero.bf16_partitioned_groups[index][dist.get_rank(group)]
        store.add_group(index, parameters, halves, group)
    return store


def fused_store(zero: Any) -> _GroupStore:
    store = _GroupStore(zero)
    for index, parameters in enumerate(zero.fp16_groups):
        store.add_group(index, parameters, zero.fp16_groups_flat[index], group=None)
    return store

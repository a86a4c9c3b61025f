"""Support for FullyShardedDataParallel (FSDP1). Only this module uses FSDP1's private attributes.

Each FSDP unit concatenates its parameters into one flat parameter, of which each rank keeps a shard.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mastercopy.errors import Unsupported
from mastercopy.live.masters import master_of
from mastercopy.live.notes import note, notes
from mastercopy.live.store import FlatStore, Part, Piece, Store, best_fp32_weight
from mastercopy.live.wrappers import is_fsdp1, replacing
from mastercopy.runtime import ranks


def handles_in(model: nn.Module) -> list[Any]:
    units: list[Any] = [module for module in model.modules() if is_fsdp1(module)]
    for unit in units:
        unit.check_is_root()  # triggers FSDP's lazy initialisation, as a first forward pass would
    return [unit._handle for unit in units if unit._handle is not None]


def _parameters(handle: Any) -> list[nn.Parameter]:
    """Return an FSDP unit's original parameters. Without `use_orig_params` FSDP drops them, so return empty dummies."""
    flat = handle.flat_param
    if flat._params is not None:
        return flat._params
    if "stand_ins" not in notes(flat):
        note(flat, stand_ins=[nn.Parameter(flat._local_shard.new_empty(0), flat.requires_grad) for _ in flat._shapes])
    return notes(flat)["stand_ins"]


@contextmanager
def without_units(module: nn.Module, handles: list[Any]) -> Iterator[None]:
    """Temporarily restore the layers and parameter names that `module` had before FSDP wrapped it."""
    with ExitStack() as stack:
        for layer in list(module.modules()) if handles else []:
            children = {name: child.module if is_fsdp1(child) else child for name, child in layer._modules.items()}  # type: ignore[union-attr]
            parameters = {name: value for name, value in layer._parameters.items() if name != "_flat_param"}
            stack.enter_context(replacing(layer, _modules=children, _parameters=parameters))
        for handle in handles:
            infos = handle.flat_param._param_infos
            owned = {(layer, name): value for (name, layer, _), value in zip(infos, _parameters(handle), strict=True)}
            for name, layer, _, first_name, first_layer, _ in handle.flat_param._shared_param_infos:
                owned[layer, name] = owned[first_layer, first_name]
            for (layer, name), parameter in owned.items():
                layer._parameters[name] = parameter
                if name in vars(layer):  # FSDP's view of the flat parameter would shadow `_parameters[name]`
                    stack.callback(vars(layer).update, {name: vars(layer).pop(name)})
        yield


def refuse_flattened(name: str, tensor: Tensor) -> None:
    if getattr(tensor, "_fsdp_flattened", False) or getattr(tensor, "_is_flat_param", False):
        raise Unsupported(f"{name} is a shard of an FSDP unit. Pass the FSDP wrapper, not the module inside it.")


class _Place(NamedTuple):
    handle: Any
    number: int  # the parameter's index in its FSDP unit
    shape: tuple[int, ...]
    parts: list[Part]

    @property
    def shard(self) -> Tensor:
        return self.handle.flat_param._local_shard

    @property
    def uses_orig_params(self) -> bool:
        return self.handle.flat_param._params is not None


class Fsdp1Store(FlatStore):
    """The `Store` for FSDP1, whose flat shards serve as the masters. Buffers and ignored parameters are unsharded."""

    def __init__(self, optimizer: Any, handles: list[Any]) -> None:
        super().__init__(optimizer)
        self._handles = handles
        self._places: dict[Tensor, _Place] = {}
        own_ranges = []  # for each unit and parameter, the (start, length, offset) of this rank's part
        for handle in handles:
            infos = handle.flat_param._shard_param_infos
            own_ranges.append([(i.intra_param_start_idx, i.numel_in_shard, i.offset_in_shard) for i in infos])
        everyone = ranks.gather(own_ranges)
        for number, handle in enumerate(handles):
            is_sharded = handle.uses_sharded_strategy
            peers = dist.get_process_group_ranks(handle.process_group) if is_sharded else [ranks.rank()]
            for index, parameter in enumerate(_parameters(handle)):
                parts = [Part(peer, *everyone[peer][number][index]) for peer in peers]
                shape = tuple(handle.flat_param._shapes[index])
                self._places[parameter] = _Place(handle, index, shape, [part for part in parts if part.length])

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self._places[tensor].shape if tensor in self._places else tuple(tensor.shape)

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return self._places[tensor].shard.dtype if tensor in self._places else tensor.dtype

    def device(self, tensor: Tensor) -> torch.device:
        return self._places[tensor].handle.device if tensor in self._places else tensor.device

    def process_group(self, tensor: Tensor) -> Any:
        place = self._places.get(tensor)
        return place.handle.process_group if place and place.handle.uses_sharded_strategy else None

    def parts(self, tensor: Tensor, key: str | None) -> list[Part]:
        place = self._places.get(tensor)
        if place is None:
            return [Part(ranks.rank(), 0, tensor.numel(), 0)]
        if key and place.uses_orig_params:  # each parameter has moments of its own
            return [part._replace(offset=0) for part in place.parts]
        return place.parts

    def optimizer_param(self, tensor: Tensor) -> Tensor | None:
        place = self._places.get(tensor)
        return super().optimizer_param(place.handle.flat_param if place and not place.uses_orig_params else tensor)

    def live_master(self, tensor: Tensor) -> Tensor | None:
        return None

    def read_weight(self, tensor: Tensor) -> Tensor:
        place = self._places.get(tensor)
        if place and place.handle.uses_sharded_strategy and not place.handle.needs_unshard():
            gathered = place.handle._get_padded_unsharded_flat_param()
            size = place.handle.flat_param._unpadded_unsharded_size.numel()
            return place.handle._get_unflat_views(gathered[:size])[place.number].detach()
        return self._from_shards(tensor)

    def _from_shards(self, tensor: Tensor) -> Tensor:
        return self.extract(tensor, self._places[tensor].shard) if tensor in self._places else tensor.detach()

    def _read_without_master(self, tensor: Tensor) -> tuple[Tensor, bool]:
        return best_fp32_weight(self._from_shards(tensor), master_of(tensor))  # a gathered copy may be rounded

    def begin_writing(self) -> None:
        for handle in self._handles:  # the root FSDP unit stays all-gathered after a forward pass
            handle.reshard(free_unsharded_flat_param=not handle.needs_unshard())

    def _write_weight(self, tensor: Tensor, value: Tensor) -> None:
        if tensor in self._places:
            self.insert(tensor, self._places[tensor].shard, value)
        else:
            super()._write_weight(tensor, value)

    def weight_piece(self, tensor: Tensor) -> Piece:
        if tensor in self._places:
            return self.piece(tensor, self._places[tensor].shard)
        return Store.weight_piece(self, tensor)

    def master_weight_pairs(self, tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
        place = self._places.get(tensor)
        if place is None or not place.uses_orig_params:
            return []
        part = self.own_part(tensor, None)
        is_gathered = tensor.numel() != part.length
        weight = part.in_param(tensor) if is_gathered else tensor.detach().view(-1)
        return [(part.in_vector(place.shard), weight)]

    def has_state_here(self, tensor: Tensor) -> bool:
        return super().has_state_here(tensor) and self.own_part(tensor, None).length > 0

    def moment_shape(self, tensor: Tensor, key: str) -> tuple[int, ...]:
        place = self._places.get(tensor)
        if place and not place.uses_orig_params:
            return tuple(place.shard.shape)
        return (self.own_part(tensor, key).length,) if self.process_group(tensor) else self.shape(tensor)

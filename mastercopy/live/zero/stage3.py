"""The store for ZeRO stage 3, where each parameter is padded and split into one equal piece per rank."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.errors import Unsupported
from mastercopy.live.masters import best_fp32_value, master_of
from mastercopy.live.store import Piece
from mastercopy.live.zero import is_partitioned
from mastercopy.live.zero.stage0 import MUON_MOMENTUM, EngineStore
from mastercopy.runtime import ranks


class Stage3Store(EngineStore):
    """The store for ZeRO-3. `zero` is DeepSpeed's optimizer, or None for a partitioned model without one."""

    is_collective = True

    def __init__(self, zero: Any) -> None:
        super().__init__(zero.optimizer if zero is not None else None)
        self._zero = zero
        self._had_gathered = False
        self._places: dict[Tensor, tuple[int, int]] = {}  # parameter -> (sub-group index, offset in its flat vector)
        if zero is None:
            return
        if zero.swap_optimizer or getattr(zero, "backup_optimizer", None) is not None:
            raise Unsupported("offload to NVMe and partial offload are not supported. Offload to the CPU.")
        for index, parameters in enumerate(zero.fp16_groups):
            for parameter in parameters:
                self._places[parameter] = index, zero.grad_position[zero.get_param_id(parameter)][1]
        # Between steps DeepSpeed empties each group's "params" list, so map flat vectors to their groups here.
        flats = enumerate(zero.fp32_partitioned_groups_flat)
        self._group_of = {flat: self.groups[zero.sub_group_to_group_id[index]] for index, flat in flats}

    def shape(self, tensor: Any) -> tuple[int, ...]:
        if not is_partitioned(tensor):
            return tuple(tensor.shape)
        if hasattr(tensor.ds_tensor, "ds_quant_scale"):
            raise Unsupported("zero_quantized_nontrainable_weights is not supported: it keeps no exact weights.")
        return tuple(tensor.ds_shape)

    def dtype(self, tensor: Any) -> torch.dtype:
        return tensor.ds_tensor.dtype if is_partitioned(tensor) else tensor.dtype

    def optimizer_param(self, tensor: Tensor) -> Tensor | None:
        return self._zero.fp32_partitioned_groups_flat[self._places[tensor][0]] if tensor in self._places else None

    def other_trained_params(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return list(self._places.keys() - set(tensors))

    def extract(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Tensor:
        return _gather(tensor, self._piece_in(tensor, local))

    def insert(self, tensor: Tensor, local: Tensor, value: Tensor, key: str | None = None) -> None:
        self._piece_in(tensor, local).copy_(_padded_piece(tensor, value))

    def read_weight(self, tensor: Any) -> Tensor:
        """All-gather the weight with DeepSpeed's own code, so that the result is independent of our layout logic."""
        if not is_partitioned(tensor) or _is_gathered(tensor):
            return tensor.detach()
        secondary = tensor.ds_secondary_tensor
        tensor.all_gather()
        whole = tensor.detach().clone()
        tensor.partition()
        tensor.ds_secondary_tensor = secondary  # undo `partition()`'s replacement of the ZeRO++ secondary shard
        if secondary is not None:  # under ZeRO++ the forward pass gathers the secondary shards instead
            start = len(secondary) * dist.get_rank(tensor.ds_zero_param_process_group)
            own_range = whole.view(-1)[start : start + len(secondary)]
            own_range.copy_(secondary[: len(own_range)])
        return whole

    def _read_without_master(self, tensor: Any) -> tuple[Tensor, bool]:
        if not is_partitioned(tensor):
            return super()._read_without_master(tensor)
        piece = self._own_weights(tensor)
        if piece.dtype not in HALF_DTYPES:
            return _gather(tensor, piece), True
        backup = master_of(tensor)
        if backup is not None and backup.shape == tensor.ds_shape:
            backup = _padded_piece(tensor, backup)
        piece = piece.clone()
        piece[_own_length(tensor) :] = 0  # DeepSpeed leaves the padding uninitialised
        piece, exact = best_fp32_value(piece, backup)
        return _gather(tensor, piece), exact

    def _own_weights(self, tensor: Any) -> Tensor:
        """Return this rank's weight shard. If frozen, cut it from the gathered copy, which a LoRA merge changes."""
        if tensor not in self._places and self._has_exact_copy(tensor):
            return _padded_piece(tensor, tensor.detach()).to(tensor.ds_tensor.device)
        return tensor.ds_tensor.detach()

    def _has_exact_copy(self, tensor: Any) -> bool:
        """Return whether the weight has an exact all-gathered copy. Quantisation and autocast make the copy inexact."""
        is_coarser = self._quantises or hasattr(tensor, "comm_dtype")
        return _is_gathered(tensor) and not is_coarser

    def begin_writing(self) -> None:
        cache = self._zero or getattr(self.engine, "optimizer", None)  # an inference-only engine also caches weights
        self._had_gathered = any(map(_is_gathered, getattr(cache, "persistent_parameters", ())))
        if cache is not None:
            cache.empty_partition_cache()

    def end_writing(self) -> None:
        """All-gather ZeRO-3's persistent parameters again if they were gathered before, or if weights are quantised.

        A step leaves them gathered, and under quantisation that affects the results. In other cases they must stay
        sharded until the first step, during which the engine learns which other layers use them.
        """
        if self._zero is not None and (self._had_gathered or self._quantises):
            self._zero.checkpoint_event_epilogue()

    @property
    def _quantises(self) -> bool:
        return self._zero is not None and self._zero.parameter_offload.zero_quantized_weights

    def _write_weight(self, tensor: Any, value: Tensor) -> None:
        if not is_partitioned(tensor):
            super()._write_weight(tensor, value)
            return
        tensor.ds_tensor.detach().copy_(_padded_piece(tensor, value))
        tensor.ds_secondary_tensor = None
        if _is_gathered(tensor):
            tensor.data.copy_(value)

    def _back_up(self, tensor: Tensor, value: Tensor) -> None:
        super()._back_up(tensor, _padded_piece(tensor, value) if is_partitioned(tensor) else value)

    def writable_weight(self, tensor: Any) -> Piece | None:
        if is_partitioned(tensor):
            if _is_gathered(tensor):
                return None
            tensor.ds_secondary_tensor = None
            master = self.live_master(tensor)
            for piece in (tensor.ds_tensor.detach(), *([] if master is None else [self._piece_in(tensor, master)])):
                piece[_own_length(tensor) :] = 0  # DeepSpeed leaves the padding uninitialised
        return self.weight_piece(tensor)

    def backup_shape(self, tensor: Any) -> tuple[int, ...] | None:
        return (tensor.partition_numel(),) if is_partitioned(tensor) else super().backup_shape(tensor)

    def weight_piece(self, tensor: Any) -> Piece:
        return _unpadded(tensor, self._own_weights(tensor)) if is_partitioned(tensor) else super().weight_piece(tensor)

    def piece(self, tensor: Tensor, local: Tensor, key: str | None = None) -> Piece:
        return _unpadded(tensor, self._piece_in(tensor, local))

    def master_weight_pairs(self, tensor: Any) -> list[tuple[Tensor, Tensor]]:
        param = self.optimizer_param(tensor)
        if param is None:
            return []
        master = self.piece(tensor, param).values
        pairs = [(master, self.weight_piece(tensor).values)]
        if self._has_exact_copy(tensor):
            pairs.append((master, _padded_piece(tensor, tensor.detach())[: len(master)]))
        return pairs

    def is_linked(self, tensor: Any) -> bool:
        halves = self._zero.fp16_partitioned_groups_flat[self._places[tensor][0]]
        return halves is not None and self._piece_in(tensor, halves).data_ptr() == tensor.ds_tensor.data_ptr()

    def clear_state(self) -> None:
        """Clear the optimizer state. Muon's momentum buffers are zeroed in place, as the engine holds references."""
        params = {self.optimizer_param(tensor) for tensor in self._places if self.chooses_dtype(tensor, MUON_MOMENTUM)}
        kept = {param: self.optimizer.state[param][MUON_MOMENTUM] for param in params}
        super().clear_state()
        for param, momentum in kept.items():
            self.optimizer.state[param][MUON_MOMENTUM] = momentum.zero_()

    def _piece_in(self, tensor: Any, local: Tensor) -> Tensor:
        """Return the parameter's piece, padding included, as a view of this rank's flat vector."""
        return local.detach().narrow(0, self._places[tensor][1], tensor.partition_numel())


def _is_gathered(tensor: Any) -> bool:
    return tensor.ds_status.name == "AVAILABLE"


def _own_start(tensor: Any) -> int:
    return tensor.partition_numel() * dist.get_rank(tensor.ds_process_group)


def _own_length(tensor: Any) -> int:
    return max(0, min(tensor.partition_numel(), tensor.ds_numel - _own_start(tensor)))


def _padded_piece(tensor: Any, whole: Tensor) -> Tensor:
    start = _own_start(tensor)
    real = whole.reshape(-1)[start : start + _own_length(tensor)]
    return torch.cat([real, real.new_zeros(tensor.partition_numel() - len(real))])


def _unpadded(tensor: Any, piece: Tensor) -> Piece:
    is_unique = dist.get_world_size(tensor.ds_process_group) == ranks.world_size()
    start = _own_start(tensor)
    return Piece(None if is_unique else f"from {start}", piece[: _own_length(tensor)], start)


def _gather(tensor: Any, piece: Tensor) -> Tensor:
    count = dist.get_world_size(tensor.ds_process_group)
    whole = torch.empty(count, piece.numel(), dtype=piece.dtype, device=tensor.device)
    dist.all_gather(list(whole), piece.to(tensor.device), group=tensor.ds_process_group)
    return whole.view(-1)[: tensor.ds_numel].view(tensor.ds_shape)

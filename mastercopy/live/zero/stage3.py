"""DeepSpeed's stage 3, where each parameter is padded and cut into equal pieces, one a rank."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mastercopy import ranks
from mastercopy.errors import Unsupported
from mastercopy.live.masters import HALF_DTYPES, back_up_written, best_fp32_value, master_of
from mastercopy.live.store import Piece
from mastercopy.live.zero import is_partitioned
from mastercopy.live.zero.stage0 import MUON_MOMENTUM, EngineStore
from mastercopy.sources.base import Run


class Stage3Store(EngineStore):
    is_collective = True

    def __init__(self, zero: Any) -> None:
        super().__init__(zero.optimizer if zero is not None else None)
        self._zero = zero
        self._had_gathered = False
        self._places: dict[Tensor, tuple[int, int]] = {}  # the sub-group, and the offset in its vectors
        if zero is None:
            return
        if zero.swap_optimizer or getattr(zero, "backup_optimizer", None) is not None:
            raise Unsupported("offload to NVMe and partial offload are not supported. Offload to the CPU.")
        for index, parameters in enumerate(zero.fp16_groups):
            for parameter in parameters:
                self._places[parameter] = index, zero.grad_position[zero.get_param_id(parameter)][1]
        # Between steps DeepSpeed leaves the optimizer's own lists of parameters empty.
        self._group_of = {
            flat: self.groups[zero.sub_group_to_group_id[index]]
            for index, flat in enumerate(zero.fp32_partitioned_groups_flat)
        }

    def shape(self, tensor: Any) -> tuple[int, ...]:
        if not is_partitioned(tensor):
            return tuple(tensor.shape)
        if hasattr(tensor.ds_tensor, "ds_quant_scale"):
            raise Unsupported("zero_quantized_nontrainable_weights is not supported: it keeps no exact weights.")
        return tuple(tensor.ds_shape)

    def dtype(self, tensor: Any) -> torch.dtype:
        return tensor.ds_tensor.dtype if is_partitioned(tensor) else tensor.dtype

    def holder(self, tensor: Tensor) -> Tensor | None:
        return self._zero.fp32_partitioned_groups_flat[self._places[tensor][0]] if tensor in self._places else None

    def trained_besides(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return list(self._places.keys() - set(tensors))

    def extract(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Tensor:
        return _gather(tensor, self._piece_in(tensor, held))

    def runs(self, tensor: Any, held: Tensor, key: str | None = None) -> list[Run]:
        peers = dist.get_process_group_ranks(tensor.ds_process_group or dist.group.WORLD)
        if len(peers) < ranks.world_size():
            return []
        piece = self._piece_in(tensor, held)
        lengths = [min(len(piece), tensor.ds_numel - start) for start in range(0, tensor.ds_numel, len(piece))]
        return [
            Run(peer, length, piece[:length] if peer == ranks.rank() else None)
            for peer, length in zip(peers, lengths, strict=False)
        ]

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor, key: str | None = None) -> None:
        self._piece_in(tensor, held).copy_(_padded_piece(tensor, value))

    def read_weight(self, tensor: Any) -> Tensor:
        """By DeepSpeed's own gather, which shares none of our assumptions."""
        if not is_partitioned(tensor):
            return tensor.detach()
        if _is_gathered(tensor):
            return tensor.detach()
        secondary = tensor.ds_secondary_tensor
        tensor.all_gather()
        whole = tensor.detach().clone()
        tensor.partition()
        tensor.ds_secondary_tensor = secondary  # as it was: partitioning makes one
        if secondary is not None:  # under ZeRO++ a forward pass gathers these instead
            start = len(secondary) * dist.get_rank(tensor.ds_zero_param_process_group)
            stretch = whole.view(-1)[start : start + len(secondary)]
            stretch.copy_(secondary[: len(stretch)])
        return whole

    def _read_without_master(self, tensor: Any) -> tuple[Tensor, bool]:
        if not is_partitioned(tensor):
            return super()._read_without_master(tensor)
        piece, exact = tensor.ds_tensor.detach(), True
        if piece.dtype in HALF_DTYPES:
            noted = master_of(tensor)
            if noted is not None and noted.shape == tensor.ds_shape:
                noted = _padded_piece(tensor, noted)
            piece = piece.clone()
            piece[_own_length(tensor) :] = 0  # DeepSpeed leaves the padding uninitialised
            piece, exact = best_fp32_value(piece, noted)
        return _gather(tensor, piece), exact

    def begin_writing(self) -> None:
        cache = self._zero or getattr(self.engine, "optimizer", None)  # an engine for inference has one too
        self._had_gathered = any(map(_is_gathered, getattr(cache, "persistent_parameters", ())))
        if cache is not None:
            cache.empty_partition_cache()

    def end_writing(self) -> None:
        """A step leaves the small parameters gathered, which under quantisation changes what they compute.

        Before the first step they otherwise stay apart: that is how the engine learns which layers borrow them.
        """
        if self._zero is not None and (self._had_gathered or self._quantises):
            self._zero.checkpoint_event_epilogue()

    @property
    def _quantises(self) -> bool:
        return self._zero.parameter_offload.zero_quantized_weights

    def _write_weight(self, tensor: Any, value: Tensor) -> None:
        if not is_partitioned(tensor):
            super()._write_weight(tensor, value)
            return
        tensor.ds_tensor.detach().copy_(_padded_piece(tensor, value))
        tensor.ds_secondary_tensor = None
        if _is_gathered(tensor):
            tensor.data.copy_(value)

    def _note(self, tensor: Tensor, value: Tensor) -> None:
        back_up_written(tensor, _padded_piece(tensor, value) if is_partitioned(tensor) else value)

    def weight_piece(self, tensor: Any) -> Piece:
        return _unpadded(tensor, tensor.ds_tensor.detach()) if is_partitioned(tensor) else super().weight_piece(tensor)

    def piece(self, tensor: Tensor, held: Tensor, key: str | None = None) -> Piece:
        return _unpadded(tensor, self._piece_in(tensor, held))

    def weights_beside(self, tensor: Any) -> list[tuple[Tensor, Tensor]]:
        holder = self.holder(tensor)
        if holder is None:
            return []
        master = self.piece(tensor, holder).values
        pairs = [(master, self.weight_piece(tensor).values)]
        # Quantised or under autocast, a gathered copy is coarser than the pieces.
        is_coarser = self._quantises or hasattr(tensor, "comm_dtype")
        if _is_gathered(tensor) and not is_coarser:
            pairs.append((master, _padded_piece(tensor, tensor.detach())[: len(master)]))
        return pairs

    def is_linked(self, tensor: Any) -> bool:
        halves = self._zero.fp16_partitioned_groups_flat[self._places[tensor][0]]
        return halves is not None and self._piece_in(tensor, halves).data_ptr() == tensor.ds_tensor.data_ptr()

    def clear_state(self) -> None:
        """The engine made Muon's momentum buffers itself, and keeps references to them."""
        holders = {self.holder(tensor) for tensor in self._places if self.chooses_dtype(tensor, MUON_MOMENTUM)}
        kept = {holder: self.optimizer.state[holder][MUON_MOMENTUM] for holder in holders}
        super().clear_state()
        for holder, momentum in kept.items():
            self.optimizer.state[holder][MUON_MOMENTUM] = momentum.zero_()

    def _piece_in(self, tensor: Any, held: Tensor) -> Tensor:
        return held.detach().narrow(0, self._places[tensor][1], tensor.partition_numel())


def _is_gathered(tensor: Any) -> bool:
    return tensor.ds_status.name == "AVAILABLE"


def _own_start(tensor: Any) -> int:
    return tensor.partition_numel() * dist.get_rank(tensor.ds_process_group)


def _own_length(tensor: Any) -> int:
    return max(0, min(tensor.partition_numel(), tensor.ds_numel - _own_start(tensor)))


def _padded_piece(tensor: Any, whole: Tensor) -> Tensor:
    real = whole.reshape(-1)[_own_start(tensor) :][: _own_length(tensor)]
    return torch.cat([real, real.new_zeros(tensor.partition_numel() - len(real))])


def _unpadded(tensor: Any, piece: Tensor) -> Piece:
    is_unique = dist.get_world_size(tensor.ds_process_group) == ranks.world_size()
    return Piece(None if is_unique else f"from {_own_start(tensor)}", piece[: _own_length(tensor)])


def _gather(tensor: Any, piece: Tensor) -> Tensor:
    count = dist.get_world_size(tensor.ds_process_group)
    whole = torch.empty(count, piece.numel(), dtype=piece.dtype, device=tensor.device)
    dist.all_gather(list(whole), piece.to(tensor.device), group=tensor.ds_process_group)
    return whole.view(-1)[: tensor.ds_numel].view(tensor.ds_shape)

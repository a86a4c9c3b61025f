"""DeepSpeed's masters and moments. Every use of DeepSpeed's private names is in this module.

The flat partitions are read directly: DeepSpeed's `safe_*` calls do nothing at stage 0, turn -0.0
into +0.0 at stage 2, and fail at stage 3 when a size does not divide over the ranks.
"""

import logging
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor, nn

from mastercopy import ranks
from mastercopy.device import has_gpu
from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.live.masters import HALF_DTYPES, best_known, master_of, note_written
from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a, layers, optimizer_layers
from mastercopy.sources.base import Run

TESTED_VERSION = "0.20.3"
# Before it, DeepSpeed marks a gradient norm that is not finite as -1, squares that, and takes the step.
_OLDEST_SAFE_VERSION = "0.19.8"


def import_deepspeed() -> Any:
    """DeepSpeed, set up so that on a CPU it accepts fp16 and compiles nothing."""
    on_cpu = not has_gpu()
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError as error:
        raise MastercopyError(f"DeepSpeed does not import ({error}). Install the 'deepspeed' extra.") from error
    _check_version(deepspeed.__version__)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It calls collectives by names that PyTorch deprecates, which no user can mend.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # it is the rank's own
    if on_cpu:
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


@cache
def _check_version(version: str) -> None:
    release = Version(version).release
    if release < Version(_OLDEST_SAFE_VERSION).release:
        raise MastercopyError(
            f"DeepSpeed {version} is refused: before {_OLDEST_SAFE_VERSION} it applies steps whose gradients are NaN. "
            f"Run `pip install deepspeed=={TESTED_VERSION}`."
        )
    if release != Version(TESTED_VERSION).release:
        ranks.warn(f"DeepSpeed {version} is not the tested {TESTED_VERSION}. `mastercopy selftest` checks it.")


def gradient_norm(engine: Any) -> float:
    """The global norm of the step under way, at ZeRO stages 1 to 3. DeepSpeed publishes it only afterwards."""
    return float(engine.optimizer._global_grad_norm)


def is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def deepspeed_store(model: nn.Module, optimizer: Any, tensors: Sequence[Tensor]) -> Store | None:
    """The store of a model that DeepSpeed trains or has partitioned, else None."""
    engines: list[Any] = [layer for layer in layers(model) if is_a(layer, "deepspeed", "DeepSpeedEngine")]
    linked = [getattr(tensor, "_z3_optimizer", None) for tensor in tensors]
    candidates: list[Any] = [*(engine.optimizer for engine in engines), *optimizer_layers(optimizer), *linked]
    try:
        for candidate in candidates:
            if is_a(candidate, "deepspeed", "DeepSpeedZeroOptimizer_Stage3"):
                return _PartitionedStore(candidate)
            if is_a(candidate, "deepspeed", "DeepSpeedZeroOptimizer"):
                return _FlatStore(candidate, candidate.bit16_groups)
            if is_a(candidate, "deepspeed", "BF16_Optimizer"):
                return _FlatStore(candidate, candidate.bf16_groups)
            if is_a(candidate, "deepspeed", "FP16_UnfusedOptimizer"):
                pairs = zip(_chain(candidate.fp16_groups), _chain(candidate.fp32_groups), strict=True)
                return Store(candidate.optimizer, dict(pairs))
            if is_a(candidate, "deepspeed", "DeepSpeedOptimizer"):
                raise AttributeError(f"{type(candidate).__name__} is not supported")
    except AttributeError as error:
        raise CheckpointError(
            f"cannot find the fp32 masters in this DeepSpeed optimizer ({error}). "
            f"Use DeepSpeed {TESTED_VERSION} with ZeRO stage 1 to 3, or stage 0 with a PyTorch optimizer."
        ) from error
    if any(hasattr(tensor, "_hp_mapping") for tensor in tensors):
        raise CheckpointError(
            "this module's fp32 masters are inside a DeepSpeed engine. Pass the engine, not its module."
        )
    if any(map(is_partitioned, tensors)):
        return _PartitionedStore(None)
    return Store(engines[0].basic_optimizer) if engines else None


def _chain(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


class _FlatStore(Store):
    """Stages 1 and 2: a group's masters lie end to end in one vector, of which each rank holds a run."""

    is_collective = True

    def __init__(self, zero: Any, groups: list[list[Any]]) -> None:
        super().__init__(zero.optimizer)
        self._process_group = zero.dp_process_group
        self._holders = {
            parameter: zero.optimizer.param_groups[index]["params"][0]
            for index, group in enumerate(groups)
            for parameter in group
        }
        everyone = ranks.gather([self._own_run(parameter) for parameter in self._holders])
        peers = dist.get_process_group_ranks(self._process_group or dist.group.WORLD)
        self._runs = {
            parameter: [(peer, *everyone[peer][index]) for peer in peers if everyone[peer][index][1]]
            for index, parameter in enumerate(self._holders)
        }
        if any(sum(run[2] for run in runs) != parameter.numel() for parameter, runs in self._runs.items()):
            raise AttributeError("the ranks' partitions do not add up to the parameters")

    @staticmethod
    def _own_run(parameter: Any) -> tuple[int, int, int]:
        """Start in the parameter, length, and start in this rank's partition."""
        mapping = parameter._hp_mapping
        if mapping is None:
            return 0, 0, 0
        address = mapping.lp_fragment_address
        return int(address.start), int(address.numel), int(mapping.hp_fragment_address.start)

    def holder(self, tensor: Tensor) -> Tensor | None:
        return self._holders.get(tensor)

    def extract(self, tensor: Tensor, held: Tensor) -> Tensor:
        whole = torch.empty(tensor.numel(), dtype=held.dtype, device=tensor.device)
        for peer, start, length, offset in self._runs[tensor]:
            run = whole[start : start + length]
            if peer == ranks.rank():
                run.copy_(held.detach()[offset : offset + length])
            dist.broadcast(run, peer, group=self._process_group)
        return whole.view(tensor.shape)

    def runs(self, tensor: Tensor, held: Tensor) -> list[Run]:
        if dist.get_world_size(self._process_group) < ranks.world_size():
            return []
        return [
            Run(peer, length, held.detach()[offset : offset + length] if peer == ranks.rank() else None)
            for peer, _, length, offset in sorted(self._runs[tensor], key=lambda run: run[1])
        ]

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor) -> None:
        start, length, offset = self._own_run(tensor)
        held.detach()[offset : offset + length].copy_(value.reshape(-1)[start : start + length])


class _PartitionedStore(Store):
    """Stage 3: each parameter is padded and cut into equal pieces, one a rank."""

    is_collective = True

    def __init__(self, zero: Any) -> None:
        super().__init__(zero.optimizer if zero is not None else None)
        self._zero = zero
        self._places: dict[Tensor, tuple[Tensor, int]] = {}
        if zero is None:
            return
        if zero.swap_optimizer or getattr(zero, "backup_optimizer", None) is not None:
            raise AttributeError("offload to NVMe and partial offload are not supported")
        for flat, group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            for parameter in group:
                self._places[parameter] = flat, zero.grad_position[zero.get_param_id(parameter)][1]
        # Between steps DeepSpeed leaves the optimizer's own lists of parameters empty.
        for index, flat in enumerate(zero.fp32_partitioned_groups_flat):
            self._groups[flat] = zero.optimizer.param_groups[zero.sub_group_to_group_id[index]]

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)

    def holder(self, tensor: Tensor) -> Tensor | None:
        return self._places[tensor][0] if tensor in self._places else None

    def extract(self, tensor: Tensor, held: Tensor) -> Tensor:
        return self._gather(tensor, self._piece_in(tensor, held))

    def runs(self, tensor: Any, held: Tensor) -> list[Run]:
        peers = dist.get_process_group_ranks(tensor.ds_process_group or dist.group.WORLD)
        if len(peers) < ranks.world_size():
            return []
        piece = self._piece_in(tensor, held)
        lengths = [min(len(piece), tensor.ds_numel - start) for start in range(0, tensor.ds_numel, len(piece))]
        return [
            Run(peer, length, piece[:length] if peer == ranks.rank() else None)
            for peer, length in zip(peers, lengths, strict=False)
        ]

    def insert(self, tensor: Tensor, held: Tensor, value: Tensor) -> None:
        self._piece_in(tensor, held).copy_(self._own_piece(tensor, value))

    def begin_writing(self) -> None:
        if self._zero is not None:
            self._zero.empty_partition_cache()

    def _read_untrained(self, tensor: Any) -> tuple[Tensor, bool]:
        if not is_partitioned(tensor):
            return super()._read_untrained(tensor)
        piece, exact = tensor.ds_tensor.detach(), True
        if piece.dtype in HALF_DTYPES:
            noted = master_of(tensor)
            if noted is not None and noted.shape == tensor.ds_shape:
                noted = self._own_piece(tensor, noted)
            # DeepSpeed leaves the padding uninitialised, so it cannot be compared with the note.
            start = piece.numel() * dist.get_rank(tensor.ds_process_group)
            piece = piece.clone()
            piece[max(0, tensor.ds_numel - start) :] = 0
            piece, exact = best_known(piece, noted)
        return self._gather(tensor, piece), exact

    def _write_weight(self, tensor: Any, value: Tensor, keep_note: bool) -> None:
        if not is_partitioned(tensor):
            super()._write_weight(tensor, value, keep_note)
            return
        piece = self._own_piece(tensor, value)
        tensor.ds_tensor.detach().copy_(piece)
        if tensor.numel():
            tensor.data.copy_(value)
        if keep_note:
            note_written(tensor, piece)

    def _piece_in(self, tensor: Any, held: Tensor) -> Tensor:
        return held.detach().narrow(0, self._places[tensor][1], tensor.partition_numel())

    @staticmethod
    def _own_piece(tensor: Any, value: Tensor) -> Tensor:
        size = tensor.partition_numel()
        start = size * dist.get_rank(tensor.ds_process_group)
        real = value.reshape(-1)[start : start + size]
        return torch.cat([real, real.new_zeros(size - len(real))])

    @staticmethod
    def _gather(tensor: Any, piece: Tensor) -> Tensor:
        count = dist.get_world_size(tensor.ds_process_group)
        whole = torch.empty(count, piece.numel(), dtype=piece.dtype, device=tensor.device)
        dist.all_gather(list(whole), piece.to(tensor.device), group=tensor.ds_process_group)
        return whole.view(-1)[: tensor.ds_numel].view(tensor.ds_shape)


def use_autocast(config: dict[str, Any], model: nn.Module) -> None:
    """Turn a half-precision configuration into one with fp32 weights under autocast, which a layer can leave."""
    dtype = next((name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True), None)
    if dtype is None:
        return
    config[dtype] = {"enabled": False}
    config["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    for parameter in model.parameters():
        for held in (parameter, getattr(parameter, "ds_tensor", parameter)):
            if held.dtype in HALF_DTYPES:
                held.data = held.data.float()


_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _scalers(engine: Any) -> tuple[Any, Any]:
    """DeepSpeed's own dynamic loss scaler, and PyTorch's under autocast. Either may be None."""
    zero = engine.optimizer
    own = getattr(zero, "loss_scaler", None) or getattr(zero, "loss_scale_config", None)
    pytorchs = getattr(zero, "torch_autocast_gradscaler", None) or getattr(engine, "torch_autocast_z0_gradscaler", None)
    return own if engine.fp16_enabled() and engine.dynamic_loss_scale() else None, pytorchs


def loss_scale_state(engine: Any) -> dict[str, Any]:
    own, pytorchs = _scalers(engine)
    state = {name: getattr(own, name) for name in _SCALER_FIELDS if hasattr(own, name)}
    return state | ({"autocast": pytorchs.state_dict()} if pytorchs else {})


def load_loss_scale(engine: Any, state: dict[str, Any]) -> None:
    own, pytorchs = _scalers(engine)
    for name in _SCALER_FIELDS:
        if name in state and hasattr(own, name):
            setattr(own, name, state[name])
    if pytorchs and state.get("autocast"):
        pytorchs.load_state_dict(state["autocast"])

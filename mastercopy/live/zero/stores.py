"""Choosing the `Store` for a DeepSpeed engine, and finding how its automatic tensor parallelism (AutoTP) shards.

The stores read the flat partitions directly, because DeepSpeed's `safe_*` functions do nothing at stage 0, turn -0.0
into +0.0 at stage 2, read the wrong parameter under `round_robin_gradients`, and fail at stage 3 on uneven sizes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mastercopy.errors import Unsupported
from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a, layers, optimizer_layers
from mastercopy.live.zero import TESTED_VERSION, is_partitioned
from mastercopy.live.zero.settings import refuse_unknown_engine
from mastercopy.live.zero.stage0 import EngineStore, unfused_store
from mastercopy.live.zero.stage2 import Stage2Store, bf16_store, fused_store
from mastercopy.live.zero.stage3 import Stage3Store

_STORES: dict[str, Any] = {
    "FP16_UnfusedOptimizer": unfused_store,
    "FP16_Optimizer": fused_store,
    "BF16_Optimizer": bf16_store,
    "DeepSpeedZeroOptimizer": Stage2Store,
    "DeepSpeedZeroOptimizer_Stage3": Stage3Store,
}


def deepspeed_store(model: nn.Module, optimizer: Any, tensors: Sequence[Tensor]) -> Store | None:
    """Return the store for a model that DeepSpeed trains or has partitioned, or None for any other model."""
    engine: Any = next((layer for layer in layers(model) if is_a(layer, "deepspeed", "DeepSpeedEngine")), None)
    linked = dict.fromkeys(getattr(tensor, "_z3_optimizer", None) for tensor in tensors)
    candidates = [getattr(engine, "optimizer", None), *optimizer_layers(optimizer), *linked]
    zero = next((each for each in candidates if is_a(each, "deepspeed", "DeepSpeedOptimizer")), None)
    try:
        if engine is not None:
            refuse_unknown_engine(engine, tensors)
        store = _store_of(zero, engine, tensors)
    except AttributeError as error:
        raise Unsupported(
            f"cannot find the fp32 masters in this DeepSpeed engine ({error}). Use DeepSpeed {TESTED_VERSION}."
        ) from error
    if store is not None and engine is not None:
        store.engine = engine
    return store


def _store_of(zero: Any, engine: Any, tensors: Sequence[Tensor]) -> EngineStore | None:
    if zero is not None:
        # Match DeepSpeed's exact class, because its subclasses, such as ZenFlow's, keep their state elsewhere.
        kind = next(base.__name__ for base in type(zero).__mro__ if base.__module__.startswith("deepspeed."))
        if kind not in _STORES:
            raise Unsupported(f"DeepSpeed's {kind} is not supported. Use plain ZeRO, at any stage.")
        return _STORES[kind](zero)
    if any(hasattr(tensor, "_hp_mapping") for tensor in tensors):
        raise Unsupported("this module's masters are inside a DeepSpeed engine. Pass the engine, not its module.")
    if any(map(is_partitioned, tensors)):
        return Stage3Store(None)
    return None if engine is None else EngineStore(engine.basic_optimizer)


@dataclass
class AutoTpSplit:
    """How DeepSpeed's automatic tensor parallelism (AutoTP) shards a parameter. Its methods mirror `Split`'s."""

    shards: Any  # the `ParamAffineMap` that AutoTP keeps for universal checkpoints
    group: Any

    def whole_shape(self, shard_shape: tuple[int, ...]) -> tuple[int, ...]:
        described = self.shards.shard_shapes[dist.get_rank(self.group)]
        if shard_shape != described:
            raise Unsupported(f"AutoTP describes a shard of shape {list(described)}, and it has {list(shard_shape)}.")
        return self.shards.logical_shape

    def own_shard(self, whole: Tensor) -> Tensor:
        return self.shards.extract(whole, dist.get_rank(self.group))

    def gather(self, shard: Tensor) -> Tensor:
        sizes = {rank: math.prod(shape) for rank, shape in self.shards.shard_shapes.items()}
        padded = shard.new_zeros(max(sizes.values()))
        padded[: shard.numel()] = shard.flatten()
        everyone = padded.new_empty(len(sizes), len(padded))
        dist.all_gather(list(everyone), padded, group=self.group)
        return self.shards.rebuild({rank: everyone[rank, :size].clone() for rank, size in sizes.items()})


def autotp_split(name: str, tensor: Any) -> AutoTpSplit | None:
    """Return how AutoTP split a tensor, or None if it is whole. Raise `Unsupported` if the shards cannot be joined."""
    if not getattr(tensor, "ds_is_replaced_module", False):
        return None
    layer = tensor.gather_params.__self__
    description = getattr(tensor, "ds_autotp_universal_checkpoint_meta", {}).get("conversion", {})
    if layer.tp_world_size == 1 or description.get("replicated"):
        return None
    if "affine_map" in description:
        from deepspeed.checkpoint.affine import ParamAffineMap

        shards = ParamAffineMap.from_dict(description["affine_map"])
        # A shard that is scaled, or that several ranks train separately, has no single master.
        pieces = [piece for of_rank in shards.pieces_by_rank.values() for piece in of_rank]
        if all(piece.scale == 1 and len(piece.locations) == 1 for piece in pieces):
            return AutoTpSplit(shards, layer.mp_group)
    raise Unsupported(f"how AutoTP's {type(layer).__name__} splits {name} is not supported. Turn off tensor_parallel.")

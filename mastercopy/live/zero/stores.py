"""Choosing the store that finds a DeepSpeed engine's masters and moments.

The flat partitions are read directly. DeepSpeed's `safe_*` calls do nothing at stage 0, turn -0.0 into +0.0 at
stage 2, read other parameters' values under `round_robin_gradients`, and fail at stage 3 on uneven sizes.
"""

from collections.abc import Sequence
from typing import Any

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
        # DeepSpeed's own subclasses, such as ZenFlow's, keep state elsewhere.
        kind = next(base.__name__ for base in type(zero).__mro__ if base.__module__.startswith("deepspeed."))
        if kind not in _STORES:
            raise Unsupported(f"DeepSpeed's {kind} is not supported. Use plain ZeRO, at any stage.")
        return _STORES[kind](zero)
    if any(hasattr(tensor, "_hp_mapping") for tensor in tensors):
        raise Unsupported("this module's masters are inside a DeepSpeed engine. Pass the engine, not its module.")
    if any(map(is_partitioned, tensors)):
        return Stage3Store(None)
    return None if engine is None else EngineStore(engine.basic_optimizer)

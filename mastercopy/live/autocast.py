"""Keeping a layer's arithmetic in fp32 inside an autocast region."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mastercopy import device


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def keep_out_of_autocast(layer: nn.Module) -> None:
    if _leave not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_leave, with_kwargs=True)
        layer.register_forward_hook(_return, always_call=True)


def _leave(layer: Any, inputs: Any, keywords: Any) -> Any:
    # The layer's device is not asked for: DataParallel's replicas have no parameters to tell it.
    layer.autocast_before = {kind: torch.is_autocast_enabled(kind) for kind in ("cpu", device.GPU_TYPE)}
    for kind in layer.autocast_before:
        torch.set_autocast_enabled(kind, False)
    return cast_floats((inputs, keywords), torch.float32)


def _return(layer: Any, inputs: Any, output: Any) -> None:
    for kind, enabled in layer.autocast_before.items():
        torch.set_autocast_enabled(kind, enabled)

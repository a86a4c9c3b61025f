"""Keeping a layer's arithmetic in fp32 inside an autocast region."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def keep_out_of_autocast(layer: nn.Module) -> None:
    if _leave not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_leave, with_kwargs=True)
        layer.register_forward_hook(_return, always_call=True)


def _leave(layer: Any, inputs: Any, keywords: Any) -> Any:
    device = next(layer.parameters(recurse=False)).device.type
    layer.autocast_before = device, torch.is_autocast_enabled(device)
    torch.set_autocast_enabled(device, False)
    return cast_floats((inputs, keywords), torch.float32)


def _return(layer: Any, inputs: Any, output: Any) -> None:
    torch.set_autocast_enabled(*layer.autocast_before)

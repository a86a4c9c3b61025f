"""Running a model in half precision, with chosen layers kept in fp32."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fp16 import arithmetic
from fp16.attention import attention, fused_attention
from fp16.dropout import dropout
from mastercopy.live.autocast import cast_floats
from mastercopy.live.masters import back_up_fp32
from mastercopy.live.patterns import matching_layers
from mastercopy.live.wrappers import ModuleWrapper

_STOCK_CHECKPOINT = "torch.utils.checkpoint"


class FP16_Module(ModuleWrapper):
    """Rounds a module to `dtype`, casts float inputs to it and outputs to fp32.

    The fp32 values are noted first: `FP16_Optimizer` takes them as its masters, and a frozen
    parameter is saved as it came. Layers that match `fp32_modules` keep fp32 weights and arithmetic.
    With `round_weights=False` every weight stays fp32 and is rounded as it is used.
    """

    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype = torch.float16,
        fp32_modules: Sequence[str] = (),
        round_weights: bool = True,
    ) -> None:
        super().__init__()
        self.module, self.dtype = module, dtype
        kept = matching_layers(module, fp32_modules)
        kept_tensors = {tensor for layer in kept for tensor in _own_floats(layer)}
        for layer in module.modules():
            if (kept or not round_weights) and next(layer.parameters(recurse=False), None) is not None:
                _compute_in(layer, torch.float32 if layer in kept else dtype)
            for tensor in _own_floats(layer):
                if round_weights and tensor not in kept_tensors and tensor.dtype != dtype:
                    back_up_fp32(tensor)
                    tensor.data = tensor.data.to(dtype)
        self._has_stock_layers = any(isinstance(layer, nn.Linear) for layer in module.modules())

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        inputs, keywords = cast_floats((inputs, keywords), self.dtype)
        with OurArithmetic() if self._has_stock_layers else nullcontext():
            return cast_floats(self.module(*inputs, **keywords), torch.float32)

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*args, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self.module.load_state_dict(state_dict, strict, assign)


def compute_dtype(layer: Any) -> torch.dtype:
    return getattr(layer, "compute_dtype", layer.weight.dtype)


def _own_floats(layer: nn.Module) -> list[Tensor]:
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _compute_in(layer: Any, dtype: torch.dtype) -> None:
    layer.compute_dtype = dtype
    layer.register_forward_hook(partial(_cast_output, dtype))
    # A half LayerNorm takes fp32 input as it is: what an fp32 layer produced may exceed the half range.
    if dtype == torch.float32 or not isinstance(layer, nn.LayerNorm):
        layer.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, layer: nn.Module, inputs: Any, keywords: Any) -> Any:
    return cast_floats((inputs, keywords), dtype)


def _cast_output(dtype: torch.dtype, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return cast_floats(output, dtype)


def _stock_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **keywords: Any) -> Tensor:
    mask = args[0] if args else keywords.get("attn_mask")
    if query.dim() != 4 or query.shape[:2] != key.shape[:2] or (mask is not None and mask.requires_grad):
        return fused_attention(query, key, value, *args, **keywords)
    keywords.pop("enable_gqa", None)  # the heads are as many
    if len({query.dtype, key.dtype, value.dtype}) > 1:
        query, key, value = query.float(), key.float(), value.float()
    return attention(query, key, value, *args, **keywords)


class OurArithmetic(TorchFunctionMode):
    """Sends the stock layers of someone else's model through the arithmetic that ours call directly.

    What `torch.utils.checkpoint` runs is recomputed in the backward pass, outside this mode, so it must draw
    PyTorch's dropout masks the first time too. `mpu.checkpoint` enters the mode both times.
    """

    _REPLACEMENTS: Mapping[Any, Callable[..., Tensor]] = {
        F.linear: arithmetic.linear,
        F.layer_norm: arithmetic.layer_norm,
        F.dropout: dropout,
        F.scaled_dot_product_attention: _stock_attention,
    }

    def __init__(self) -> None:
        super().__init__()
        # A checkpoint around the whole block enters the mode again, so only one that starts inside it counts.
        self._outer = None if torch.compiler.is_compiling() else (_checkpoint_depth(), _checkpoint_hook())

    def applies_to(self, func: Any) -> bool:
        if torch.compiler.is_compiling() or self._outer is None:
            return True
        if func in (F.dropout, F.scaled_dot_product_attention):
            return _checkpoint_depth() == self._outer[0]
        return _checkpoint_hook() is self._outer[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._REPLACEMENTS and self.applies_to(func):
            func = self._REPLACEMENTS[func]
        return func(*args, **(kwargs or {}))


def _checkpoint_depth() -> int:
    """Nothing but the call stack shows every kind of checkpoint, with gradients on or off."""
    return sum(
        frame.f_globals.get("__name__") == _STOCK_CHECKPOINT for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _checkpoint_hook() -> Any:
    """The non-re-entrant kind has this hook, and wants the same tensors saved both times."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == _STOCK_CHECKPOINT else None


def uses_our_arithmetic() -> bool:
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, OurArithmetic) and mode.applies_to(F.dropout) for mode in modes)

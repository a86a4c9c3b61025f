"""Running a model in half precision, with chosen layers kept in fp32."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mastercopy.live.fp32_layers import cast_floats, matching_layers
from mastercopy.live.masters import back_up_fp32
from mastercopy.live.notes import note, notes
from mastercopy.live.wrappers import ModuleWrapper
from ops.override import KernelOverride


class FP16_Module(ModuleWrapper):
    """Runs a module in half precision: casts its weights and float inputs to `dtype`, and its outputs to fp32.

    The fp32 weights are backed up first: `FP16_Optimizer` uses them as master weights, and a frozen
    parameter is saved from them. Layers that match `fp32_modules` keep fp32 weights and arithmetic.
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
        self.module = module
        self.dtype = dtype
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
        with KernelOverride() if self._has_stock_layers else nullcontext():
            return cast_floats(self.module(*inputs, **keywords), torch.float32)

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*args, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self.module.load_state_dict(state_dict, strict, assign)


def compute_dtype(layer: Any) -> torch.dtype:
    """Return the dtype that a layer computes in. Under `fp32_modules` it may differ from the weight's dtype."""
    return notes(layer).get("compute_dtype", layer.weight.dtype)


def _own_floats(layer: nn.Module) -> list[Tensor]:
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _compute_in(layer: nn.Module, dtype: torch.dtype) -> None:
    note(layer, compute_dtype=dtype)
    layer.register_forward_hook(partial(_cast_output, dtype))
    # A half-precision norm's input is not cast down, since an fp32 layer's output may overflow half precision.
    if dtype == torch.float32 or not (isinstance(layer, nn.LayerNorm) or getattr(layer, "takes_fp32_input", False)):
        layer.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, layer: nn.Module, inputs: Any, keywords: Any) -> Any:
    return cast_floats((inputs, keywords), dtype)


def _cast_output(dtype: torch.dtype, layer: nn.Module, inputs: Any, output: Any) -> Any:
    return cast_floats(output, dtype)

"""Running a model that is built of PyTorch's stock layers, such as one from Transformers, on our kernels."""

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ops import dispatch

_STOCK_CHECKPOINT = "torch.utils.checkpoint"


def _stock_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Tensor:
    if query.dim() != 4 or query.shape[:2] != key.shape[:2] or (attn_mask is not None and attn_mask.requires_grad):
        with dispatch.cudnn_where_it_suits(query, key, dropout_p, is_causal):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **keywords)
    keywords.pop("enable_gqa", None)  # keys and queries have equally many heads
    if len({query.dtype, key.dtype, value.dtype}) > 1:
        query, key, value = (each.float() for each in (query, key, value))
    return dispatch.attention(query, key, value, attn_mask, dropout_p, is_causal, **keywords)


class KernelOverride(TorchFunctionMode):
    """A mode in which PyTorch's functional linear, layer norm, dropout and attention run our kernels.

    What `torch.utils.checkpoint` runs is recomputed in the backward pass, outside this mode, so it must draw
    PyTorch's dropout masks the first time too. `mpu.checkpoint` enters the mode both times.
    """

    _REPLACEMENTS: Mapping[Any, Callable[..., Tensor]] = {
        F.linear: dispatch.linear,
        F.layer_norm: dispatch.layer_norm,
        F.dropout: dispatch.dropout,
        F.scaled_dot_product_attention: _stock_attention,
    }

    def __init__(self) -> None:
        super().__init__()
        # A checkpoint around the whole block enters the mode again, so only one that starts inside it counts.
        self._outer = None if torch.compiler.is_compiling() else (_checkpoint_depth(), _checkpoint_hook())

    def applies_to(self, func: Any) -> bool:
        """Return whether `func` may be replaced, as it may not inside a checkpoint that would recompute it."""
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
    """Count the frames of `torch.utils.checkpoint` on the call stack. Nothing else shows both kinds of checkpoint."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())]
    return modules.count(_STOCK_CHECKPOINT)


def _checkpoint_hook() -> Any:
    """Return the hook of an enclosing non-re-entrant checkpoint, which needs the same tensors saved in both runs."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == _STOCK_CHECKPOINT else None


def is_overriding() -> bool:
    """Return whether a `KernelOverride` is in force at this point of a forward pass."""
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, KernelOverride) and mode.applies_to(F.dropout) for mode in modes)

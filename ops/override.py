"""Redirecting PyTorch's stock layers, as in a Transformers model, to mastercopy's kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ops import dispatch


class KernelOverride(TorchFunctionMode):
    """A mode in which PyTorch's functional linear, layer norm, dropout and attention run our kernels.

    `torch.utils.checkpoint` recomputes outside this mode, and must draw the same masks both times.
    So code that may be recomputed keeps PyTorch's dropout. Set `draws_masks` if only `mpu.checkpoint` recomputes.
    With `only_linear`, all but the linear layers stay PyTorch's.
    """

    def __init__(self, draws_masks: bool = False, only_linear: bool = False) -> None:
        super().__init__()
        self.draws_masks = draws_masks
        self.only_linear = only_linear
        others: dict[Any, Callable[..., Tensor]] = {
            F.layer_norm: dispatch.layer_norm,
            F.dropout: self._dropout,
            F.scaled_dot_product_attention: self._attention,
        }
        self._replacements = {F.linear: dispatch.linear} | ({} if only_linear else others)
        # An enclosing activation checkpoint re-enters this mode on recompute, so only inner checkpoints disable it.
        self._outer_hook = _checkpoint_hook()

    def is_in_force(self) -> bool:
        """Return whether the override is active. It is off inside a non-re-entrant activation checkpoint."""
        return torch.compiler.is_compiling() or _checkpoint_hook() is self._outer_hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._replacements and self.is_in_force():
            func = self._replacements[func]
        return func(*args, **(kwargs or {}))

    def _may_draw_masks(self) -> bool:
        return self.draws_masks or torch.compiler.is_compiling() or _runs_only_once()

    def _dropout(self, *args: Any, **keywords: Any) -> Tensor:
        return (dispatch.dropout if self._may_draw_masks() else F.dropout)(*args, **keywords)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **keywords: Any,
    ) -> Tensor:
        if len({query.dtype, key.dtype, value.dtype}) > 1:
            query, key, value = (each.float() for each in (query, key, value))
        stock = partial(F.scaled_dot_product_attention, query, key, value, attn_mask, dropout_p, is_causal, **keywords)
        if dropout_p and not self._may_draw_masks():
            return stock()
        if query.dim() != 4 or query.shape[:2] != key.shape[:2] or (attn_mask is not None and attn_mask.requires_grad):
            with dispatch.cudnn_where_it_suits(query, key, dropout_p, is_causal):
                return stock()
        keywords.pop("enable_gqa", None)  # keys and queries have equally many heads
        return dispatch.attention(query, key, value, attn_mask, dropout_p, is_causal, **keywords)


def _runs_only_once() -> bool:
    """Return whether no activation checkpoint can be active: grad is on, with no saved-tensor hook or backward."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return torch.is_grad_enabled() and not has_hooks and torch._C._current_graph_task_id() == -1


def _checkpoint_hook() -> Any:
    """Return an enclosing non-re-entrant checkpoint's pack hook, or None. Both its runs must save the same tensors."""
    hooks = None if torch.compiler.is_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def current_override() -> Callable[[], AbstractContextManager[Any]]:
    """Return a factory of contexts that re-enter the currently active `KernelOverride`, or do nothing if none is."""
    stack = _get_current_function_mode_stack()
    modes = [mode for mode in stack if isinstance(mode, KernelOverride) and mode.is_in_force()]
    if not modes:
        return nullcontext
    return partial(KernelOverride, any(mode.draws_masks for mode in modes), all(mode.only_linear for mode in modes))

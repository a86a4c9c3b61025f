"""AdamW's update straight from the model's gradients, whose fp32 copies never exist all at once.

On a GPU, one Triton kernel takes a half-precision weight from its gradient to its new value.
Otherwise a piece of the model at a time is widened, updated by PyTorch's kernel, which unscales and clips, and rounded.
On a CPU, a piece stays in the cache for all of that.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16 import FP16_Optimizer, replicas
from fp16.gradients import clip_factor, copy_all, has_sum, norm_of, take_gradients
from mastercopy.runtime.device import to_device

_GPU_PIECE_VALUES = 1 << 25
_CPU_PIECE_VALUES = 1 << 20


class _Trained(NamedTuple):
    weight: Tensor
    master: Tensor  # the weight itself, if that is fp32 and the loss is not scaled
    gradient: Tensor  # in the weight's dtype, or in fp32 if it was summed over microbatches
    group: int  # its index among the optimizer's groups


def _is_plain_and_fused(group: dict[str, Any]) -> bool:
    return group["fused"] and not (group["amsgrad"] or group["maximize"])  # a loaded group may have those


class PiecewiseUpdate:
    """One step's update. It takes the gradients from the weights when it is made."""

    @staticmethod
    def suits(optimizer: FP16_Optimizer) -> bool:
        """Return whether the inner optimizer may be stepped once for each piece, and takes a `grad_scale`."""
        inner = optimizer.optimizer
        return type(inner) is torch.optim.AdamW and all(map(_is_plain_and_fused, inner.param_groups))

    def __init__(self, optimizer: FP16_Optimizer, kernel: ModuleType | None) -> None:
        """`kernel` is what `one_pass_adam` gave."""
        self._optimizer = optimizer
        self._kernel = kernel
        weights = {master: weight for weight, master in optimizer.masters_by_weight().items()}
        self._trained = []
        for number, group in enumerate(optimizer.param_groups):
            for master in group["params"]:
                weight = weights.get(master, master)
                gradient = take_gradients([weight])[0] if has_sum(weight) else weight.grad
                weight.grad = master.grad = None
                if gradient is not None:
                    self._trained.append(_Trained(weight, master, gradient, number))

    def scaled_norm(self) -> Tensor:
        norm = norm_of([(each.master, each.gradient) for each in self._trained])
        # This comes second, as it would hide another tensor-parallel rank's overflow.
        replicas.share([each.gradient for each in self._trained if replicas.is_replica(each.master)])
        return norm

    def apply(self, scaled_norm: float, max_norm: float) -> float:
        """Update the weights, unless the norm is not finite, and then the loss scale. Return the unscaled norm."""
        optimizer = self._optimizer
        norm = scaled_norm / optimizer.loss_scale
        optimizer.overflow = not math.isfinite(norm)
        if not optimizer.overflow:
            divisor = optimizer.loss_scale / clip_factor(norm, max_norm)
            if rest := self._step_in_one_pass(divisor):
                self._step_in_pieces(rest, divisor)
        optimizer.loss_scaler.update_scale(optimizer.overflow)
        return norm

    @torch.no_grad()
    def _step_in_one_pass(self, divisor: float) -> list[_Trained]:
        """Update the weights that have such a kernel, and return the others."""
        if (kernel := self._kernel) is None:
            return self._trained
        rest = []
        for number, members in groupby(self._trained, lambda each: each.group):
            group, taken = self._optimizer.param_groups[number], []
            for each in members:
                tensors = each.weight, each.gradient, each.master, *self._state(each.master)
                if kernel.suit(tensors):
                    taken.append(tensors)
                else:
                    rest.append(each)
            if taken:
                kernel.update(taken, group, 1 / divisor)
        return rest

    def _state(self, master: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = self._optimizer.state[master]
        if not state:  # as PyTorch's AdamW starts it
            state["step"] = master.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
        return state["exp_avg"], state["exp_avg_sq"], state["step"]

    @torch.no_grad()
    def _step_in_pieces(self, trained: list[_Trained], divisor: float) -> None:
        adam = self._optimizer.optimizer
        scale = to_device(torch.tensor(divisor, dtype=torch.float32), trained[0].master.device)
        vars(adam)["grad_scale"] = None if divisor == 1 else scale  # where `GradScaler` puts it too
        try:
            for piece in _pieces(trained):
                narrow = [each for each in piece if each.gradient.dtype != each.master.dtype]
                for _, master, gradient, _ in piece:
                    master.grad = gradient if gradient.dtype == master.dtype else torch.empty_like(master)
                copy_all([each.master.grad for each in narrow], [each.gradient for each in narrow])  # type: ignore[misc]
                adam.step()
                copied = [each for each in piece if each.weight is not each.master]
                copy_all([each.weight for each in copied], [each.master for each in copied])
                for each in piece:
                    each.master.grad = None
        finally:
            del vars(adam)["grad_scale"]


def _pieces(trained: list[_Trained]) -> Iterator[list[_Trained]]:
    """Divide the weights into pieces. Only a gradient that must be widened takes room in one."""
    most = _CPU_PIECE_VALUES if trained[0].master.is_cpu else _GPU_PIECE_VALUES
    piece: list[_Trained] = []
    values = 0
    for each in trained:
        size = each.gradient.numel() * (each.gradient.dtype != each.master.dtype)
        if values and values + size > most:
            yield piece
            piece, values = [], 0
        piece.append(each)
        values += size
    yield piece

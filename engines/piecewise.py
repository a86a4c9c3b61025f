"""AdamW's update straight from the model's gradients, a piece of the model at a time.

Half-precision gradients are widened only for the piece at hand, so their fp32 copies never exist all at once.
Adam's own kernel unscales and clips them. On a CPU, a piece stays in the cache from its widening to its rounding.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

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


class PiecewiseUpdate:
    """One step's update. It takes the gradients from the weights when it is made."""

    @staticmethod
    def suits(optimizer: FP16_Optimizer) -> bool:
        """Return whether the inner optimizer may be stepped once for each piece, and takes a `grad_scale`."""
        inner = optimizer.optimizer
        return type(inner) is torch.optim.AdamW and all(group["fused"] for group in inner.param_groups)

    def __init__(self, optimizer: FP16_Optimizer) -> None:
        self._optimizer = optimizer
        weights = {master: weight for weight, master in optimizer.masters_by_weight().items()}
        self._trained = []
        for master in (each for group in optimizer.param_groups for each in group["params"]):
            weight = weights.get(master, master)
            gradient = take_gradients([weight])[0] if has_sum(weight) else weight.grad
            weight.grad = master.grad = None
            if gradient is not None:
                self._trained.append(_Trained(weight, master, gradient))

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
        if self._trained and not optimizer.overflow:
            self._step(optimizer.loss_scale / clip_factor(norm, max_norm))
        optimizer.loss_scaler.update_scale(optimizer.overflow)
        return norm

    @torch.no_grad()
    def _step(self, divisor: float) -> None:
        adam = self._optimizer.optimizer
        scale = to_device(torch.tensor(divisor, dtype=torch.float32), self._trained[0].master.device)
        vars(adam)["grad_scale"] = None if divisor == 1 else scale  # where `GradScaler` puts it too
        try:
            for piece in self._pieces():
                narrow = [each for each in piece if each.gradient.dtype != each.master.dtype]
                for _, master, gradient in piece:
                    master.grad = gradient if gradient.dtype == master.dtype else torch.empty_like(master)
                copy_all([each.master.grad for each in narrow], [each.gradient for each in narrow])  # type: ignore[misc]
                adam.step()
                copied = [each for each in piece if each.weight is not each.master]
                copy_all([each.weight for each in copied], [each.master for each in copied])
                for each in piece:
                    each.master.grad = None
        finally:
            del vars(adam)["grad_scale"]

    def _pieces(self) -> Iterator[list[_Trained]]:
        """Divide the weights into pieces. Only a gradient that must be widened takes room in one."""
        most = _CPU_PIECE_VALUES if self._trained[0].master.is_cpu else _GPU_PIECE_VALUES
        piece: list[_Trained] = []
        values = 0
        for each in self._trained:
            size = each.gradient.numel() * (each.gradient.dtype != each.master.dtype)
            if values and values + size > most:
                yield piece
                piece, values = [], 0
            piece.append(each)
            values += size
        yield piece

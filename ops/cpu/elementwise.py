"""Dropout, GELU and norms for a CPU. NumPy draws masks many times faster than PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16
# GELU's tanh approximation is x * sigmoid(z), where z is a polynomial in x with these coefficients.
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _threshold(probability: float) -> int:
    return min(round(probability * _LEVELS), _LEVELS - 1)


def draw_seed() -> int:
    """Draw a dropout seed from PyTorch's generator, so that restoring its state also reproduces NumPy's masks."""
    return int(torch.randint(1 << 62, ()))


class Masks:
    """A seeded, repeatable stream of dropout masks. Multiply the kept values by `factor`, about 1 / (1 - p)."""

    def __init__(self, probability: float, seed: int) -> None:
        self._threshold = _threshold(probability)
        self._bits = np.random.SFC64(seed)
        self.factor = _LEVELS / (_LEVELS - self._threshold)

    def draw(self, shape: torch.Size) -> Tensor:
        """Return the next uint8 mask, which is 1 where a value is kept and 0 where it is dropped."""
        count = math.prod(shape)
        draws = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(shape)


def dropout(input: Tensor, p: float) -> Tensor:
    """Apply dropout, with the same masks whether or not it is compiled."""
    keep = _draw_mask(input.detach(), p) if torch.compiler.is_compiling() else Masks(p, draw_seed()).draw(input.shape)
    return (input * keep).mul_(_LEVELS / (_LEVELS - _threshold(p)))


@torch.library.custom_op("mastercopy::draw_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _draw_mask(like: Tensor, p: float) -> Tensor:
    """Draw a mask with NumPy inside a compiled graph, as Inductor's generator is slower on a CPU."""
    return Masks(p, draw_seed()).draw(like.shape)


_draw_mask.register_fake(lambda like, p: like.new_empty(like.shape, dtype=torch.uint8))


def norm(values: Tensor) -> Tensor:
    """Return the 2-norm in fp32. PyTorch's own kernel uses one thread for each result."""
    if values.dtype != torch.float32:
        values = torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32)
    return values.flatten().dot(values.flatten()).sqrt()


def gelu_by_sigmoid(input: Tensor) -> Tensor:
    """Return GELU's tanh approximation, written with the sigmoid, which compiles to faster code than the tanh."""
    x = input.float()
    return (x * (x * (_GELU_LINEAR + _GELU_CUBIC * x * x)).sigmoid()).to(input.dtype)

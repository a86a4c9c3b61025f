"""Dropout whose CPU masks come from NumPy, which draws them many times faster than PyTorch."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 1 << 16


def draw_seed() -> int:
    """Masks follow PyTorch's generator, so saving or forking that covers them."""
    return int(torch.randint(1 << 62, ()))


class Masks:
    """A stream of masks that can be drawn again from its seed. `factor` restores the mean."""

    def __init__(self, probability: float, seed: int) -> None:
        self._dropped, self._bits = min(round(probability * _LEVELS), _LEVELS - 1), np.random.SFC64(seed)
        self.factor = _LEVELS / (_LEVELS - self._dropped)

    def keep(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> Tensor:
        """Ones where a value is kept."""
        count = math.prod(shape)
        draws = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._dropped).view(np.uint8)).view(shape).to(dtype)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (input.is_cpu and training and 0 < p < 1) or inplace or torch.compiler.is_compiling():
        return F.dropout(input, p, training, inplace)
    masks = Masks(p, draw_seed())
    return (input * masks.keep(input.shape, torch.uint8)).mul_(masks.factor)

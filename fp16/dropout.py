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


def keep_mask(shape: torch.Size, probability: float, seed: int) -> tuple[Tensor, float]:
    """Ones where a value is kept, and the factor that restores the mean."""
    count, dropped = math.prod(shape), min(round(probability * _LEVELS), _LEVELS - 1)
    draws = np.random.SFC64(seed).random_raw((count + 3) // 4).view(np.uint16)[:count]
    return torch.from_numpy((draws >= dropped).view(np.uint8)).view(shape), _LEVELS / (_LEVELS - dropped)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (input.is_cpu and training and 0 < p < 1) or inplace:
        return F.dropout(input, p, training, inplace)
    keep, factor = keep_mask(input.shape, p, draw_seed())
    return (input * keep).mul_(factor)

"""Dropout masks for a CPU. NumPy draws them many times faster than PyTorch does."""

import math

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16


def draw_seed() -> int:
    """Draw a seed from PyTorch's generator, so that saving or forking that generator covers the masks too."""
    return int(torch.randint(1 << 62, ()))


class Masks:
    """A stream of dropout masks that can be drawn again from its seed. Multiplying by `factor` restores the mean."""

    def __init__(self, probability: float, seed: int) -> None:
        self._threshold = min(round(probability * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(seed)
        self.factor = _LEVELS / (_LEVELS - self._threshold)

    def draw(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the next mask, which is 1 where a value is kept and 0 where it is dropped."""
        count = math.prod(shape)
        draws = self._bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(shape).to(dtype)

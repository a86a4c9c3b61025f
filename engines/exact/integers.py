"""Gradients as 64-bit integers, whose sums have no order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from engines.buckets import BUCKET_VALUES

_CPU_CHUNK = 1 << 18  # a CPU converts what fits its cache

# A step's peak is the sum of its microbatches' largest absolute values, so no sum of gradients can exceed it.
# These are the bits that the peak takes in units. With the fewest, a sum is still about as precise as one in fp32.
_FEWEST_BITS, _USUAL_BITS, _MOST_BITS = 36, 50, 62
_SMALLEST_EXPONENT = -126  # fp32 holds this power of two and its inverse
_ROOT_BITS = 26  # for the norm, the peak is scaled to this many bits and then squared


def _chunks(flat: Tensor) -> Sequence[Tensor]:
    return flat.split(_CPU_CHUNK if flat.is_cpu else BUCKET_VALUES)


def exponent_above(value: float) -> int:
    """Return the exponent of the smallest power of two that exceeds a positive `value`."""
    return math.frexp(value)[1]


class Unit(NamedTuple):
    """The value of the integer 1, which is 2 ** `exponent`."""

    exponent: int

    @staticmethod
    def for_peak(peak_exponent: int) -> "Unit":
        return Unit(max(peak_exponent - _USUAL_BITS, _SMALLEST_EXPONENT))

    def bits(self, peak: float) -> int:
        return exponent_above(peak) - self.exponent

    def suits(self, peak: float) -> bool:
        """Return whether a step with this finite peak neither overflows the integers nor loses precision in them."""
        is_fine_enough = self.bits(peak) >= _FEWEST_BITS or self.exponent == _SMALLEST_EXPONENT
        return not peak or (is_fine_enough and self.bits(peak) <= _MOST_BITS)

    def to_integers(self, values: Tensor) -> Tensor:
        """Return `values` in units, rounded towards zero."""
        return self._in_units(values).long()

    def _in_units(self, values: Tensor) -> Tensor:
        return values.float() * 2.0**-self.exponent

    def add(self, total: Tensor, values: Tensor, is_first: bool = False) -> None:
        """Add flat `values` to a `total` of integers. The first values overwrite it."""
        for part, chunk in zip(_chunks(total), _chunks(values), strict=True):
            if is_first:
                part.copy_(self._in_units(chunk))
            else:
                part += self.to_integers(chunk)

    def to_floats(self, integers: Tensor) -> Tensor:
        return integers.float().mul_(2.0**self.exponent)


class Summary(NamedTuple):
    """Three integers that sum up a step's gradient, however it is divided among the ranks."""

    total: int  # of the gradient's integers, modulo 2 ** 64
    high: int  # the upper and the lower halves of their squares, summed apart so that neither overflows
    low: int

    @staticmethod
    def terms(integers: Tensor, peak_bits: int) -> Tensor:
        """Return what a flat part of the gradient adds to the three fields."""
        terms = integers.new_zeros(3)
        for chunk in _chunks(integers):
            squares = chunk.float().mul_(2.0 ** (_ROOT_BITS - peak_bits)).square_().long()
            high = squares >> _ROOT_BITS
            low = squares.sub_(high, alpha=1 << _ROOT_BITS)
            terms += torch.stack([chunk.sum(), high.sum(), low.sum()])
        return terms

    def norm(self, peak: float) -> float:
        return math.ldexp(math.sqrt((self.high << _ROOT_BITS) + self.low), exponent_above(peak) - _ROOT_BITS)

    def digest(self) -> str:
        """Return a short hash, which changes if any one of the gradient's integers does."""
        return xxhash.xxh3_64_hexdigest(repr(tuple(self)).encode())

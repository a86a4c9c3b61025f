"""Cheap tests of whether tensors are equal, which do not copy GPU tensors to the host."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

from mastercopy.tensorfile import tensor_bytes

_COLUMNS = 1021  # a prime, so that no usual row length lines up with it
_VALUES_AT_ONCE_ON_A_CPU = 1 << 17  # they stay in the cache between rounding and comparing
_VALUES_AT_ONCE_ON_A_GPU = 1 << 25


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """Return a hash of each tensor's bits. Hashes are comparable only among tensors on the same type of device."""
    found = [xxhash.xxh3_64_intdigest(tensor_bytes(each)) if each.is_cpu else _weighted_sum(each) for each in tensors]
    sums = [each for each in found if isinstance(each, Tensor)]
    stacked = torch.stack([each.to(sums[0].device) for each in sums]) if sums else torch.empty(0, device="cpu")
    on_host = iter(stacked.tolist())  # synchronises only once
    return [next(on_host) if isinstance(each, Tensor) else each for each in found]


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Return a position-dependent checksum of the tensor's bits, computed on its own device."""
    bits = tensor.contiguous().view(-1).view(torch.int16 if tensor.element_size() % 2 == 0 else torch.uint8)
    rest = len(bits) % _COLUMNS
    columns = bits[rest:].view(-1, _COLUMNS).sum(0, dtype=torch.int32)
    columns[:rest] += bits[:rest]
    weights = torch.arange(1, 2 * _COLUMNS, 2, device=bits.device) ** 3
    return (columns * weights).sum()


def compare_rounded(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[bool]:
    """Return, for each (master, weight) pair, whether the master rounds to the weight."""
    verdicts = [_rounds(master, weight) for master, weight in pairs]
    return [bool(verdict) for verdict in verdicts]  # synchronise last, to keep the GPU busy


def _rounds(master: Tensor, weight: Tensor) -> Tensor | bool:
    if master.shape != weight.shape:
        return False
    size = _VALUES_AT_ONCE_ON_A_CPU if weight.is_cpu else _VALUES_AT_ONCE_ON_A_GPU
    verdicts = []
    for exact, half in zip(master.reshape(-1).split(size), weight.reshape(-1).split(size), strict=True):
        rounded = exact.to(half.dtype).to(half.device)
        if half.is_cpu and tensor_bytes(rounded).tobytes() == tensor_bytes(half).tobytes():
            continue
        # Let a NaN pass: the save itself reports it with a clearer message.
        verdicts.append(((rounded == half) | rounded.isnan()).all())
    return torch.stack(verdicts).all() if verdicts else True

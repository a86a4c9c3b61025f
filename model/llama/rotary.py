"""Rotary position embeddings (RoPE): computing the scaled frequencies, and rotating queries and keys."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mastercopy.runtime.device import to_device
from ops.dispatch import rotate
from ops.packed_attention import AttentionBackend

ORIGINAL_LENGTH = "original_max_position_embeddings"
# Maps each RoPE scaling type to its required keys and its optional keys, as Transformers names them.
SCALINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH), ()),
    "yarn": (
        ("factor", ORIGINAL_LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    """Return RoPE's fp32 frequencies: the angle per position for each pair of a head's dimensions."""
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    plain = 1 / rope["rope_theta"] ** (2 * pairs / head_dim)
    if rope["rope_type"] == "default":
        return plain
    slowed = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 and YaRN keep high frequencies, scale down low ones, and interpolate in between.
    if rope["rope_type"] == "llama3":
        turns = plain * rope[ORIGINAL_LENGTH] / (2 * math.pi)
        share_slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    else:
        first, last = _yarn_blended_pairs(rope, head_dim)
        share_slowed = (pairs - first) / (last - first or 1e-3)
    return plain.lerp(slowed, share_slowed.clamp(0, 1))


def _yarn_blended_pairs(rope: Mapping[str, Any], head_dim: int) -> tuple[float, float]:
    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(rope[ORIGINAL_LENGTH] / (2 * math.pi * times), rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)


def magnitude(rope: Mapping[str, Any]) -> float:
    """Return YaRN's scale for queries and keys, which keeps attention sharp over a longer context."""
    if rope["rope_type"] != "yarn":
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
    return 1 + growth


class Rotary:
    """Applies a model's rotary position embeddings (RoPE).

    The frequencies are computed on first use, because a buffer or a tensor built with the model would be cast to half.
    """

    def __init__(self, rope: Mapping[str, Any], head_dim: int) -> None:
        self._frequencies_on = cache(lambda device: to_device(frequencies(rope, head_dim), device))
        self._magnitude = magnitude(rope)

    def around(self, backend: AttentionBackend, positions: Tensor) -> AttentionBackend:
        """Wrap `backend`, so that it first rotates queries and keys to these positions."""
        angles = positions.float().view(-1, 1, 1) * self._frequencies_on(positions.device)
        return _RotatedAttention(backend, angles.cos() * self._magnitude, angles.sin() * self._magnitude)


class _RotatedAttention:
    def __init__(self, backend: AttentionBackend, cos: Tensor, sin: Tensor) -> None:
        self._backend = backend
        self._angles = cos, sin

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        return self._backend.attend(*rotate(query, key, *self._angles), value, dropout, scale)

"""The kernels' mathematics, written plainly. These run in float64 on the CPU, and share no code with the kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from data_utils.batching import SequenceInfo


def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return rows @ weight.T + bias


def layer_norm(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = rows - rows.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    log_probs = logits - logits.logsumexp(1, keepdim=True)
    return -(1 - smoothing) * log_probs[torch.arange(len(targets)), targets] - smoothing * log_probs.mean(1)


def attention(qkv: Tensor, sequences: Sequence[SequenceInfo], scale: float, kept: Tensor | float = 1.0) -> Tensor:
    """From [tokens, 3, heads, width] to [tokens, heads, width]. Dropout multiplies the probabilities by `kept`."""
    outputs = []
    for sequence, extent in zip(qkv.split([extent.length for extent in sequences]), sequences, strict=True):
        query, key, value = sequence.permute(1, 2, 0, 3)
        scores = (query @ key.mT * scale).masked_fill(~_visible(extent), -math.inf)
        outputs.append(((scores.softmax(-1) * kept) @ value).transpose(0, 1))
    return torch.cat(outputs)


def _visible(extent: SequenceInfo) -> Tensor:
    visible = torch.ones(extent.length, extent.length, dtype=torch.bool).tril()
    visible[:, : extent.sep] = True
    for start in extent.branches:
        visible[start:, extent.branches[0] : start] = False
    return visible


def adamw(weight: Tensor, grads: Sequence[Tensor], lr: float, decay: float) -> Tensor:
    """The weight after a step for each gradient, at the default betas and epsilon."""
    mean = square = torch.zeros_like(weight)
    for step, grad in enumerate(grads, 1):
        mean = 0.9 * mean + 0.1 * grad
        square = 0.999 * square + 0.001 * grad**2
        direction = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        weight = weight * (1 - lr * decay) - lr * direction
    return weight

"""Cross-entropy over logits whose vocabulary is split over the model-parallel ranks."""

from typing import Any

from torch import Tensor

import kernels
from kernels.chunked_loss import LossOptions
from mpu.groups import get_model_parallel_group, get_model_parallel_world_size


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """Return the fp32 loss of each token."""
    options = LossOptions(vocab_parallel_logits.shape[-1] * get_model_parallel_world_size(), group=_group())
    return kernels.cross_entropy(vocab_parallel_logits.flatten(0, -2), target.flatten(), options).view(target.shape)


def smoothed_cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, vocab_size: int) -> Tensor:
    """Return the label-smoothed fp32 loss of each token, from logits of [tokens, this rank's rows].

    The backward pass writes the gradient over the logits, which are a step's largest tensor.
    """
    return kernels.cross_entropy(logits, targets, LossOptions(vocab_size, smoothing, _group(), inplace=True))


def _group() -> Any:
    return get_model_parallel_group() if get_model_parallel_world_size() > 1 else None

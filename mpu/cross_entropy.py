"""Cross-entropy over logits whose vocabulary is split over the model-parallel ranks."""

from torch import Tensor

from mpu.groups import get_model_parallel_group, get_model_parallel_world_size
from ops import dispatch
from ops.chunked_loss import LossOptions


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """Return the fp32 loss of each token."""
    vocab_size = vocab_parallel_logits.shape[-1] * get_model_parallel_world_size()
    options = LossOptions(vocab_size, group=get_model_parallel_group())
    return dispatch.cross_entropy(vocab_parallel_logits.flatten(0, -2), target.flatten(), options).view(target.shape)

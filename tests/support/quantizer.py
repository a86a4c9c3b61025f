"""DeepSpeed's int8 weight quantiser, which is a CUDA kernel, in plain PyTorch. ZeRO++'s own code runs around it."""

from collections import defaultdict

import torch

from mastercopy.live import zero

# A scale is shared by the weights that travel together, and DeepSpeed groups them otherwise in a process's first pass.
# These settings group them alike in every pass of a model that is trained in full.
REPEATABLE = {
    "zero_quantized_weights": True,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 0,
}


class _Kernels:
    Symmetric = None

    @staticmethod
    def quantize(values, groups, *_):
        rows = values.detach().float().reshape(groups, -1)
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
        return (rows / scales).round().to(torch.int8).view(values.shape), scales.view(-1)

    @staticmethod
    def dequantize(values, scales, groups, *_):
        return (values.reshape(groups, -1) * scales.view(groups, 1)).half().view(values.shape)


def imitate():
    """Tiny, uneven tensors have no group size that the real kernel takes, so each is one group here."""
    zero.import_deepspeed()
    from deepspeed.runtime.zero.weight_quantizer import ZeROWeightQuantizer

    ZeROWeightQuantizer.backend_module = _Kernels
    ZeROWeightQuantizer.group_size_cache = defaultdict(lambda: 1)

import torch.nn.functional as F

from apex import calls


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6):
    assert input.dtype == weight.dtype
    assert not input.is_cpu
    calls["layer norm"] += 1
    return F.layer_norm(input, normalized_shape, weight, bias, eps)

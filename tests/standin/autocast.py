"""`torch.autocast` on the stand-in, for the operators of a transformer, by CUDA's lists."""

import functools

import torch

from tests.standin.runtime import NAME
from tests.standin.tensors import map_tensors, on_device

_IN_HALF = ["linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention"]
_IN_FP32 = ["layer_norm", "softmax.int", "log_softmax.int", "nll_loss", "mse_loss", "pow.Tensor_Scalar", "exp", "rsqrt"]
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _casting(operator, dtype, *args, **keywords):
    def cast(tensor):
        eligible = on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return operator(*map_tensors(cast, args), **map_tensors(cast, keywords))


def register():
    others, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_IN_HALF, None), (_IN_FP32, torch.float32)):
        for name in names:
            stem, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, stem), overload or "default")
            listed.impl(name, functools.partial(_casting, operator, dtype), "AutocastPrivateUse1")
    return others, listed

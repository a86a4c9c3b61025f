"""fp32 products on oneDNN. On an AMD with AVX-512, PyTorch's usual MKL runs them at under half the rate.

PyTorch sends an fp32 product to oneDNN only if it may be rounded to bf16. oneDNN does round on a processor with AMX,
and elsewhere multiplies in true fp32. So the permission is given only around single products, after `keeps_fp32`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Products = Callable[[], AbstractContextManager[None]]  # `products`, or `nullcontext` to stay with MKL
_LARGEST_ERROR = 1e-5  # relative. fp32 gives 3e-7 here, TF32 3e-4 and bf16 2e-3


@contextmanager
def products() -> Iterator[None]:
    """Send the fp32 products inside the block to oneDNN. It takes a millisecond to build a kernel for a new shape."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` of matrices."""
    if left.is_contiguous():  # this operator needs no permission, and adds the bias as it goes
        bias = None if bias is None else bias.contiguous()  # it would ignore the strides
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    with products():
        return F.linear(left, right, bias)


@torch.library.custom_op("mastercopy::onednn_linear", mutates_args=())
def linear_in_graph(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run `linear` inside a compiled graph, which would otherwise call MKL."""
    return linear(left, right, bias)


linear_in_graph.register_fake(lambda left, right, bias=None: left.new_empty(left.shape[0], right.shape[0]))


def keeps_fp32() -> bool:
    """Return whether such products have fp32's precision, in every arrangement that a layer's passes use."""
    left, right = torch.randn(
        2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    pairs = [(left, right.T), (left, right), (left.T, right), (left.T, right.T), (left[:4], right.T)]
    pairs.append((left.view(4, 64, 256), right.view(4, 256, 64)))
    for one, other in pairs:
        wanted = one.double() @ other.double()
        with products():
            found = one @ other
        if not (found - wanted).norm() <= _LARGEST_ERROR * wanted.norm():
            return False
    return True

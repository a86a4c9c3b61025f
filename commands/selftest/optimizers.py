"""Checks of the optimizers' fast paths on this rank's device, against float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from arguments import Settings
from commands.selftest.check import Check, Finding, relative_error, require, require_within
from engines.muon import orthogonalise
from engines.optimizers import build_optimizer
from engines.piecewise import PiecewiseUpdate
from fp16 import FP16_Optimizer
from mastercopy.runtime.device import current_device
from ops.dispatch import apex_kernel, one_pass_adam, rough_dtype, triton_row_kernels

_LOSS_SCALE, _MAX_NORM = 8.0, 300.0
_ADAM: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.1}

Update = Callable[[FP16_Optimizer], object]


def checks() -> Iterator[Check]:
    yield Check("kernels", f"fused Adam{', Triton' if triton_row_kernels() else ''}", partial(_adam, _piecewise, False))
    if apex_kernel("FusedAdam"):
        yield Check("kernels", "fused Adam, Apex", partial(_adam, _whole, True))
    yield Check("kernels", "Muon", _muon)


def _piecewise(optimizer: FP16_Optimizer) -> None:
    update = PiecewiseUpdate(optimizer, one_pass_adam(torch.float16, torch.float16))
    update.apply(float(update.scaled_norm()), _MAX_NORM)


def _whole(optimizer: FP16_Optimizer) -> None:
    optimizer.clip_master_grads(_MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()


def _adam(update: Update, may_use_apex: bool) -> Finding:
    """Check three steps from scaled fp16 gradients, of which the last two are clipped."""
    start = torch.randn(300, 768).half()
    grads: list[Tensor] = [size * torch.randn_like(start) for size in (0.25, 1, 4)]
    weight = nn.Parameter(start.to(current_device(), copy=True))
    inner = build_optimizer([{"params": [weight]}], Settings(**_ADAM), may_use_apex)
    optimizer = FP16_Optimizer(inner, _LOSS_SCALE)
    wanted = start.double()
    plain = torch.optim.AdamW([wanted], **_ADAM, foreach=False)
    for grad in grads:
        weight.grad = (_LOSS_SCALE * grad).to(weight.device)
        update(optimizer)
        wanted.grad = grad.double()
        nn.utils.clip_grad_norm_(wanted, _MAX_NORM)
        plain.step()
    master = optimizer.masters_by_weight()[weight]
    require(torch.equal(weight, master.half()), "the weights are not their masters, rounded")
    error = relative_error(master.cpu() - start, wanted - start)
    require_within(error, torch.float32, "fp32")
    return Finding(f"error {error:.0e} in fp32")


def _muon() -> Finding:
    matrices = torch.randn(3, 384, 128).to(rough_dtype())
    error = relative_error(orthogonalise(matrices.to(current_device())), orthogonalise(matrices.double()))
    # The iterations amplify rounding errors, which are largest in bf16.
    require(error <= (0.1 if rough_dtype() == torch.bfloat16 else 1e-4), f"it is {error:.1e} off its reference")
    return Finding(f"error {error:.0e}")

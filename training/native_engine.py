"""Training with our own fp32 masters and PyTorch's DDP."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fp16 import FP16_Optimizer
from fp16.accumulation import accumulate, round_sums
from mastercopy.live.wrappers import layers
from training.ddp import sums_in_fp32
from training.engine import Engine


class NativeEngine(Engine):
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        wrapped = optimizer if isinstance(optimizer, FP16_Optimizer) else FP16_Optimizer(optimizer)
        super().__init__(model, wrapped, wrapped.loss_scaler)
        self._ddp = next((layer for layer in layers(model) if isinstance(layer, DistributedDataParallel)), None)

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        if last and self._ddp is not None and not sums_in_fp32(self._ddp):
            round_sums(self.optimizer.weights)
        with nullcontext() if last or self._ddp is None else self._ddp.no_sync():
            yield
        if not last:
            accumulate(self.optimizer.weights)

    def backward(self, loss: Tensor) -> None:
        self.optimizer.backward(loss, update_master_grads=False)

    def _apply(self, max_norm: float) -> float:
        norm = self.optimizer.clip_master_grads(max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad(set_grads_to_None=True)
        return math.inf if self.optimizer.overflow else norm

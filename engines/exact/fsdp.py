"""Integer sums of gradients under FSDP2, through its hooks for a custom reduce-scatter and a custom all-reduce."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engines.buckets import BUCKET_VALUES
from engines.exact.engine import ExactEngine
from engines.fsdp import FSDPEngine
from mastercopy import MastercopyError
from mastercopy.runtime.device import current_stream


class _ShardSum:
    """Takes the place of one block's reduce-scatter, and keeps this rank's shard of the sum as integers."""

    def __init__(self, engine: ExactEngine) -> None:
        self._engine = engine
        self.total: Tensor | None = None
        self.gradient: Tensor | None = None  # the step's first output, which FSDP cuts into the shards' gradients

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        by_rank = input_tensor.view(group.size(), -1)
        output_tensor.copy_(by_rank[group.rank()])  # after an overflow, this shows which parameters were affected
        self._add(output_tensor, by_rank, group)

    def add_unsharded(self, gradient: Tensor) -> None:
        self._add(gradient, gradient.view(1, -1), None)

    def _add(self, output: Tensor, by_rank: Tensor, group: Any) -> None:
        """Add a microbatch's gradient, [ranks that share the model, values in a shard]."""
        engine = self._engine
        if self.total is None:
            self.gradient = output
            self.total = torch.zeros_like(output, dtype=torch.int64)
        if not engine.has_targets:
            by_rank.zero_()
        engine.extremes += by_rank.aminmax()
        width = BUCKET_VALUES // len(by_rank)
        for total, chunk in zip(self.total.split(width), by_rank.split(width, 1), strict=True):
            integers = engine.unit.to_integers(chunk)
            if group is not None:
                own = torch.empty_like(total)
                dist.reduce_scatter(own, list(integers), group=group)
                integers = own
            total += integers.view(-1)


class ExactFSDPEngine(ExactEngine, FSDPEngine):
    """Keeps the integer sums sharded. With `--fsdp-shard-size`, the model's copies add theirs once in a step."""

    def _shard(self, backbone: Any, trains: bool) -> None:
        from torch.distributed.fsdp import FSDPModule

        self._copies: Any = None  # the group of the ranks that hold the same shards
        if self._mesh.ndim > 1:  # FSDP would average the copies' gradients as floats, so it is not told of them
            self._copies = self._mesh.get_group("replicate")
            self._mesh = self._mesh["shard"]
        super()._shard(backbone, trains)
        self._sums = []
        for block in backbone.modules():
            if isinstance(block, FSDPModule):
                self._sums.append(shard_sum := _ShardSum(self))
                if self._mesh.size() > 1:
                    block.set_custom_reduce_scatter(shard_sum)  # type: ignore[arg-type]
                else:  # FSDP runs no reduce-scatter on one rank
                    block.set_all_reduce_hook(shard_sum.add_unsharded, stream=current_stream())

    def _clear_sums(self) -> None:
        self.optimizer.zero_grad()
        for each in self._sums:
            each.total = each.gradient = None

    def _complete_sums(self) -> None:
        for each in self._sums:
            if self._copies and each.total is not None:
                dist.all_reduce(each.total, group=self._copies)
        self._gradients = self._own_gradients()

    def _hand_over(self) -> Iterator[Tensor]:
        written = set()
        for each in self._sums:
            total, gradient = each.total, each.gradient
            each.total = each.gradient = None
            if total is not None and gradient is not None:
                gradient.copy_(self.unit.to_floats(total))
                written.add(gradient.untyped_storage().data_ptr())
                yield total.tensor_split(self._copies.size())[self._copies.rank()] if self._copies else total
        if any(each.untyped_storage().data_ptr() not in written for each in self._gradients.values()):
            problem = f"FSDP of PyTorch {torch.__version__} keeps its gradients where --deterministic cannot set them"
            raise MastercopyError(f"{problem}. Drop one of the two flags, or use PyTorch 2.13.")

"""Muon for the matrices in a model's blocks, and AdamW for the rest, as one optimizer.

Muon (Jordan et al., 2024) steps along a matrix's momentum, after bringing its singular values near 1.
The step is scaled to AdamW's usual size (Liu et al., 2025), so that one rate and one weight decay serve both.

A matrix is always orthogonalised whole, so every layout takes the same step. Each is computed by one rank.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import mpu
from mastercopy.checkpoint.split import Split
from mastercopy.live.dtensor import is_distributed, local_values
from ops.dispatch import rough_dtype

MOMENTUM = 0.95
_ADAM_RMS = 0.2  # the usual root mean square of AdamW's steps, at a rate of 1
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # the coefficients of an odd polynomial that is applied to singular values
_ITERATIONS = 5
_BATCH_VALUES = 1 << 24  # matrices of one shape are orthogonalised together, up to this many values


class Matrix(NamedTuple):
    """How a weight relates to the matrices that Muon orthogonalises."""

    parts: int = 1  # the matrices that are stacked in its rows: 3 for fused queries, keys and values
    split: Split | None = None  # how tensor parallelism shards it


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [count, rows, columns] near 1, and scale each matrix to the size of AdamW's step."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x) * (_ADAM_RMS * math.sqrt(x.shape[2]))


class Muon(torch.optim.AdamW):
    """AdamW, but for the groups that come with "matrices", a `Matrix` for each parameter. Every rank must step it.

    `one_by_one` orthogonalises each matrix alone, as its bits could depend on how many share a batch.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], one_by_one: bool = False, **adam: Any) -> None:
        self._matrices = {index: group["matrices"] for index, group in enumerate(groups) if "matrices" in group}
        self._batch_values = 1 if one_by_one else _BATCH_VALUES
        super().__init__([{key: group[key] for key in group if key != "matrices"} for group in groups], **adam)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        assert closure is None
        for index, matrices in self._matrices.items():
            group = self.param_groups[index]
            alike = defaultdict(list)
            for parameter, matrix in zip(group["params"], matrices, strict=True):
                if parameter.grad is not None:
                    alike[parameter.shape, matrix].append(parameter)
            for (_, matrix), parameters in alike.items():
                self._update(parameters, matrix, group["lr"], group["weight_decay"])
        super().step()  # it skips the matrices, whose gradients are gone

    def _update(self, parameters: list[Tensor], matrix: Matrix, lr: float, weight_decay: float) -> None:
        """Update parameters of one shape and layout."""
        split, copies = _layout(parameters[0], matrix)
        steps = self._nesterov_momenta(parameters)
        # The model's copies divide the work, and send each other the results.
        shares = steps.tensor_split(copies.size() if copies else 1)
        if len(own := shares[copies.rank() if copies else 0]):
            own.copy_(self._of_shards(own, split, matrix.parts) if split else self._of_whole(own, matrix.parts))
        for owner, share in enumerate(shares if len(shares) > 1 else ()):
            if len(share):
                dist.broadcast(share, group=copies, group_src=owner)
        weights = list(map(local_values, parameters))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, steps.float().unbind(), alpha=-lr)

    def _nesterov_momenta(self, parameters: list[Tensor]) -> Tensor:
        """Add the gradients to the momenta, and free them. Return this rank's shards of the directions, stacked."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        gradients = [local_values(each.grad) for each in parameters]
        momenta = [local_values(self.state[each]["momentum_buffer"]) for each in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        stacked = gradients[0].new_empty(len(gradients), *gradients[0].shape, dtype=rough_dtype())
        torch._foreach_copy_(stacked.unbind(), gradients)
        for parameter in parameters:
            parameter.grad = None
        return stacked

    def _of_whole(self, stacked: Tensor, parts: int) -> Tensor:
        """Orthogonalise [count, ..., rows, columns]. A weight of several experts holds a matrix for each."""
        matrices = stacked.reshape(-1, stacked.shape[-2] // parts, stacked.shape[-1])
        batches = matrices.split(max(1, self._batch_values // matrices[0].numel()))
        return torch.cat([orthogonalise(batch) for batch in batches]).view(stacked.shape)

    def _of_shards(self, shards: Tensor, split: Split, parts: int) -> Tensor:
        """Send each matrix's shards to one rank of the group, which orthogonalises it and sends them back."""
        split = replace(split, dim=split.dim + 1)
        count, length = len(shards), shards.shape[split.dim]
        padding = [0, 0] * (shards.dim() - 1 - split.dim) + [0, split.local_size - length]  # FSDP's last may be short
        sent = F.pad(shards, padding)
        counts = [len(each) for each in sent.tensor_split(split.ranks)]
        own = [counts[split.group.rank()]] * split.ranks
        received = sent.new_empty(sum(own), *sent.shape[1:])
        dist.all_to_all_single(received, sent, own, counts, group=split.group)
        if len(received):
            whole = self._of_whole(split.join(received.chunk(split.ranks)), parts)
            received = torch.cat([split.shard(whole, rank) for rank in range(split.ranks)])
        dist.all_to_all_single(sent, received, counts, own, group=split.group)
        return sent.narrow(split.dim, 0, length)[:count]


def _layout(parameter: Any, matrix: Matrix) -> tuple[Split | None, Any]:
    """Return how a parameter is sharded, and the group of the ranks that hold the same shard as this one."""
    if not is_distributed(parameter):
        return matrix.split, mpu.get_data_parallel_group() if mpu.get_data_parallel_world_size() > 1 else None
    mesh = parameter.device_mesh
    shards = mesh.get_group("shard")
    split = Split(0, len(parameter), shards.size(), group=shards) if shards.size() > 1 else None
    return split, mesh.get_group("replicate") if mesh.ndim > 1 else None

"""Layers whose weights are split over the model-parallel ranks.

They follow Megatron's, since DeepSpeed takes an `mpu` object but no DTensors.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp16.module import compute_dtype
from mastercopy import MastercopyError
from mastercopy.checkpoint.split import Split
from mastercopy.live.notes import declare_split
from mpu import mappings
from mpu.groups import get_model_parallel_rank
from ops.chunked_loss import LossOptions
from ops.dispatch import embedding, layer_norm, linear, output_loss, rms_norm
from ops.output_loss import TiedGradient

InitMethod = Callable[[Tensor], Any] | None


class _ParallelLayer(nn.Module):
    def _add_weight(self, shape: list[int], split: Split, init_method: InitMethod, keep_whole: bool = False) -> None:
        """Initialise the full weight and keep this rank's shard, so any parallel layout gets the same values."""
        if init_method is None:
            shape[split.dim] = split.local_size
            own = torch.zeros(shape)
        else:
            whole = torch.empty(shape)
            init_method(whole)
            own = split.own_shard(whole).clone()
            self.master_weight = whole if keep_whole else None
        self.weight = nn.Parameter(own)
        declare_split(self.weight, split)


def _even_split(dim: int, size: int, stride: int) -> Split:
    split = mappings.split_over_ranks(dim, size, stride)
    if size % (split.ranks * stride):
        raise MastercopyError(f"a layer of size {size} does not divide over --model-parallel-size {split.ranks}.")
    return split


class VocabParallelEmbedding(_ParallelLayer):
    """An embedding table sharded by rows. An uneven vocabulary is padded, and the padding rows are never scored."""

    def __init__(self, num_embeddings: int, embedding_dim: int, init_method: InitMethod = nn.init.xavier_normal_):
        super().__init__()
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self._split = mappings.split_over_ranks(0, num_embeddings)
        self.first_id = get_model_parallel_rank() * self._split.local_size
        self._add_weight([num_embeddings, embedding_dim], self._split, init_method)

    def forward(self, input_: Tensor, tie: TiedGradient | None = None) -> Tensor:
        if self._split.ranks == 1:
            return embedding(input_, self.weight, tie)
        own_ids = input_ - self.first_id
        elsewhere = (own_ids < 0) | (own_ids >= self._split.local_size)
        rows = embedding(own_ids.masked_fill(elsewhere, 0), self.weight, tie)
        return mappings.reduce_from_model_parallel_region(rows.masked_fill(elsewhere.unsqueeze(-1), 0))

    def parallel_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's rows, with the table as the output weight. Padding rows get -inf."""
        logits = linear(mappings.copy_to_model_parallel_region(hidden.to(compute_dtype(self))), self.weight)
        if self.first_id + self._split.local_size <= self.num_embeddings:
            return logits
        ids = torch.arange(self._split.local_size, device=logits.device) + self.first_id
        return logits.masked_fill(ids >= self.num_embeddings, -math.inf)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of the whole vocabulary, on every rank."""
        return mappings.gather_from_model_parallel_region(self.parallel_logits(hidden))[..., : self.num_embeddings]

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        smoothing: float = 0.0,
        summed: bool = False,
        compiled: bool = False,
        tie: TiedGradient | None = None,
    ) -> Tensor:
        """Return the fp32 loss of each token, or their sum. The logits of all tokens are never held at once.

        Pass the same `tie` as to `forward`, so that the embedding and the loss share one gradient buffer.
        """
        options = LossOptions(self.num_embeddings, smoothing, self._split.group, summed, compiled)
        hidden = mappings.copy_to_model_parallel_region(hidden.to(compute_dtype(self)))
        return output_loss(hidden, self.weight, targets, options, tie)


class ColumnParallelLinear(_ParallelLayer):
    """A linear layer sharded by output. With `stride` n, each of n equal parts (such as q, k, v) is sharded.

    With `input_is_copied`, the caller calls `copy_to_model_parallel_region`, once for several layers.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        *,
        input_is_copied: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = input_size
        self.out_features = output_size
        self.stride = stride
        self.gather_output = gather_output
        self.input_is_copied = input_is_copied
        self._split = split = _even_split(0, output_size, stride)
        self._add_weight([output_size, input_size], split, init_method, keep_master_weight_for_test)
        self.bias = nn.Parameter(torch.zeros(split.local_size)) if bias else None
        if bias:
            declare_split(self.bias, split)

    def forward(self, input_: Tensor) -> Tensor:
        if not self.input_is_copied:
            input_ = mappings.copy_to_model_parallel_region(input_)
        output = linear(input_, self.weight, self.bias)
        if not self.gather_output:
            return output
        whole = mappings.gather_from_model_parallel_region(output)
        return whole.unflatten(-1, (self._split.ranks, self._split.stride, -1)).transpose(-3, -2).flatten(-3)


class RowParallelLinear(_ParallelLayer):
    """A linear layer sharded by input. The ranks' partial outputs are all-reduced."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = input_size
        self.out_features = output_size
        self.input_is_parallel = input_is_parallel
        self._split = split = _even_split(1, input_size, stride)
        self._add_weight([output_size, input_size], split, init_method, keep_master_weight_for_test)
        self.bias = nn.Parameter(torch.zeros(output_size)) if bias else None

    def forward(self, input_: Tensor) -> Tensor:
        if self._split.ranks == 1:
            return linear(input_, self.weight, self.bias)
        if not self.input_is_parallel:
            by_rank = input_.unflatten(-1, (self._split.stride, self._split.ranks, -1)).transpose(-3, -2).flatten(-3)
            input_ = mappings.scatter_to_model_parallel_region(by_rank)
        output = mappings.reduce_from_model_parallel_region(linear(input_, self.weight))
        return output if self.bias is None else output + self.bias.to(output.dtype)


class Embedding(nn.Module):
    """An embedding table that is replicated on every rank."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_embeddings, embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


def _replicated(weight: Tensor, in_region: bool) -> Tensor:
    """Return a replicated weight, whose gradient is all-reduced if `in_region`.

    In the model-parallel region activations are sharded, so each rank computes only part of the gradient.
    """
    return mappings.copy_to_model_parallel_region(weight) if in_region else weight


class Linear(nn.Module):
    """A replicated linear layer. `in_region` all-reduces the weight's gradient, and requires `bias=False`."""

    def __init__(self, input_size: int, output_size: int, bias: bool = True, in_region: bool = False) -> None:
        super().__init__()
        self.in_region = in_region
        self.weight = nn.Parameter(torch.zeros(output_size, input_size))
        self.bias = nn.Parameter(torch.zeros(output_size)) if bias else None

    def forward(self, input_: Tensor) -> Tensor:
        return linear(input_, _replicated(self.weight, self.in_region), self.bias)


class RMSNorm(nn.Module):
    """RMSNorm over the last dimension. Set `in_region` for sharded inputs, to all-reduce the weight's gradient."""

    takes_fp32_input = True

    def __init__(self, size: int, eps: float, in_region: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.in_region = in_region
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, input_: Tensor) -> Tensor:
        return rms_norm(input_, _replicated(self.weight, self.in_region), self.eps)


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, computed by mastercopy's or Apex's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, may_use_apex=True)

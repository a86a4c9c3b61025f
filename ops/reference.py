"""Plain reference versions of the kernels. `--reference-kernels` runs them, and the selftest compares with them.

These share no code with the fast kernels. They compute in fp32, or in float64 if given that, and round once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ops.chunked_loss import LossOptions
from ops.packed_attention import SequenceInfo


def _wide(tensor: Tensor, rounded_to: torch.dtype | None = None) -> Tensor:
    """Upcast a tensor to at least fp32, after first rounding it to `rounded_to`, its layer's compute dtype."""
    return tensor.to(rounded_to or tensor.dtype).to(torch.promote_types(rounded_to or tensor.dtype, torch.float32))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = _wide(input) @ _wide(weight, input.dtype).T
    return (output if bias is None else output + _wide(bias, input.dtype)).to(input.dtype)


def layer_norm(input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    dims = tuple(range(-weight.dim(), 0))
    centred = _wide(input) - _wide(input).mean(dims, keepdim=True)
    normalised = centred / (centred.square().mean(dims, keepdim=True) + eps).sqrt()
    return (normalised * _wide(weight, input.dtype) + _wide(bias, input.dtype)).to(input.dtype)


def rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalised = _wide(input) / (_wide(input).square().mean(-1, keepdim=True) + eps).sqrt()
    return (normalised * _wide(weight, input.dtype)).to(input.dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = _wide(heads).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (_wide(gate) * _wide(gate).sigmoid() * _wide(up)).to(gate.dtype)


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return F.embedding(ids, _wide(weight)).to(weight.dtype)


def gelu(input: Tensor) -> Tensor:
    x = _wide(input)
    return (x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())).to(input.dtype)


def cross_entropy(logits: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    if options.group:
        slices = [torch.empty_like(logits) for _ in range(dist.get_world_size(options.group))]
        dist.all_gather(slices, logits.detach().contiguous(), group=options.group)
        slices[dist.get_rank(options.group)] = logits  # the slice that gets a gradient
        logits = torch.cat(slices, 1)
    log_probs = _wide(logits[:, : options.vocab_size]).log_softmax(1)
    losses = -log_probs.gather(1, targets[:, None]).squeeze(1)
    return (1 - options.smoothing) * losses - options.smoothing * log_probs.mean(1) if options.smoothing else losses


def output_loss(hidden: Tensor, weight: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    losses = cross_entropy(linear(hidden, weight), targets, options)
    return losses.sum() if options.summed else losses


def norm(tensor: Tensor, norm_type: float) -> Tensor:
    return torch.linalg.vector_norm(_wide(tensor), norm_type)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    """Compute attention over [..., heads, length, head_dim]. A query that sees no key gets zeros."""
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = _wide(query) @ _wide(key).mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    probabilities = scores.masked_fill(sees_nothing, 0).softmax(-1) * ~sees_nothing
    return (F.dropout(probabilities, dropout) @ _wide(value)).to(query.dtype)


@dataclass
class ReferenceAttention:
    """The reference `AttentionBackend`: one sequence at a time, each under its whole mask."""

    sequences: Sequence[SequenceInfo]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        outputs = []
        start = 0
        for length, sep, branches in self.sequences:
            mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
            mask[:, :sep] = True
            for branch in branches:
                mask[branch:, branches[0] : branch] = False
            q, k, v = (each[start : start + length].transpose(0, 1) for each in (query, key, value))
            outputs.append(attention(q, k, v, mask, dropout, False, scale).transpose(0, 1))
            start += length
        return torch.cat(outputs)

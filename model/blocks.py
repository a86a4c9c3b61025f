"""Transformer code that several families share: calling attention, and running a stack of blocks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

import mpu
from model.backbone import RunOptions
from ops.packed_attention import AttentionBackend, select_tokens


def attention_call(options: RunOptions) -> Callable[..., Tensor]:
    """Return `attend`, excluded from `torch.compile` so that one compiled block works for every batch."""
    return torch.compiler.disable(attend) if options.compiled else attend


def attend(
    qkv: Sequence[Tensor], backend: AttentionBackend, indices: Tensor | None, options: RunOptions, training: bool
) -> Tensor:
    """Attend over [tokens, heads, head_dim] and concatenate the heads. Keep only the tokens at `indices`, if given."""
    query, key, value = qkv
    if not query.dtype == key.dtype == value.dtype:  # --fp32-modules may name only some projections
        query, key, value = query.float(), key.float(), value.float()
    shrink = options.attention_scale
    if shrink != 1:  # divide q by this to keep q·k small; the softmax scale multiplies it back
        query = query * query.new_full((), 1 / shrink)
    probability = options.attention_dropout if training else 0.0
    with mpu.get_cuda_rng_tracker().fork() if probability else nullcontext():
        context = backend.attend(query, key, value, probability, shrink * query.shape[-1] ** -0.5)
    return select_tokens(context.flatten(1), indices)


def run_blocks(
    layers: nn.ModuleList, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None, per_checkpoint: int
) -> Tensor:
    """Return the last block's hidden states of all tokens, or only of those at `indices`.

    In training, segments of `per_checkpoint` blocks are recomputed in the backward pass.
    """
    blocks = list(layers)
    recomputes = per_checkpoint and layers.training
    if not (recomputes and (hidden.requires_grad or any(each.requires_grad for each in layers.parameters()))):
        return _run_segment(blocks, hidden, backend, indices)
    for start in range(0, len(blocks), per_checkpoint):
        end = start + per_checkpoint
        hidden = mpu.checkpoint(_run_segment, blocks[start:end], hidden, backend, None if blocks[end:] else indices)
    return hidden


def _run_segment(blocks: list[nn.Module], hidden: Tensor, backend: AttentionBackend, indices: Tensor | None) -> Tensor:
    for block in blocks[:-1]:
        hidden = block(hidden, backend)
    return blocks[-1](hidden, backend, indices)

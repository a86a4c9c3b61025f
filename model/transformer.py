"""The pre-norm transformer of GPT-2 and GLM, over tokens laid end to end."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpu
from fp16.dropout import dropout
from model.config import ModelConfig, RunOptions
from model.visibility import Visibility
from mpu.layers import Embedding


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        width = config.hidden_size
        self.options, self.head_width = options, width // config.num_attention_heads
        self.query_key_value = mpu.ColumnParallelLinear(
            width, 3 * width, gather_output=False, init_method=None, stride=3
        )
        self.dense = mpu.RowParallelLinear(width, width, input_is_parallel=True, init_method=None)

    def project(self, hidden: Tensor) -> Tensor:
        qkv = self.query_key_value(hidden).unflatten(1, (3, -1, self.head_width))
        shrink = self.options.attention_scale  # q·k is formed that much smaller, and enlarged again inside the softmax
        return qkv if shrink == 1 else qkv * qkv.new_tensor([1 / shrink, 1, 1]).view(3, 1, 1)

    def mix(self, qkv: Tensor, visibility: Visibility) -> Tensor:
        probability = self.options.attention_dropout if self.training else 0.0
        with mpu.get_cuda_rng_tracker().fork() if probability else nullcontext():
            return visibility.attend(qkv, probability, self.options.attention_scale * self.head_width**-0.5).flatten(1)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense_h_to_4h = mpu.ColumnParallelLinear(width, 4 * width, gather_output=False, init_method=None)
        self.dense_4h_to_h = mpu.RowParallelLinear(4 * width, width, input_is_parallel=True, init_method=None)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(hidden), approximate="tanh"))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.dropout = options.hidden_dropout
        self.input_layernorm = mpu.LayerNorm(config.hidden_size)
        self.attention = SelfAttention(config, options)
        self.post_attention_layernorm = mpu.LayerNorm(config.hidden_size)
        self.mlp = MLP(config.hidden_size)
        self._steps = _compiled_steps() if options.compiled else (_before_mixing, _after_mixing)

    def forward(self, hidden: Tensor, visibility: Visibility, wanted: Tensor | None = None) -> Tensor:
        """The new states of the `wanted` tokens, or of all."""
        before, after = self._steps
        mixed = self.attention.mix(before(self, hidden), visibility)
        return after(self, _select(hidden, wanted), _select(mixed, wanted))


# These two treat each token alone, so one compiled form serves every layer and every batch.
def _before_mixing(layer: Layer, hidden: Tensor) -> Tensor:
    return layer.attention.project(layer.input_layernorm(hidden))


def _after_mixing(layer: Layer, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + dropout(layer.attention.dense(mixed), layer.dropout, layer.training)
    return hidden + dropout(layer.mlp(layer.post_attention_layernorm(hidden)), layer.dropout, layer.training)


@cache
def _compiled_steps() -> tuple[Any, Any]:
    return torch.compile(_before_mixing, dynamic=True), torch.compile(_after_mixing, dynamic=True)


def _select(hidden: Tensor, wanted: Tensor | None) -> Tensor:
    return hidden if wanted is None else hidden.index_select(0, wanted)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.options = options
        self.position_embeddings = Embedding(config.position_rows, config.hidden_size)
        self.block_position_embeddings = (
            Embedding(config.position_rows, config.hidden_size) if config.block_lm else None
        )
        self.layers = nn.ModuleList(Layer(config, options) for _ in range(config.num_layers))
        self.final_layernorm = mpu.LayerNorm(config.hidden_size)

    def forward(
        self,
        words: Tensor,
        positions: Tensor,
        block_positions: Tensor | None,
        visibility: Visibility,
        scored: Tensor | None = None,
    ) -> Tensor:
        """The final states of the `scored` tokens, or of all."""
        hidden = words + self.position_embeddings(positions)
        if self.block_position_embeddings is not None:
            hidden = hidden + self.block_position_embeddings(block_positions)
        hidden = dropout(hidden, self.options.hidden_dropout, self.training)
        layers, stretch = list(self.layers), self.options.layers_per_checkpoint
        if not (stretch and self.training and any(p.requires_grad for p in self.layers.parameters())):
            return self.final_layernorm(_through(layers, hidden, visibility, scored))
        for start in range(0, len(layers), stretch):
            wanted = scored if start + stretch >= len(layers) else None
            hidden = mpu.checkpoint(_through, layers[start : start + stretch], hidden, visibility, wanted)
        return self.final_layernorm(hidden)


def _through(layers: Sequence[nn.Module], hidden: Tensor, visibility: Visibility, wanted: Tensor | None) -> Tensor:
    for layer in layers[:-1]:
        hidden = layer(hidden, visibility)
    return layers[-1](hidden, visibility, wanted)

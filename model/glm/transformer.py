"""The pre-norm transformer of GPT-2 and GLM. Hidden states are [tokens, hidden_size], with sequences packed."""

from torch import Tensor, nn

import mpu
from model.backbone import ModelConfig, RunOptions
from model.blocks import attention_call, run_blocks
from mpu.layers import Embedding
from ops.dispatch import dropout, gelu
from ops.packed_attention import AttentionBackend, select_tokens


class SelfAttention(nn.Module):
    """Multi-head self-attention, with the heads split over the model-parallel ranks."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        size = config.hidden_size
        self.options = options
        self.head_dim = size // config.num_attention_heads
        self.query_key_value = mpu.ColumnParallelLinear(size, 3 * size, gather_output=False, init_method=None, stride=3)
        self.dense = mpu.RowParallelLinear(size, size, input_is_parallel=True, init_method=None)
        self._attend = attention_call(options)

    def forward(self, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None) -> Tensor:
        qkv = self.query_key_value(hidden).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        return self.dense(self._attend(qkv, backend, indices, self.options, self.training))


class MLP(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.dense_h_to_4h = mpu.ColumnParallelLinear(size, 4 * size, gather_output=False, init_method=None)
        self.dense_4h_to_h = mpu.RowParallelLinear(4 * size, size, input_is_parallel=True, init_method=None)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense_4h_to_h(gelu(self.dense_h_to_4h(hidden)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.dropout = options.hidden_dropout
        self.input_layernorm = mpu.LayerNorm(config.hidden_size)
        self.attention = SelfAttention(config, options)
        self.post_attention_layernorm = mpu.LayerNorm(config.hidden_size)
        self.mlp = MLP(config.hidden_size)
        if options.compiled:
            self.compile(dynamic=True)

    def forward(self, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None = None) -> Tensor:
        """Return the new hidden states of all tokens, or only of those at `indices`."""
        update = self.attention(self.input_layernorm(hidden), backend, indices)
        hidden = select_tokens(hidden, indices) + dropout(update, self.dropout, self.training)
        update = self.mlp(self.post_attention_layernorm(hidden))
        return hidden + dropout(update, self.dropout, self.training)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.options = options
        rows = config.max_position_embeddings + config.block_lm  # a GLM's position embeddings have one extra row
        self.position_embeddings = Embedding(rows, config.hidden_size)
        self.block_position_embeddings = Embedding(rows, config.hidden_size) if config.block_lm else None
        self.layers = nn.ModuleList(Block(config, options) for _ in range(config.num_layers))
        self.final_layernorm = mpu.LayerNorm(config.hidden_size)

    def embed(self, embeddings: Tensor, positions: Tensor, block_positions: Tensor) -> Tensor:
        hidden = embeddings + self.position_embeddings(positions)
        if self.block_position_embeddings is not None:
            hidden = hidden + self.block_position_embeddings(block_positions)
        return dropout(hidden, self.options.hidden_dropout, self.training)

    def forward(self, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None = None) -> Tensor:
        """Return the final hidden states of all tokens, or only of those at `indices`."""
        hidden = run_blocks(self.layers, hidden, backend, indices, self.options.layers_per_checkpoint)
        return self.final_layernorm(hidden)

"""The Llama model. Hidden states are [tokens, hidden_size], with all sequences packed along the first dimension."""

from torch import Tensor, nn

import mpu
from model.backbone import ModelConfig, RunOptions
from model.blocks import attention_call, run_blocks
from model.joined import JoinedLayers
from model.language_model import LanguageModel, PaddedModel, Positions
from model.llama.config import LlamaConfig, llama_config
from model.llama.rotary import Rotary
from mpu.layers import RMSNorm
from ops.dispatch import dropout, swiglu
from ops.packed_attention import AttentionBackend, select_tokens


def _column(inputs: int, outputs: int, bias: bool) -> nn.Module:
    return mpu.ColumnParallelLinear(inputs, outputs, bias, gather_output=False, init_method=None, input_is_copied=True)


def _row(inputs: int, outputs: int, bias: bool) -> nn.Module:
    return mpu.RowParallelLinear(inputs, outputs, bias, input_is_parallel=True, init_method=None)


class SelfAttention(nn.Module):
    """Grouped-query attention, with the heads split over the model-parallel ranks. The backend applies RoPE.

    q, k and v are three layers, so that their tensors and LoRA's have the names of Transformers' and PEFT's.
    """

    def __init__(self, config: LlamaConfig, options: RunOptions) -> None:
        super().__init__()
        self.options = options
        self.head_dim = config.head_dim
        self.q_proj = _column(config.hidden_size, config.heads * config.head_dim, config.qkv_bias)
        self.k_proj = _column(config.hidden_size, config.key_value_heads * config.head_dim, config.qkv_bias)
        self.v_proj = _column(config.hidden_size, config.key_value_heads * config.head_dim, config.qkv_bias)
        self.o_proj = _row(config.heads * config.head_dim, config.hidden_size, config.output_bias)
        self.projections = JoinedLayers(self.q_proj, self.k_proj, self.v_proj)
        self.normalises_heads = config.normalises_heads
        if config.normalises_heads:
            self.q_norm = RMSNorm(config.head_dim, config.norm_eps, in_region=True)
            self.k_norm = RMSNorm(config.head_dim, config.norm_eps, in_region=True)
        self._attend = attention_call(options)

    def forward(self, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None) -> Tensor:
        hidden = mpu.copy_to_model_parallel_region(hidden)
        query, key, value = (each.unflatten(1, (-1, self.head_dim)) for each in self.projections.apart(hidden))
        if self.normalises_heads:
            query = self.q_norm(query)
            key = self.k_norm(key)
        return self.o_proj(self._attend((query, key, value), backend, indices, self.options, self.training))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = _column(config.hidden_size, config.mlp_size, config.mlp_bias)
        self.up_proj = _column(config.hidden_size, config.mlp_size, config.mlp_bias)
        self.down_proj = _row(config.mlp_size, config.hidden_size, config.mlp_bias)
        self.projections = JoinedLayers(self.gate_proj, self.up_proj)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = mpu.copy_to_model_parallel_region(hidden)
        return self.down_proj(swiglu(*self.projections(hidden)))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, options: RunOptions) -> None:
        super().__init__()
        self.dropout = options.hidden_dropout
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = SelfAttention(config, options)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = MLP(config)
        if options.compiled:
            self.compile(dynamic=True)

    def forward(self, hidden: Tensor, backend: AttentionBackend, indices: Tensor | None = None) -> Tensor:
        """Return the new hidden states of all tokens, or only of those at `indices`."""
        update = self.self_attn(self.input_layernorm(hidden), backend, indices)
        hidden = select_tokens(hidden, indices) + dropout(update, self.dropout, self.training)
        update = self.mlp(self.post_attention_layernorm(hidden))
        return hidden + dropout(update, self.dropout, self.training)


class Transformer(nn.Module):
    def __init__(self, shape: ModelConfig, config: LlamaConfig, options: RunOptions) -> None:
        super().__init__()
        self.options = options
        self.embed_tokens = mpu.VocabParallelEmbedding(shape.vocab_size, config.hidden_size, init_method=None)
        self.layers = nn.ModuleList(Block(config, options) for _ in range(shape.num_layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)

    def forward(self, embeddings: Tensor, backend: AttentionBackend, indices: Tensor | None) -> Tensor:
        hidden = dropout(embeddings, self.options.hidden_dropout, self.training)
        return self.norm(run_blocks(self.layers, hidden, backend, indices, self.options.layers_per_checkpoint))


class Llama(LanguageModel):
    """A Llama that takes packed batches. mastercopy's own commands train this class."""

    def __init__(self, shape: ModelConfig, options: RunOptions) -> None:
        super().__init__(shape, options)
        config = llama_config(shape)
        self.rotary = Rotary(config.rope, config.head_dim)
        self.model = Transformer(shape, config, options)
        self.lm_head = None
        if not config.is_tied:
            self.lm_head = mpu.VocabParallelEmbedding(shape.vocab_size, config.hidden_size, init_method=None)
            self.lm_head.requires_grad_(shape.num_classes is None)  # a classifier stores this table, but never uses it
        self.add_prompt()
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.model.layers)

    def join_layers(self) -> None:
        for layer in self.modules():
            if isinstance(layer, SelfAttention | MLP):
                layer.projections.join()

    def input_table(self) -> mpu.VocabParallelEmbedding:
        return self.model.embed_tokens

    def output_table(self) -> mpu.VocabParallelEmbedding:
        return self.model.embed_tokens if self.lm_head is None else self.lm_head

    def transform(
        self, words: Tensor, positions: Positions, backend: AttentionBackend, indices: Tensor | None
    ) -> Tensor:
        return self.model(words, self.rotary.around(backend, positions[0]), indices)


class PaddedLlama(PaddedModel, Llama):
    """A Llama with the 2021 call signature, which takes padded tensors."""

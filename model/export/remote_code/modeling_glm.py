"""GLM for inference in Transformers. This file came with mastercopy's export, and is licensed under Apache-2.0.

A GLM reads Part A, a text with masks, in both directions. It then writes Part B, a span for each mask, left to right.
Each token has two position ids: its (or its mask's) index in Part A, and its index within its span, from 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessorList, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, SequenceClassifierOutput


class GLMConfig(PretrainedConfig):
    model_type = "mastercopy_glm"


class Memory:
    """The key-value cache for one call of `generate`. Transformers' own cache changes between versions."""

    def __init__(self) -> None:
        self.tokens: Tensor | None = None
        self.layers: dict[nn.Module, Tensor] = {}

    def follow(self, tokens: Tensor) -> int:
        """Reorder the cache to match the rows of `tokens`, as beam search needs. Return the cached length."""
        earlier, self.tokens = self.tokens, tokens
        if earlier is None:
            return 0
        known = earlier.shape[1]
        if not torch.equal(tokens[:, :known], earlier):
            parents = (tokens[:, None, :known] == earlier).all(2).int().argmax(1)
            self.layers = {layer: each[:, parents] for layer, each in self.layers.items()}
        return known

    def extend(self, layer: nn.Module, keys_and_values: Tensor) -> Tensor:
        if layer in self.layers:
            keys_and_values = torch.cat([self.layers[layer], keys_and_values], 3)
        self.layers[layer] = keys_and_values
        return keys_and_values


class Attention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(size, 3 * size)
        self.dense = nn.Linear(size, size)

    def forward(self, hidden: Tensor, visible: Tensor, memory: Memory | None) -> Tensor:
        projected = self.query_key_value(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        key, value = memory.extend(self, projected[1:]) if memory else projected[1:]
        context = F.scaled_dot_product_attention(projected[0], key, value, visible)
        return self.dense(context.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(size, 4 * size)
        self.dense_4h_to_h = nn.Linear(4 * size, size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(hidden), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(size)
        self.attention = Attention(size, heads)
        self.post_attention_layernorm = nn.LayerNorm(size)
        self.mlp = MLP(size)

    def forward(self, hidden: Tensor, visible: Tensor, memory: Memory | None) -> Tensor:
        hidden = hidden + self.attention(self.input_layernorm(hidden), visible, memory)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Transformer(nn.Module):
    def __init__(self, config: GLMConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.position_embeddings = nn.Embedding(config.max_position_embeddings + 1, size)
        self.block_position_embeddings = nn.Embedding(config.max_position_embeddings + 1, size)
        self.layers = nn.ModuleList(Block(size, config.num_attention_heads) for _ in range(config.num_hidden_layers))
        self.final_layernorm = nn.LayerNorm(size)


class GLMPreTrainedModel(PreTrainedModel):
    config_class = GLMConfig
    base_model_prefix = "glm"
    _no_split_modules = ["Block"]


class GLMModel(GLMPreTrainedModel):
    """Computes GLM's final hidden states. Without position ids, Part B begins at the first <|startofpiece|>."""

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.transformer = Transformer(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.word_embeddings

    def is_mask(self, input_ids: Tensor) -> Tensor:
        """Return which tokens are the masks of Part A."""
        in_part_a = (input_ids == self.config.sop_token_id).cumsum(1) == 0
        return torch.isin(input_ids, input_ids.new_tensor(self.config.mask_token_ids)) & in_part_a

    def layout(self, input_ids: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return positions, block positions and a mask of attendable tokens. <|endofpiece|> is never attended to."""
        index = torch.arange(input_ids.shape[1], device=input_ids.device)
        is_sop = input_ids == self.config.sop_token_id
        in_part_b = is_sop.cumsum(1) > 0
        ends_span = (input_ids == self.config.eop_token_id) & in_part_b
        starts_span = is_sop & ((is_sop.cumsum(1) == 1) | ends_span.roll(1, 1))
        own_mask = torch.searchsorted(self.is_mask(input_ids).cumsum(1), starts_span.cumsum(1))
        positions = (present.cumsum(1) - 1).clamp(min=0)
        positions = positions.gather(1, torch.where(in_part_b, own_mask % len(index), index))
        block_positions = index + 1 - (starts_span * index).cummax(1).values
        return positions, block_positions * (in_part_b & present), present & ~ends_span

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        positions: Tensor | None = None,
        block_positions: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        memory: Memory | None = None,
    ) -> BaseModelOutput:
        hidden = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        present = hidden.new_ones(hidden.shape[:2]).bool() if attention_mask is None else attention_mask.bool()
        known = 0
        if positions is None or block_positions is None:
            if input_ids is None:
                raise ValueError("inputs_embeds needs positions and block_positions.")
            known = memory.follow(input_ids.where(present, -1)) if memory else 0
            positions, block_positions, present = self.layout(input_ids, present)
        index = torch.arange(hidden.shape[1], device=hidden.device)
        visible = present[:, None, None] & ((block_positions == 0)[:, None, None] | (index <= index[known:, None]))
        transformer = self.transformer
        hidden = hidden[:, known:] + transformer.position_embeddings(positions[:, known:])
        hidden = hidden + transformer.block_position_embeddings(block_positions[:, known:])
        for block in transformer.layers:
            hidden = block(hidden, visible, memory)
        return BaseModelOutput(last_hidden_state=transformer.final_layernorm(hidden))


class GLMForBlankInfilling(GLMPreTrainedModel, GenerationMixin):
    """`generate` writes <|startofpiece|>, a span and <|endofpiece|> for each mask of the text, from left to right."""

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        self.glm = GLMModel(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        memory: Memory | None = None,
        return_dict: bool = True,
    ) -> CausalLMOutput | tuple[Tensor]:
        hidden = self.glm(input_ids, attention_mask, memory=memory).last_hidden_state
        logits = F.linear(hidden[:, -1:] if memory else hidden, self.glm.word_embeddings.weight)
        return CausalLMOutput(logits=logits) if return_dict else (logits,)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, memory: Memory | None = None, **_: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "memory": memory}

    def generate(self, inputs: Tensor | None = None, attention_mask: Tensor | None = None, **settings: Any) -> Any:
        input_ids = settings.pop("input_ids") if inputs is None else inputs
        config = self.config
        blanks = self.glm.is_mask(input_ids).sum(1)
        if not blanks.all():
            raise ValueError("Each text needs a [MASK] to fill.")
        present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if config.gmask_token_id is not None:  # a text that is to be continued has no end token
            present = present * ~((input_ids == config.eos_token_id) & (input_ids == config.gmask_token_id).roll(1, 1))
        if not (input_ids == config.sop_token_id).any():
            input_ids = F.pad(input_ids, (0, 1), value=config.sop_token_id)
            present = F.pad(present, (0, 1), value=1)
        if blanks.max() > 1:
            processors = LogitsProcessorList([*(settings.get("logits_processor") or ()), self._fill_every_blank])
            settings |= {"logits_processor": processors, "eos_token_id": config.eos_token_id}
        return super().generate(input_ids, attention_mask=present, memory=Memory(), **settings | {"use_cache": False})

    def _fill_every_blank(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Force a new span after <|endofpiece|> while masks remain, and EOS after the last. Forbid EOS elsewhere."""
        sop, eop, eos = self.config.sop_token_id, self.config.eop_token_id, self.config.eos_token_id
        scores = scores.clone()
        scores[:, eop] = torch.maximum(scores[:, eop], scores[:, eos])
        scores[:, eos] = -torch.inf
        filled = ((input_ids == eop) & ((input_ids == sop).cumsum(1) > 0)).sum(1, keepdim=True)
        following = torch.where(filled < self.glm.is_mask(input_ids).sum(1, keepdim=True), sop, eos)
        return torch.where(
            input_ids[:, -1:] == eop, torch.full_like(scores, -torch.inf).scatter(1, following, 0), scores
        )


class GLMForSequenceClassification(GLMPreTrainedModel):
    """Classifies from the first token if `pool_token` is "cls", else the last. With "start", the last opens Part B."""

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        self.glm = GLMModel(config)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.out_proj = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> SequenceClassifierOutput:
        present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        counted = present.cumsum(1)
        read = (present if self.config.pool_token == "cls" else counted).argmax(1)
        block_positions = F.one_hot(read, input_ids.shape[1]) * (self.config.pool_token == "start")
        positions = (counted - 1).clamp(min=0) * (1 - block_positions)
        hidden = self.glm(input_ids, present, positions, block_positions).last_hidden_state
        pooled = self.dense(hidden[torch.arange(len(read)), read]).tanh()
        return SequenceClassifierOutput(logits=self.out_proj(pooled))

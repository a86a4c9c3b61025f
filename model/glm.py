"""GPT-2 and GLM: one model, which with `block_lm` has a second table of positions."""

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from mastercopy.errors import MastercopyError
from model.classifier import Backbone
from model.config import ModelConfig, RunOptions
from model.transformer import Transformer
from model.visibility import AllAtOnce, prefix_or_causal, visibility_of
from mpu.cross_entropy import smoothed_cross_entropy


class GLMModel(Backbone):
    """Built with zeros for weights: see `model.initial`."""

    def __init__(self, config: ModelConfig, options: RunOptions | None = None) -> None:
        super().__init__(config, options or RunOptions())
        self.word_embeddings = mpu.VocabParallelEmbedding(config.vocab_size, config.hidden_size, init_method=None)
        self.transformer = Transformer(config, self.options)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.layers)

    def forward(
        self,
        input_ids: PackedBatch | Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | int | None = None,
        *mems: Tensor,
        return_memory: bool = False,
        detach_memory: bool = True,
        prompt_pos: Tensor | None = None,
    ) -> Tensor | tuple[Tensor]:
        """Score a `PackedBatch`, or take padded ids and return `(logits,)`, split by vocabulary over the ranks."""
        if isinstance(input_ids, PackedBatch):
            return self._score(input_ids)
        if mems or return_memory or prompt_pos is not None:
            raise MastercopyError("the model has no Transformer-XL memory and no continuous prompts.")
        return (self._padded(input_ids, position_ids, attention_mask),)

    def _score(self, batch: PackedBatch) -> Tensor:
        visibility = batch.cache or visibility_of(batch.sequences, batch.tokens.device)
        # One look-up serves the text and the label words: each costs a gradient as large as the table.
        ids = batch.tokens if batch.words is None else torch.cat([batch.tokens, batch.words])
        words, label_words = self.word_embeddings(ids).tensor_split([len(batch.tokens)])
        hidden = self.transformer(words, batch.positions, batch.block_positions, visibility, batch.scored)
        if self.config.num_classes is not None:
            return self.classify(hidden)
        if batch.words is not None:
            return hidden.float() @ label_words.float().T
        if batch.targets is None:
            return self.word_embeddings.logits(hidden)
        logits = self.word_embeddings.parallel_logits(hidden)
        return -smoothed_cross_entropy(logits, batch.targets, batch.label_smoothing, self.config.vocab_size)

    def _padded(self, input_ids: Tensor, position_ids: Tensor | None, attention_mask: Tensor | int | None) -> Tensor:
        count, length = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(length, device=input_ids.device).expand(count, length)
        two_rows = position_ids.dim() == 3
        positions = position_ids[:, 0] if two_rows else position_ids.expand(count, length)
        block_positions = position_ids[:, 1] if two_rows else torch.zeros_like(positions)
        mask = torch.as_tensor(0 if attention_mask is None else attention_mask, device=input_ids.device)
        visible = mask != 0 if mask.dim() > 1 else prefix_or_causal(mask, length)
        words = self.word_embeddings(input_ids.flatten())
        visibility = AllAtOnce((count, length), visible)
        hidden = self.transformer(words, positions.flatten(), block_positions.flatten(), visibility)
        return self.word_embeddings.parallel_logits(hidden).unflatten(0, (count, length))

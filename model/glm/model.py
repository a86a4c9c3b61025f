"""The GPT-2 and GLM model: word embeddings, the transformer, and an output layer tied to the embeddings."""

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from kernels.dispatch import PackedAttention, attention
from kernels.output_loss import TiedGradient
from kernels.packed_attention import PaddedAttention, prefix_mask
from mastercopy import MastercopyError
from model.backbone import Backbone, ModelConfig, ModelOutput, RunOptions
from model.glm.transformer import Transformer
from model.kv_cache import KeyValueCache


class GLM(Backbone):
    """The model that our programs train, on packed batches. Its weights are zeros until they are drawn or loaded."""

    def __init__(self, config: ModelConfig, options: RunOptions | None = None) -> None:
        super().__init__(config, options or RunOptions())
        self.word_embeddings = mpu.VocabParallelEmbedding(config.vocab_size, config.hidden_size, init_method=None)
        self.transformer = Transformer(config, self.options)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.layers)

    def forward(self, batch: PackedBatch, cache: KeyValueCache | None = None) -> ModelOutput:
        # One look-up serves the text and the label tokens: each would cost a gradient as large as the table.
        ids = batch.tokens if batch.label_ids is None else torch.cat([batch.tokens, batch.label_ids])
        has_loss = self.config.num_classes is None and batch.label_ids is None and batch.targets is not None
        tie = TiedGradient() if has_loss else None
        embeddings, label_embeddings = self.word_embeddings(ids, tie).tensor_split([len(batch.tokens)])
        hidden = self.transformer.embed(embeddings, batch.positions, batch.block_positions)
        hidden = self.transformer(hidden, cache or PackedAttention(batch.sequences), batch.scored)
        if self.config.num_classes is not None:
            return ModelOutput(logits=self.classify(hidden))
        if batch.label_ids is not None:
            return ModelOutput(logits=hidden.float() @ label_embeddings.float().T)
        if batch.targets is None:
            return ModelOutput(logits=self.word_embeddings.logits(hidden))
        settings = batch.label_smoothing, batch.sums_losses, self.options.compiled
        loss = self.word_embeddings.cross_entropy(hidden, batch.targets, *settings, tie)
        return ModelOutput(loss=loss) if batch.sums_losses else ModelOutput(log_probs=-loss)


class GLMModel(GLM):
    """The same model as the scripts of the 2021 codebase call it, on padded tensors."""

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | int | None = None,
        *mems: Tensor,
        return_memory: bool = False,
        detach_memory: bool = True,
        prompt_pos: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Return `(logits,)` for every position, split by vocabulary over the model-parallel ranks."""
        if mems or return_memory or prompt_pos is not None:
            raise MastercopyError("the model has no Transformer-XL memory and no continuous prompts.")
        shape = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(shape[1], device=input_ids.device)
        has_block_positions = position_ids.dim() == 3
        positions = position_ids[:, 0] if has_block_positions else position_ids.expand(shape)
        block_positions = position_ids[:, 1] if has_block_positions else torch.zeros_like(positions)
        mask = torch.as_tensor(0 if attention_mask is None else attention_mask, device=input_ids.device)
        visible = mask != 0 if mask.dim() > 1 else prefix_mask(mask, shape[1])
        embeddings = self.word_embeddings(input_ids.flatten())
        hidden = self.transformer.embed(embeddings, positions.flatten(), block_positions.flatten())
        hidden = self.transformer(hidden, PaddedAttention(attention, shape, visible))
        return (self.word_embeddings.parallel_logits(hidden).unflatten(0, shape),)

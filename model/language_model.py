"""The forward pass that all language models share: embed a batch, run the transformer, return logits or a loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from fp16 import replicas
from mastercopy import MastercopyError
from mastercopy.runtime.device import current_device
from model.backbone import Backbone, ModelOutput
from model.kv_cache import KeyValueCache
from model.tuning.prompt import PromptEncoder
from ops.dispatch import PackedAttention, attention
from ops.output_loss import TiedGradient
from ops.packed_attention import AttentionBackend, PaddedAttention, SequenceInfo, prefix_mask

Positions = tuple[Tensor, Tensor]  # each [tokens]: the positions, and a GLM's block positions


class LanguageModel(Backbone):
    """Token embeddings, a family's transformer and an output layer. Weights must be initialised or loaded later."""

    def input_table(self) -> mpu.VocabParallelEmbedding:
        raise NotImplementedError

    def output_table(self) -> mpu.VocabParallelEmbedding:
        return self.input_table()

    def word_tables(self) -> list[nn.Module]:
        return list(dict.fromkeys([self.input_table(), self.output_table()]))

    def new_cache(self, prompts: Sequence[SequenceInfo], beams: int, max_new_tokens: int) -> KeyValueCache:
        return KeyValueCache(prompts, beams, max_new_tokens, current_device())

    def transform(
        self, words: Tensor, positions: Positions, backend: AttentionBackend, indices: Tensor | None
    ) -> Tensor:
        """Turn word embeddings, [tokens, hidden_size], into the final hidden states at `indices`, or of all tokens."""
        raise NotImplementedError

    def add_prompt(self) -> None:
        if self.config.prompt:
            self.prompt_spell = PromptEncoder(self.config.prompt, self.config.hidden_size)

    def _with_prompt(self, embeddings: Tensor, places: Tensor | None) -> Tensor:
        """Replace word embeddings by the prompt's vectors. `places` is [2, count]: token indices, vector indices."""
        if self.config.prompt is None:
            if places is not None:
                raise MastercopyError("the model has no continuous prompt. Build it with spell_length.")
            return embeddings
        # Run the prompt encoder even if this batch has no prompt, because other ranks wait for its gradients.
        tokens, vectors = embeddings.new_empty(2, 0, dtype=torch.long) if places is None else places
        return embeddings.index_copy(0, tokens, self.prompt_spell(vectors).to(embeddings.dtype))

    def forward(self, batch: PackedBatch, cache: KeyValueCache | None = None) -> ModelOutput:
        table = self.output_table()
        has_loss = self.config.num_classes is None and batch.label_ids is None and batch.targets is not None
        tie = TiedGradient() if has_loss and table is self.input_table() else None
        # Embed the text and the labels in one look-up, as each look-up allocates a table-sized gradient.
        ids = batch.tokens if batch.label_ids is None else torch.cat([batch.tokens, batch.label_ids])
        embeddings, label_embeddings = self.input_table()(ids, tie).tensor_split([len(batch.tokens)])
        embeddings = self._with_prompt(embeddings, batch.prompt_places)
        backend = cache or PackedAttention(batch.sequences)
        hidden = self.transform(embeddings, (batch.positions, batch.block_positions), backend, batch.scored)
        if self.config.num_classes is not None:
            return ModelOutput(logits=self.classify(hidden))
        if batch.label_ids is not None:
            assert table is self.input_table()  # only a GLM's cloze has `label_ids`
            return ModelOutput(logits=hidden.float() @ label_embeddings.float().T)
        if batch.targets is None:
            return ModelOutput(logits=table.logits(hidden))
        settings = batch.label_smoothing, batch.sums_losses, self.options.compiled
        loss = table.cross_entropy(hidden, batch.targets, *settings, tie)
        return ModelOutput(loss=loss) if batch.sums_losses else ModelOutput(log_probs=-loss)


class PaddedModel(LanguageModel):
    """A language model with the 2021 call signature, which takes padded tensors."""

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
        if mems or return_memory:
            raise MastercopyError("the model has no Transformer-XL memory.")
        replicas.share_in_backward(self.parameters())
        shape = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(shape[1], device=input_ids.device)
        has_block_positions = position_ids.dim() == 3
        positions = position_ids[:, 0] if has_block_positions else position_ids.expand(shape)
        block_positions = position_ids[:, 1] if has_block_positions else torch.zeros_like(positions)
        mask = torch.as_tensor(0 if attention_mask is None else attention_mask, device=input_ids.device)
        visible = mask != 0 if mask.dim() > 1 else prefix_mask(mask, shape[1])
        places = None if prompt_pos is None else self._places(prompt_pos, shape)
        embeddings = self._with_prompt(self.input_table()(input_ids.flatten()), places)
        backend = PaddedAttention(attention, shape, visible)
        hidden = self.transform(embeddings, (positions.flatten(), block_positions.flatten()), backend, None)
        return (self.output_table().parallel_logits(hidden).unflatten(0, shape),)

    def _places(self, prompt_pos: Tensor, shape: torch.Size) -> Tensor:
        """Convert per-row prompt positions to [2, count]: flattened token indices, and prompt vector indices."""
        rows, length = shape
        by_row = prompt_pos.flatten(0, -2)  # `prompt_pos` may be [batch, choices, vectors]
        if self.config.prompt and by_row.shape != (rows, self.config.prompt.length):
            wanted = [rows, self.config.prompt.length]
            raise MastercopyError(f"prompt_pos is {list(prompt_pos.shape)}, and must be {wanted}: rows and vectors.")
        tokens = by_row + length * torch.arange(rows, device=by_row.device).unsqueeze(1)
        vectors = torch.arange(by_row.shape[1], device=by_row.device).repeat(rows)
        return torch.stack([tokens.flatten(), vectors])

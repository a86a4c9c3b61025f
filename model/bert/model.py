"""BERT and RoBERTa from Transformers, run on packed batches."""

from typing import Any

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from mastercopy import MastercopyError
from model.backbone import Backbone, ModelConfig, ModelOutput, RunOptions
from ops.dispatch import PackedAttention
from ops.override import KernelOverride


class BertClassifier(Backbone):
    """Transformers' encoder under our classifier head. It reads a batch's `block_positions` as token types."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options)
        try:
            import transformers
            from transformers.initialization import no_init_weights
        except ImportError as error:
            raise MastercopyError("--pretrained-bert needs Transformers. Install the 'hf' extra.") from error
        transformers.AttentionInterface.register("mastercopy", _packed_attention)
        settings = {**config.family_config.json, "use_cache": False}
        settings["hidden_dropout_prob"] = options.hidden_dropout
        settings["attention_probs_dropout_prob"] = options.attention_dropout
        bert_config = transformers.AutoConfig.for_model(**settings)
        with no_init_weights():  # the weights are always loaded, and ZeRO-3 has already partitioned them
            self.bert = transformers.AutoModel.from_config(
                bert_config, add_pooling_layer=False, attn_implementation="mastercopy", dtype=torch.get_default_dtype()
            )
        if options.layers_per_checkpoint:
            self.bert._set_gradient_checkpointing(True, mpu.checkpoint)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.bert.encoder.layer)

    def forward(self, batch: PackedBatch) -> ModelOutput:
        settings = self.bert.config
        first_position = settings.pad_token_id + 1 if settings.model_type == "roberta" else 0
        with KernelOverride(draws_masks=True):
            hidden = self.bert(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None] + first_position,
                token_type_ids=batch.block_positions[None].clamp(max=settings.type_vocab_size - 1),
                backend=PackedAttention(batch.sequences),
            ).last_hidden_state
        return ModelOutput(logits=self.classify(hidden[0].index_select(0, batch.scored)))


def _packed_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **more: Any) -> tuple[Tensor, None]:
    """Compute attention for Transformers, which sees the whole batch as one long sequence."""
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    return more["backend"].attend(q, k, v, more["dropout"], more["scaling"])[None], None

"""BERT and RoBERTa through Transformers, under our classifier head."""

from typing import Any

import torch
from torch import Tensor, nn

import mpu
from data_utils.batching import PackedBatch
from fp16.module import OurArithmetic
from mastercopy.errors import MastercopyError
from model.classifier import Backbone
from model.config import ModelConfig, RunOptions
from model.visibility import Visibility, visibility_of


class EncoderClassifier(Backbone):
    """Reads `block_positions` as the number of the text that a token belongs to."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options)
        try:
            import transformers
            from transformers.initialization import no_init_weights
        except ImportError as error:
            raise MastercopyError("--pretrained-bert needs Transformers. Install the 'hf' extra.") from error
        transformers.AttentionInterface.register("mastercopy", _packed_attention)
        dropouts = {
            "hidden_dropout_prob": options.hidden_dropout,
            "attention_probs_dropout_prob": options.attention_dropout,
        }
        described = transformers.AutoConfig.for_model(**{**(config.encoder or {}), **dropouts, "use_cache": False})
        with no_init_weights():  # they are always loaded, and under ZeRO-3 already partitioned by then
            self.bert = transformers.AutoModel.from_config(
                described, add_pooling_layer=False, attn_implementation="mastercopy", dtype=torch.get_default_dtype()
            )
        if options.layers_per_checkpoint:
            self.bert._set_gradient_checkpointing(True, mpu.checkpoint)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.bert.encoder.layer)

    def forward(self, batch: PackedBatch) -> Tensor:
        settings = self.bert.config
        first_position = settings.pad_token_id + 1 if settings.model_type == "roberta" else 0
        with OurArithmetic():
            hidden = self.bert(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None] + first_position,
                token_type_ids=batch.block_positions[None].clamp(max=settings.type_vocab_size - 1),
                visibility=visibility_of(batch.sequences, batch.tokens.device),
            ).last_hidden_state
        return self.classify(hidden[0, batch.scored])


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    visibility: Visibility,
    dropout: float,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Transformers sees the batch as one long row, and leaves its borders to us."""
    qkv = torch.stack([part[0].transpose(0, 1) for part in (query, key, value)], 1)
    return visibility.attend(qkv, dropout, scaling)[None], None

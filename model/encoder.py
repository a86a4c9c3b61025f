"""BERT and RoBERTa through Transformers, under our classifier head."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import mpu
from data_utils.batching import PackedBatch
from fp16.module import OurArithmetic
from mastercopy.errors import MastercopyError
from model.classifier import Backbone
from model.config import ModelConfig, RunOptions


class EncoderClassifier(Backbone):
    """Reads `block_positions` as the number of the text that a token belongs to."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options)
        try:
            import transformers
        except ImportError as error:
            raise MastercopyError("--pretrained-bert needs Transformers. Install the 'hf' extra.") from error
        dropouts = {
            "hidden_dropout_prob": options.hidden_dropout,
            "attention_probs_dropout_prob": options.attention_dropout,
        }
        described = transformers.AutoConfig.for_model(**{**(config.encoder or {}), **dropouts, "use_cache": False})
        self.bert = transformers.AutoModel.from_config(described, add_pooling_layer=False, dtype=torch.float32)
        if options.layers_per_checkpoint:
            recompute = partial(mpu.checkpoint, context=OurArithmetic)
            self.bert._set_gradient_checkpointing(True, recompute)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.bert.encoder.layer)

    def forward(self, batch: PackedBatch) -> Tensor:
        lengths = [extent.length for extent in batch.extents]

        def padded(values: Tensor, filler: int = 0) -> Tensor:
            return pad_sequence(list(values.split(lengths)), batch_first=True, padding_value=filler)

        real = padded(torch.ones_like(batch.tokens))
        with OurArithmetic():
            hidden = self.bert(
                input_ids=padded(batch.tokens, self.bert.config.pad_token_id),
                attention_mask=real,
                token_type_ids=padded(batch.block_positions.clamp(max=self.bert.config.type_vocab_size - 1)),
            ).last_hidden_state
        return self.classify(hidden[real.bool()][batch.scored])

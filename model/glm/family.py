"""The family of GPT-2 and GLM."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

import mpu
from data_utils.batching import Ids, PackedBatch, Sample
from data_utils.infilling import infilling_sample
from data_utils.tokenizer import Tokenizer
from model.backbone import ModelConfig, RunOptions
from model.family import INIT_STD, RUN_FLAGS, Family, transformer_flops
from model.glm.huggingface import GPT2Reader, write_gpt2
from model.glm.model import GLM, GLMModel
from mpu.layers import Embedding, Linear

_BLOCK_POSITIONS = "transformer.block_position_embeddings.weight"


class GLMFamily(Family):
    name = "GPT-2 or GLM"
    own_flags = RUN_FLAGS
    can_fill_blanks = True
    matrix_layers = (mpu.ColumnParallelLinear, mpu.RowParallelLinear, mpu.VocabParallelEmbedding, Embedding, Linear)
    norm_layers = (mpu.LayerNorm,)
    position_tables = ("transformer.position_embeddings.weight", _BLOCK_POSITIONS)
    word_tables = ("word_embeddings.weight",)
    huggingface_reader = GPT2Reader
    write_huggingface = staticmethod(write_gpt2)

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> GLM:
        return GLMModel(config, options) if padded else GLM(config, options)

    def init_std(self, layer: nn.Module, config: ModelConfig) -> float:
        feeds_residual = isinstance(layer, mpu.RowParallelLinear)
        return INIT_STD / (2 * config.num_layers) ** 0.5 if feeds_residual else INIT_STD

    def added_as_zeros(self, recorded: Mapping[str, Any]) -> Sequence[str]:
        return [_BLOCK_POSITIONS] if recorded.get("block_lm") is False else []  # a GPT-2 that becomes a GLM

    def training_flops(self, config: ModelConfig, batch: PackedBatch) -> float:
        return transformer_flops(config, batch, 4 * config.hidden_size, last_block_tokens=len(batch.scored))

    def classifier_overhead(self, tokenizer: Tokenizer) -> int:
        return 4 if tokenizer.spec.block_lm else 2

    def classifier_sample(self, first: Ids, second: Ids, tokenizer: Tokenizer, pool_token: str) -> Sample:
        if not tokenizer.spec.block_lm:  # only the last token sees all the others
            tokens = [*first, tokenizer["eos"], *second, tokenizer["eos"]]
            return replace(Sample.bidirectional(tokens, len(tokens) - 1), sep=0)
        part_a = [tokenizer["ENC"], *first, *([tokenizer["sep"], *second] if len(second) else []), tokenizer["eos"]]
        if pool_token == "start":
            return infilling_sample(part_a, [(0, [])], tokenizer)
        return Sample.bidirectional(part_a, 0 if pool_token == "cls" else len(part_a) - 1)

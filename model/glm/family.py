"""The family of GPT-2 and GLM."""

from collections.abc import Mapping, Sequence
from typing import Any

import mpu
from data_utils.tokenizer import Tokenizer
from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source
from model.backbone import ModelConfig, RunOptions
from model.export.folder import CardText, Export
from model.family import RUN_FLAGS, BlockSizes, Family
from model.framing import Framing
from model.glm.framing import GLMFraming
from model.glm.glm_files import glm_name, write_glm
from model.glm.gpt2_files import GPT2_NAMES, gpt2_name, write_gpt2
from model.glm.model import GLM, GLMModel
from mpu.layers import Embedding, Linear

_BLOCK_POSITIONS = "transformer.block_position_embeddings.weight"


class GLMFamily(Family):
    name = "GPT-2 or GLM"
    flag_value = "gpt2"
    own_flags = (*RUN_FLAGS, "position_init")
    can_fill_blanks = True
    matrix_layers = (mpu.ColumnParallelLinear, mpu.RowParallelLinear, mpu.VocabParallelEmbedding, Embedding, Linear)
    norm_layers = (mpu.LayerNorm,)
    position_tables = ("transformer.position_embeddings.weight", _BLOCK_POSITIONS)

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> GLM:
        return GLMModel(config, options) if padded else GLM(config, options)

    def lora_layers(self, config: ModelConfig) -> Mapping[str, str]:
        return {ours: theirs for theirs, ours in GPT2_NAMES.items() if theirs.startswith(("attn.", "mlp."))}

    def word_tables(self, config: ModelConfig) -> Sequence[str]:
        return ["word_embeddings.weight"]

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return GLMFraming(tokenizer) if tokenizer.spec.block_lm else Framing(tokenizer)

    def card_text(self, export: Export) -> CardText:
        if not export.shape.get("block_lm"):
            return super().card_text(export)
        notes = ["For each mask, `generate` writes `<|startofpiece|>`, the text that fills it, and `<|endofpiece|>`."]
        if export.tokenizer and export.tokenizer.spec.task_mask:
            notes.append("A text that ends in `[gMASK]` is continued.")
        return CardText("GLM", "The river [MASK] in the night.", notes, has_own_code=True)

    def write_huggingface(self, export: Export) -> None:
        if "num_attention_heads" not in export.shape:
            problem = f"{export.source.location} records no head count"
            raise CheckpointError(f"{problem}. Convert it with `mastercopy import` first.")
        (write_glm if export.shape.get("block_lm") else write_gpt2)(export)

    def huggingface_name(self, ours: str, source: Source) -> str:
        return glm_name(ours) if source.record["model"].get("block_lm") else gpt2_name(ours, source)

    def adapter_settings(self, source: Source) -> dict[str, Any]:
        if source.record["model"].get("block_lm"):
            return {"task_type": None, "fan_in_fan_out": False}
        return super().adapter_settings(source) | {"fan_in_fan_out": True}

    def added_as_zeros(self, recorded: Mapping[str, Any]) -> Sequence[str]:
        return [_BLOCK_POSITIONS] if recorded.get("block_lm") is False else []  # a GPT-2 that becomes a GLM

    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        return BlockSizes.plain(config.hidden_size, 4 * config.hidden_size)

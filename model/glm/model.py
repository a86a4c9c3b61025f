"""The GPT-2 and GLM model: word embeddings, the transformer, and an output layer tied to the embeddings."""

from torch import Tensor, nn

import mpu
from model.backbone import ModelConfig, RunOptions
from model.glm.transformer import Transformer
from model.language_model import LanguageModel, PaddedModel, Positions
from ops.packed_attention import AttentionBackend


class GLM(LanguageModel):
    """A GPT-2 or GLM that takes packed batches. mastercopy's own commands train this class."""

    def __init__(self, config: ModelConfig, options: RunOptions | None = None) -> None:
        super().__init__(config, options or RunOptions())
        self.word_embeddings = mpu.VocabParallelEmbedding(config.vocab_size, config.hidden_size, init_method=None)
        self.transformer = Transformer(config, self.options)
        self.add_prompt()
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.layers)

    def input_table(self) -> mpu.VocabParallelEmbedding:
        return self.word_embeddings

    def transform(
        self, words: Tensor, positions: Positions, backend: AttentionBackend, indices: Tensor | None
    ) -> Tensor:
        return self.transformer(self.transformer.embed(words, *positions), backend, indices)


class GLMModel(PaddedModel, GLM):
    """A GPT-2 or GLM with the 2021 call signature, which takes padded tensors."""

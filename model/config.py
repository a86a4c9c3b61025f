"""A model's shape, and the options of one run of it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelConfig:
    """The model's shape: everything that decides its tensors and their meaning. A checkpoint records it."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    max_position_embeddings: int
    vocab_size: int
    block_lm: bool  # whether it fills blanks, as a GLM
    num_classes: int | None = None  # outputs of the classifier head, if there is one
    encoder: dict[str, Any] | None = None  # the Transformers configuration of a BERT or RoBERTa


@dataclass(frozen=True)
class RunOptions:
    """Settings that may change from one run of a model to the next."""

    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    output_dropout: float = 0.0
    attention_scale: float = 1.0
    layers_per_checkpoint: int = 0  # 0 keeps all activations
    compiled: bool = False

"""The classifier head, which any backbone can carry."""

from typing import Any

from torch import Tensor, nn

from fp16.dropout import dropout
from model.config import ModelConfig, RunOptions
from mpu.layers import Linear


class Backbone(nn.Module):
    """The head's layers sit beside the backbone's, so that the backbone's names are the same with and without it."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.config, self.options = config, options
        self.tokenizer: Any = None  # saved with the model
        self.pretrained_names: set[str] = set()  # what a checkpoint applied on top may lack

    def add_head(self) -> None:
        if self.config.num_classes is not None:
            self.pool_layer = Linear(self.config.hidden_size, self.config.hidden_size)
            self.multichoice_head = Linear(self.config.hidden_size, self.config.num_classes)

    def classify(self, hidden: Tensor) -> Tensor:
        pooled = dropout(self.pool_layer(hidden).tanh(), self.options.output_dropout, self.training)
        return self.multichoice_head(pooled)

    def blocks(self) -> list[nn.Module]:
        """The transformer's layers, first to last."""
        raise NotImplementedError

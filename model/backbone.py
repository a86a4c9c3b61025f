"""What the models of all families share: their result, and the classifier head."""

from typing import NamedTuple

from torch import Tensor, nn

import kernels
from data_utils.tokenizer import Tokenizer
from model.config import ModelConfig, RunOptions
from mpu.layers import Linear


class ModelOutput(NamedTuple):
    """A model's result, with a row for each scored token of the batch. One of the two fields is set."""

    logits: Tensor | None = None  # over the head's classes, the batch's label tokens or the whole vocabulary
    log_probs: Tensor | None = None  # of the batch's targets


class Backbone(nn.Module):
    """The base of every family's model. Its `forward` takes a `PackedBatch` and returns a `ModelOutput`.

    The head's layers sit beside the others, so that those have the same names with and without it.
    """

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__()
        self.config = config
        self.options = options
        self.tokenizer: Tokenizer | None = None  # saved with the model
        self.pretrained_names: set[str] = set()  # tensors already loaded, which a second checkpoint may lack

    def add_head(self) -> None:
        """Add the classifier head, if the config asks for one."""
        if self.config.num_classes is not None:
            self.pool_layer = Linear(self.config.hidden_size, self.config.hidden_size)
            self.multichoice_head = Linear(self.config.hidden_size, self.config.num_classes)

    def classify(self, hidden: Tensor) -> Tensor:
        """Return the head's logits for each row of hidden states."""
        pooled = kernels.dropout(self.pool_layer(hidden).tanh(), self.options.output_dropout, self.training)
        return self.multichoice_head(pooled)

    def blocks(self) -> list[nn.Module]:
        """Return the transformer blocks, first to last."""
        raise NotImplementedError

"""A head on a left-to-right model, for inference. This file came with mastercopy's export, under Apache-2.0."""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class ClassifierConfig(PretrainedConfig):
    """`body` holds the config of the model under the head, such as a GPT-2 or a Llama."""

    model_type = "mastercopy_classifier"


class LeftToRightForSequenceClassification(PreTrainedModel):
    """The head reads the last token, which alone sees all the others. Padding may be on either side."""

    config_class = ClassifierConfig
    base_model_prefix = "model"

    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(AutoConfig.for_model(**config.body | {"use_cache": False}))
        size = self.model.config.hidden_size
        self.dense = nn.Linear(size, size)
        self.out_proj = nn.Linear(size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> SequenceClassifierOutput:
        present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        counted = present.cumsum(1)
        hidden = self.model(input_ids, attention_mask=present, position_ids=(counted - 1).clamp(min=0))
        last = hidden.last_hidden_state[torch.arange(len(input_ids)), counted.argmax(1)]
        return SequenceClassifierOutput(logits=self.out_proj(self.dense(last).tanh()))

"""A classifier on a causal language model, for inference. Exported by mastercopy, under Apache-2.0."""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class ClassifierConfig(PretrainedConfig):
    """The classifier's config. `body` holds the underlying language model's config, such as GPT-2's or Llama's."""

    model_type = "mastercopy_classifier"


class LeftToRightForSequenceClassification(PreTrainedModel):
    """Classifies a text from its last token, the only one that sees all the others. Padding may be on either side."""

    config_class = ClassifierConfig
    base_model_prefix = "model"
    _keys_to_ignore_on_load_unexpected = [r"^(?!model\.|dense\.|out_proj\.)"]  # the language model's output layer

    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__(config)
        self.model = AutoModel.from_config(AutoConfig.for_model(**config.body | {"use_cache": False}))
        size = self.model.config.get_text_config().hidden_size
        self.dense = nn.Linear(size, size)
        self.out_proj = nn.Linear(size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> SequenceClassifierOutput:
        present = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        order = present.argsort(dim=1, descending=True, stable=True)  # moves the padding to the right
        hidden = self.model(input_ids.gather(1, order), attention_mask=present.gather(1, order))
        last = hidden.last_hidden_state[torch.arange(len(input_ids)), present.sum(1) - 1]
        return SequenceClassifierOutput(logits=self.out_proj(self.dense(last).tanh()))

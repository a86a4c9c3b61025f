"""The BERT and RoBERTa family: runs Transformers' model on packed batches, and reads and writes its files."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from data_utils.batching import Ids, PackedBatch, Sample, ids
from data_utils.tokenizer import Tokenizer
from data_utils.vocabularies import BERT, BPE
from mastercopy import CheckpointError, MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.exports.tensors import write_tensors
from model.backbone import Backbone, ModelConfig, ModelOutput, RunOptions
from model.export.folder import Export, head_name
from model.export.tokenizer import Template
from model.family import BlockSizes, Family, HuggingFaceModel
from model.framing import Framing
from mpu.layers import Linear
from ops.dispatch import PackedAttention
from ops.override import KernelOverride

_LINEAR_LAYERS = (
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
)
_HEAD_NAMES = {
    "bert": {"pool_layer": "bert.pooler.dense", "multichoice_head": "classifier"},
    "roberta": {"pool_layer": "classifier.dense", "multichoice_head": "classifier.out_proj"},
}
_OF_AN_EARLIER_HEAD = ("num_labels", "_num_labels", "problem_type", "finetuning_task", "function_to_apply")


class BertClassifier(Backbone):
    """A Transformers encoder with a classifier head. The batch's `block_positions` serve as token type ids."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options)
        try:
            import transformers
            from transformers.initialization import no_init_weights
        except ImportError as error:
            raise MastercopyError("--pretrained-bert needs Transformers. Install the 'hf' extra.") from error
        transformers.AttentionInterface.register("mastercopy", _packed_attention)
        settings = {**config.family_config.json, "use_cache": False}
        settings["hidden_dropout_prob"] = options.hidden_dropout
        settings["attention_probs_dropout_prob"] = options.attention_dropout
        bert_config = transformers.AutoConfig.for_model(**settings)
        with no_init_weights():  # pretrained weights are always loaded later, and ZeRO-3 has already sharded these
            self.bert = transformers.AutoModel.from_config(
                bert_config, add_pooling_layer=False, attn_implementation="mastercopy", dtype=torch.get_default_dtype()
            )
        if options.layers_per_checkpoint:
            self.bert._set_gradient_checkpointing(True, mpu.checkpoint)
        self.add_head()

    def blocks(self) -> list[nn.Module]:
        return list(self.bert.encoder.layer)

    def forward(self, batch: PackedBatch) -> ModelOutput:
        settings = self.bert.config
        first_position = settings.pad_token_id + 1 if settings.model_type == "roberta" else 0
        with KernelOverride(draws_masks=True):
            hidden = self.bert(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None] + first_position,
                token_type_ids=batch.block_positions[None].clamp(max=settings.type_vocab_size - 1),
                backend=PackedAttention(batch.sequences),
            ).last_hidden_state
        return ModelOutput(logits=self.classify(hidden[0].index_select(0, batch.scored)))


def _packed_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, **more: Any) -> tuple[Tensor, None]:
    """Compute attention for Transformers, which sees the whole batch as one long sequence."""
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    return more["backend"].attend(q, k, v, more["dropout"], more["scaling"])[None], None


class BertReader(HuggingFaceModel):
    def our_name(self, theirs: str) -> str | None:
        name = re.sub(r"^(bert|roberta)\.", "", theirs).replace(".gamma", ".weight").replace(".beta", ".bias")
        if name.startswith("pooler.dense."):
            return name.replace("pooler.dense", "pool_layer")
        if name.startswith(("cls.", "lm_head.", "classifier.")) or name.endswith("_ids"):
            return None
        return f"bert.{name}"

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        is_roberta = config["model_type"] == "roberta"
        shape = {name: config[name] for name in ("hidden_size", "num_attention_heads", "vocab_size")}
        shape |= {"num_layers": config["num_hidden_layers"], "block_lm": False, "encoder": config}
        shape["max_position_embeddings"] = config["max_position_embeddings"] - 2 * is_roberta  # RoBERTa counts from 2
        tokenizer = (BPE, "roberta") if is_roberta else (BERT, "bert-base-uncased")
        return {"model": shape, **self.describe_tokenizer(*tokenizer)}


class BertFraming(Framing):
    """Builds BERT and RoBERTa inputs, with token type ids. These models are used only as classifiers."""

    def classifier_sample(self, first: Ids, second: Ids, pool_token: str) -> Sample:
        sep = self.tokenizer["sep"]
        more_seps = [sep] if sep == self.tokenizer["eos"] else []  # RoBERTa has two separators between the texts
        head = [self.tokenizer["ENC"], *first, sep]
        tail = [*more_seps, *second, sep] if len(second) else []
        return replace(Sample.bidirectional(head + tail), block_positions=ids([0] * len(head) + [1] * len(tail)))


class BertFamily(Family):
    name = "BERT or RoBERTa"
    is_encoder = True
    own_flags = ("hidden_dropout", "attention_dropout", "checkpoint_activations")
    matrix_layers = (nn.Linear, nn.Embedding, Linear)
    norm_layers = (nn.LayerNorm,)
    lora_layers = {name: name for name in _LINEAR_LAYERS}
    huggingface_reader = BertReader

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> BertClassifier:
        return BertClassifier(config, options)

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return BertFraming(tokenizer)

    def check_settings(self, args: Settings, config: ModelConfig) -> None:
        if args.model_parallel_size > 1:
            raise MastercopyError(f"a {self.name} cannot be split by --model-parallel-size. Use --zero-stage.")
        if args.compile and args.program:
            raise MastercopyError(f"--compile does not go with a {self.name}. Leave it out.")

    def huggingface_name(self, ours: str, source: Source) -> str:
        model_type = source.record["model"]["encoder"]["model_type"]
        return head_name(ours, _HEAD_NAMES[model_type]) or f"{model_type}.{ours.removeprefix('bert.')}"

    def write_huggingface(self, export: Export) -> None:
        source = export.source
        if not export.labels:
            raise CheckpointError(f"{source.location} has no classifier head. Use --format safetensors.")
        write_tensors(source, {self.huggingface_name(name, source): name for name in source.tensors}, export.folder)
        export.write_tokenizer()
        config = {key: value for key, value in export.shape["encoder"].items() if key not in _OF_AN_EARLIER_HEAD}
        export.write_config(config | {"architectures": [f"{config['model_type'].title()}ForSequenceClassification"]})

    def classifier_template(self, tokenizer: Tokenizer, pool_token: str) -> Template:
        template = super().classifier_template(tokenizer, pool_token)
        return template._replace(has_token_types=not tokenizer.has_robertas_vocabulary, drops_blank_text=True)

    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        return BlockSizes.plain(config.hidden_size, config.family_config.json["intermediate_size"])

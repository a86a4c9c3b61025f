"""Export code that all families share: writing the tokenizer, the config and any `trust_remote_code` files."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import stored_vocabulary
from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.values import dtype_name
from mastercopy.formats.exports.tensors import write_json
from mastercopy.runtime import ranks
from model.export.tokenizer import Template, write_tokenizer

HEAD_NAMES = {"pool_layer": "dense", "multichoice_head": "out_proj"}  # the names in RoBERTa and THUDM's GLMs
# These config.json keys describe the run's starting model, so an export drops them.
_STALE = ("dtype", "torch_dtype", "custom_pipelines", "mastercopy_task")
_REMOTE = Path(__file__).with_name("remote_code")


class CardText(NamedTuple):
    """The family-specific text in an exported model's README."""

    kind: str
    prompt: str = "The river rose"
    notes: Sequence[str] = ()  # sentences on how the model generates
    has_own_code: bool = False  # whether generating needs `trust_remote_code`


@dataclass(frozen=True)
class Export:
    """One export to a Transformers folder: the weights, the destination and the task's input format."""

    source: Source  # the weights, already cast to `dtype`, with no separate adapters or prompt
    folder: Path
    dtype: torch.dtype
    tokenizer: Tokenizer | None
    labels: Sequence[str] = ()  # class names, one per output of the classifier head; empty without a head
    template: Template | None = None  # the special tokens of a classifier's input
    pool_token: str = "cls"
    max_length: int | None = None  # the tokenizer's length limit, if below the model's
    folds_quotes: bool = False

    @property
    def shape(self) -> dict[str, Any]:
        return self.source.record["model"]

    def write_tokenizer(self, template: Template | None = None) -> None:
        """Write the tokenizer's files. `template` applies only if the export has no classifier template."""
        if self.tokenizer is None:
            ranks.warn(f"{self.source.location} records no tokenizer, so none is exported.")
            return
        length = self.max_length or self.shape["max_position_embeddings"]
        write_tokenizer(self.tokenizer, self.folder, length, self.template or template, self.folds_quotes)

    def write_config(self, config: Mapping[str, Any]) -> None:
        added: dict[str, Any] = {"dtype": dtype_name(self.dtype)}
        if self.labels:
            added["id2label"] = dict(enumerate(self.labels))
            added["label2id"] = {label: index for index, label in enumerate(self.labels)}
        write_json(self.folder / "config.json", {**_without_stale(config), **added})

    def write_remote_model(self, config: Mapping[str, Any], module: str, classes: Mapping[str, str]) -> None:
        """Write the code and config of a model that Transformers lacks. List the model's class first in `classes`."""
        shutil.copyfile(_REMOTE / f"{module}.py", self.folder / f"{module}.py")
        auto_map = {auto_class: f"{module}.{name}" for auto_class, name in classes.items()}
        self.write_config({**config, "architectures": [next(iter(classes.values()))], "auto_map": auto_map})

    def write_left_to_right(self, config: Mapping[str, Any]) -> None:
        """Write the tokenizer and config of a causal model that Transformers implements, with any classifier head."""
        self.write_tokenizer()
        tokens: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
        if tokenizer := self.tokenizer:
            tokens = {"bos_token_id": [*tokenizer.start_ids, tokenizer["eos"]][0], "eos_token_id": tokenizer["eos"]}
        if not self.labels:
            self.write_config(tokens | dict(config))
            return
        classes = {"AutoModelForSequenceClassification": "LeftToRightForSequenceClassification"}
        outer = {"model_type": "mastercopy_classifier", "body": tokens | _without_stale(config)}
        self.write_remote_model(outer, "modeling_classifier", classes | {"AutoConfig": "ClassifierConfig"})


def _without_stale(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _STALE}


def head_name(ours: str, theirs: Mapping[str, str] = HEAD_NAMES) -> str | None:
    """Return the exported name of a classifier-head tensor, or None if the tensor is not in the head."""
    layer, _, kind = ours.partition(".")
    return f"{theirs[layer]}.{kind}" if layer in theirs else None


def head_size(source: Source) -> int:
    """Return the number of outputs of a checkpoint's classifier head, or 0 if it has none."""
    bias = source.tensors.get("multichoice_head.bias")
    return bias.shape[0] if bias else 0


def recorded_tokenizer(source: Source) -> Tokenizer | None:
    spec = TokenizerSpec(**source.record["tokenizer"]) if "tokenizer" in source.record else None
    vocabulary = spec and stored_vocabulary(spec.type, source.attachment)
    return Tokenizer(spec, vocabulary) if spec and vocabulary else None

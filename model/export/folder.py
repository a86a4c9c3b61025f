"""Export code that all families share: writing the tokenizer, the config and any `trust_remote_code` files."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data_utils.huggingface_tokenizer import GENERATION
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import stored_vocabulary
from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.values import dtype_name
from mastercopy.formats.exports.tensors import write_json
from mastercopy.runtime import ranks
from mastercopy.runtime.pretrained import without_pointers
from model.export.tokenizer import Template, write_tokenizer

HEAD_NAMES = {"pool_layer": "dense", "multichoice_head": "out_proj"}  # the names in RoBERTa and THUDM's GLMs
# An export with our own code keeps the tokenizer as it was in training: its settings, and a folder of its files.
TOKENIZER_KEY, TOKENIZER_FOLDER = "mastercopy_tokenizer", "training_tokenizer"
# These config.json keys describe the run's starting model, so an export drops them.
_STALE = ("dtype", "torch_dtype", "mastercopy_task", "transformers_version")
_PHI3_SCALING = ("type", "short_factor", "long_factor")  # Transformers 4 refuses a Phi-3 with any other key
# Transformers 4's names for the rotary base, where they are not `rope_theta`: by model type, and then by layer type.
_OLDER_BASES = {
    "olmo3": {},
    "gpt_neox": {"": "rotary_emb_base"},
    "gemma3_text": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"sliding_attention": "rope_local_base_freq"},
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    "modernbert-decoder": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
}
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
    problem_type: str | None = None  # how Transformers is to read the head's outputs, if not by its default
    template: Template | None = None  # the special tokens of a classifier's input
    pool_token: str = "cls"
    max_length: int | None = None  # the tokenizer's length limit, if below the model's
    folds_quotes: bool = False
    decodes_plainly: bool = False  # whether the task's scores come from decoding without the model's own settings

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

    def write_config(self, config: Mapping[str, Any], **added: Any) -> None:
        added["dtype"] = dtype_name(self.dtype)
        if self.labels:
            added["id2label"] = dict(enumerate(self.labels))
            added["label2id"] = {label: index for index, label in enumerate(self.labels)}
        if self.problem_type:
            added["problem_type"] = self.problem_type
        write_json(self.folder / "config.json", _portable(config) | added)

    def write_remote_model(self, config: Mapping[str, Any], module: str, classes: Mapping[str, str]) -> None:
        """Write the code and config of a model that Transformers lacks. List the model's class first in `classes`."""
        shutil.copyfile(_REMOTE / f"{module}.py", self.folder / f"{module}.py")
        auto_map = {auto_class: f"{module}.{name}" for auto_class, name in classes.items()}
        added: dict[str, Any] = {"architectures": [next(iter(classes.values()))], "auto_map": auto_map}
        if self.tokenizer:
            added[TOKENIZER_KEY] = self.tokenizer.record() | {"vocabulary": None}
            for name, data in self.tokenizer.files().items():
                (self.folder / TOKENIZER_FOLDER).mkdir(exist_ok=True)
                (self.folder / TOKENIZER_FOLDER / name).write_bytes(data)
        self.write_config(config, **added)

    def write_generation_config(self, ends: Sequence[int], **more: Any) -> None:
        """Write the settings of `generate`. It stops at `ends`."""
        assert self.tokenizer is not None
        own = self.tokenizer.own_vocabulary
        settings = without_pointers(own.json(GENERATION)) if own else {}
        if self.decodes_plainly:
            settings = {key: value for key, value in settings.items() if key in ("bos_token_id", "pad_token_id")}
            settings["do_sample"] = False  # a pipeline would otherwise sample
        settings.pop("_from_model_config", None)  # with it, config.json would override this file
        settings["eos_token_id"] = list(ends) if ends[1:] else ends[0]
        banned = [*self.tokenizer.never_generated, *range(self.tokenizer.min_vocab_size, self.shape["vocab_size"])]
        if banned and (self.decodes_plainly or self.shape["block_lm"]):
            settings["suppress_tokens"] = banned
        write_json(self.folder / GENERATION, settings | more)

    def write_left_to_right(self, config: Mapping[str, Any]) -> None:
        """Write the tokenizer and config of a causal model that Transformers implements, with any classifier head."""
        self.write_tokenizer()
        config = {"bos_token_id": None, "eos_token_id": None, **config}
        if tokenizer := self.tokenizer:
            ends = tokenizer.end_ids
            config["bos_token_id"] = [*tokenizer.start_ids, config["bos_token_id"] or tokenizer["eos"]][0]
            config["eos_token_id"] = ends if ends[1:] else ends[0]
        if self.labels:
            classes = {"AutoModelForSequenceClassification": "LeftToRightForSequenceClassification"}
            outer = {"model_type": "mastercopy_classifier", "body": _portable(config)}
            self.write_remote_model(outer, "modeling_classifier", classes | {"AutoConfig": "ClassifierConfig"})
            return
        self.write_config(config)
        if tokenizer:
            self.write_generation_config(tokenizer.end_ids)


def _portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json that points to nothing, and whose rotary settings older readers find too."""
    kept = {key: value for key, value in without_pointers(config).items() if key not in _STALE}
    if text := kept.get("text_config"):
        kept["text_config"] = _portable(text)
    return kept | _older_rope(kept)


def _older_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Restate `rope_parameters` under the keys that Transformers 4, vLLM and llama.cpp's converter read."""
    rope = config.get("rope_parameters")
    if not rope or config.get("rope_scaling"):  # the second takes precedence, in every version
        return {}
    by_layer = rope if all(isinstance(each, dict | None) for each in rope.values()) else {"": rope}
    if "" not in by_layer and config["model_type"] not in _OLDER_BASES:  # it came after Transformers 4
        return {}
    names = {"": "rope_theta", "full_attention": "rope_theta"} | _OLDER_BASES.get(config["model_type"], {})
    older = {
        names[kind]: each["rope_theta"]
        for kind, each in by_layer.items()
        if kind in names and "rope_theta" in (each or {})
    }
    main = by_layer.get("") or by_layer.get("full_attention") or {}
    if share := main.get("partial_rotary_factor"):
        older["rotary_pct" if config["model_type"] == "gpt_neox" else "partial_rotary_factor"] = share
    if main.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in main.items() if key != "rope_theta"}
        older["rope_scaling"]["type"] = main["rope_type"]
        if config["model_type"] == "phi3" and main.keys().isdisjoint(("factor", "attention_factor")):
            older["rope_scaling"] = {key: older["rope_scaling"][key] for key in _PHI3_SCALING}
    return older


def head_name(ours: str, theirs: Mapping[str, str] = HEAD_NAMES) -> str | None:
    """Return the exported name of a classifier-head tensor, or None if the tensor is not in the head."""
    layer, _, kind = ours.partition(".")
    return f"{theirs[layer]}.{kind}" if layer in theirs else None


def head_size(source: Source) -> int:
    """Return the number of outputs of a checkpoint's classifier head, or 0 if it has none."""
    weight = source.tensors.get("multichoice_head.weight")
    return weight.shape[0] if weight else 0


def recorded_tokenizer(source: Source) -> Tokenizer | None:
    spec = TokenizerSpec(**source.record["tokenizer"]) if "tokenizer" in source.record else None
    vocabulary = spec and stored_vocabulary(spec.type, source.attachment)
    return Tokenizer(spec, vocabulary) if spec and vocabulary else None

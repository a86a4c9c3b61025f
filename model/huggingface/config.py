"""The config of a model that runs on Transformers' modules, and building those modules from it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mastercopy import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.runtime.pretrained import as_json, blaming, quiet_transformers, without_pointers
from model.backbone import ModelConfig, TransformersConfig

TRAITS_KEY = "mastercopy"  # where a recorded config.json holds the `Traits`
CAUSAL, MASKED, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSequenceClassification"
# These keys describe the head or the task that a folder was saved with.
_OF_AN_EARLIER_HEAD = ("num_labels", "_num_labels", "id2label", "label2id", "problem_type", "finetuning_task")
_STALE = (*_OF_AN_EARLIER_HEAD, "function_to_apply", "dtype", "torch_dtype", "mastercopy_task", TRAITS_KEY)
_BERT_LAYERS = (
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("intermediate.dense", "output.dense"),
)


@dataclass(frozen=True)
class Traits:
    """What was found out about a model by running it, when its folder was opened. A checkpoint records it."""

    is_encoder: bool
    blocks: str  # the path of the list of blocks, from the base model
    linear_layers: tuple[str, ...]  # the linear layers that a block calls
    transposed_layers: tuple[str, ...] = ()  # those of them that are Transformers' Conv1D
    unused: tuple[str, ...] = ()  # the parameters that a text's output does not depend on, such as a vision tower's
    first_position: int = 0  # RoBERTa counts positions from its padding id on
    packs: bool = False  # whether it gives the same outputs for samples that are packed, and not padded
    attention_calls: int | None = None  # in a packed classifier's forward pass, if `ScoredRowsOnly` suits it
    pads: bool = True  # whether padding leaves a sample's outputs as they are; if not, each sample runs alone
    caches: bool = False  # whether it gives the same outputs with Transformers' cache

    @staticmethod
    def recorded(config: Mapping[str, Any]) -> "Traits | None":
        """Return the traits in a recorded config.json, or None if it is that of one of our own models."""
        if found := config.get(TRAITS_KEY):
            values: dict[str, Any] = {
                key: tuple(each) if isinstance(each, list) else each for key, each in found.items()
            }
            return Traits(**values)
        if config.get("model_type") in ("bert", "roberta"):  # release 0.1.0 had only these two, and recorded none
            first = config.get("pad_token_id", 1) + 1 if config["model_type"] == "roberta" else 0
            return Traits(True, "encoder.layer", _BERT_LAYERS, first_position=first, packs=True)
        return None


class StockConfig(TransformersConfig):
    states_head_size = True

    @property
    def traits(self) -> Traits:
        traits = Traits.recorded(self.json)
        assert traits is not None
        return traits

    @property
    def text(self) -> dict[str, Any]:
        """The settings of the text model, which a multimodal config holds apart."""
        return self.json.get("text_config") or self.json

    @property
    def layer_drop_key(self) -> str | None:
        """The setting that makes training skip blocks at random, if one does."""
        return next(filter(self.text.get, ("layerdrop", "decoder_layerdrop")), None)


def stock_config(config: ModelConfig) -> StockConfig:
    assert isinstance(config.family_config, StockConfig)
    return config.family_config


def plain_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json with only what describes the model's body."""
    return {key: value for key, value in without_pointers(config).items() if key not in _STALE}


def resolved_config(written: Mapping[str, Any], location: str) -> dict[str, Any]:
    """Return a folder's config.json as Transformers reads it, with every default filled in."""
    model_type = written["model_type"]
    if written.get("quantization_config"):
        raise CheckpointError(f"{location} has a quantization_config. Give the model that it was quantised from.")
    with blaming(f"Transformers cannot read the config.json of {location}") as transformers:
        if model_type not in transformers.CONFIG_MAPPING:
            problem = (
                f"{location} has model_type = {model_type!r:.60}, which Transformers {transformers.__version__} lacks"
            )
            remedy = "The code that its auto_map names is never run" if "auto_map" in written else "Upgrade that"
            raise CheckpointError(f"{problem}. {remedy}.")
        if "AutoModel" in str(written.get("auto_map")):
            ranks.log(f"Notice: {location} is read as a {model_type}. The code that its auto_map names is never run.")
        return plain_json(as_json(config_object(written)))


def config_object(config: Mapping[str, Any], **text_settings: Any) -> Any:
    """Return Transformers' config for a config.json, with some settings of its text model changed."""
    with quiet_transformers() as transformers:
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
        result = kind.from_dict(kind._decode_special_floats(copy.deepcopy(plain_json(config))))
        for key, value in text_settings.items():
            setattr(result.get_text_config(), key, value)
        return result


def class_for(auto_class: str, config: Any) -> Any:
    """Return the model class that one of Transformers' auto classes picks for a config, or None."""
    with quiet_transformers() as transformers:
        return getattr(transformers, auto_class)._model_mapping.get(type(config), None)


def build_network(auto_class: str, config: Any, **settings: Any) -> Any:
    """Build one of Transformers' models on the current device, in the default dtype, without initial values."""
    with quiet_transformers() as transformers:
        from transformers.initialization import no_init_weights

        with no_init_weights():
            network = getattr(transformers, auto_class).from_config(
                config, dtype=torch.get_default_dtype(), trust_remote_code=False, **settings
            )
        network.tie_weights()
        return network


def meta_network(auto_class: str, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build a model that has shapes and no values. Do not call this while an engine is building one."""
    with quiet_transformers() as transformers, torch.device("meta"):
        return getattr(transformers, auto_class).from_config(config, dtype=dtype, trust_remote_code=False)

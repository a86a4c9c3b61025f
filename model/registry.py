"""The model families, keyed by Transformers' `model_type`. To add a family, add a folder and an entry here."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, HuggingFaceFiles
from model.backbone import LoraConfig, ModelConfig, PromptConfig, model_type_of
from model.bert.family import BertFamily
from model.family import Family, read_config
from model.glm.family import GLMFamily
from model.llama.config import TYPES as LLAMA_TYPES
from model.llama.family import LlamaFamily

FAMILIES: dict[str, Family] = dict.fromkeys(("gpt2", "glm"), GLMFamily())
FAMILIES |= dict.fromkeys(("bert", "roberta"), BertFamily())
FAMILIES |= dict.fromkeys(LLAMA_TYPES, LlamaFamily())


def family_of(config: ModelConfig | Mapping[str, Any]) -> Family:
    """Return a model's family, given a `ModelConfig` or its JSON form from a checkpoint."""
    model_type = model_type_of(config)
    if model_type not in FAMILIES:
        raise CheckpointError(f"this release has no model of the type {model_type!r}. Upgrade mastercopy.")
    return FAMILIES[model_type]


def config_from_record(model: Mapping[str, Any]) -> ModelConfig:
    """Rebuild a model's config from what `ModelConfig.record` returned."""
    config = ModelConfig(**{field.name: model[field.name] for field in fields(ModelConfig) if field.name in model})
    own = family_of(model).typed_config(model.get("encoder") or {})
    return replace(config, family_config=own, lora=LoraConfig.recorded(model), prompt=PromptConfig.recorded(model))


def has_known_family(files: HuggingFaceFiles) -> bool:
    return read_config(files).get("model_type") in FAMILIES


def open_huggingface(files: HuggingFaceFiles) -> Source:
    """Open a Hugging Face model as a source of weights, with its tensors renamed to mastercopy's names."""
    config = read_config(files)
    model_type = config.get("model_type")
    known = f"one of {', '.join(FAMILIES)}"
    if model_type is None and files.attachment(ADAPTER_CONFIG):
        remedy = "Give the checkpoint that it was exported from, or merge it into its base with PEFT's merge_and_unload"
        raise CheckpointError(f"{files.location} is a PEFT adapter, and not a whole model. {remedy}.")
    if model_type is None:
        problem = f"{files.location} has no config.json with a model_type, {known}"
        raise CheckpointError(f"{problem}. Give such a model, or a checkpoint's folder.")
    if str(model_type).startswith("mastercopy_"):
        problem = f"{files.location} is an export of ours, for Transformers"
        raise CheckpointError(f"{problem}. Give the checkpoint that it was exported from.")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(f"{files.location} has model_type = {model_type!r:.60}, which is not {known}.")
    return FAMILIES[model_type].huggingface_reader(files, config)

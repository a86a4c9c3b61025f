"""The model families, and which of them reads a Hugging Face folder. To add a family, add a folder and entries here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, HuggingFaceFiles, parse_json, read_json
from mastercopy.runtime.hub import optional_file
from model.backbone import LoraConfig, ModelConfig, PromptConfig, model_type_of, transformers_json
from model.export.reading import OwnExport, without_head
from model.family import Family
from model.glm.family import GLMFamily
from model.glm.glm_files import ExportedGLMReader, GLMReader
from model.glm.gpt2_files import GPT2Reader
from model.huggingface.config import Traits, resolved_config
from model.huggingface.family import CausalFamily, EncoderFamily
from model.huggingface.reader import TransformersReader
from model.llama.config import TYPES as LLAMA_TYPES
from model.llama.family import LlamaFamily, LlamaReader
from model.reader import HuggingFaceModel, NotOurs
from model.tuning.peft_files import WithAdapter, base_of

# Our own models, by Transformers' `model_type`. Any other runs on Transformers' modules.
FAMILIES: dict[str, Family] = dict.fromkeys(("gpt2", "glm"), GLMFamily()) | dict.fromkeys(LLAMA_TYPES, LlamaFamily())
_CAUSAL, _ENCODER = CausalFamily(), EncoderFamily()


def family_of(config: ModelConfig | Mapping[str, Any]) -> Family:
    """Return a model's family, given a `ModelConfig` or its JSON form from a checkpoint."""
    if traits := Traits.recorded(transformers_json(config)):
        return _ENCODER if traits.is_encoder else _CAUSAL
    model_type = model_type_of(config)
    if model_type not in FAMILIES:
        raise CheckpointError(f"this release has no model of the type {model_type!r}. Upgrade mastercopy.")
    return FAMILIES[model_type]


def config_from_record(model: Mapping[str, Any]) -> ModelConfig:
    """Rebuild a model's config from what `ModelConfig.record` returned."""
    config = ModelConfig(**{field.name: model[field.name] for field in fields(ModelConfig) if field.name in model})
    own = family_of(model).typed_config(model.get("encoder") or {})
    return replace(config, family_config=own, lora=LoraConfig.recorded(model), prompt=PromptConfig.recorded(model))


def open_huggingface(files: HuggingFaceFiles, is_split: bool = False) -> Source:
    """Open a Hugging Face model, with any PEFT adapter, as a source whose tensors have mastercopy's names.

    `is_split` says that the model is for tensor parallelism, which only our own models have.
    """
    adapter = None if Path(files.location).is_file() else optional_file(files.pinned, ADAPTER_CONFIG)
    if adapter is None:
        return _open_model(files, is_split)
    settings = read_json(adapter)
    base = _open_model(base_of(files, settings), is_split)
    model = base.record["model"]
    config = config_from_record(model)
    return WithAdapter(base, files, settings, family_of(model), config)


def _open_model(files: HuggingFaceFiles, is_split: bool) -> HuggingFaceModel | OwnExport:
    written = parse_json(files.attachment("config.json") or b"{}", f"the config.json of {files.location}")
    model_type = written.get("model_type")
    if not isinstance(model_type, str):
        problem = f"{files.location} has no config.json with a model_type"
        raise CheckpointError(f"{problem}. Give a model that Transformers loads, or a checkpoint's folder.")
    if model_type == "glm" and "block_position_encoding" in written:  # GLM-4 has the same `model_type`
        return GLMReader(files, written)
    if model_type == "mastercopy_glm":
        return OwnExport(ExportedGLMReader(without_head(files), written), files, written)
    if model_type == "mastercopy_classifier":
        return OwnExport(_open_known(without_head(files), written["body"], is_split), files, written)
    return _open_known(files, written, is_split)


def _open_known(files: HuggingFaceFiles, written: dict[str, Any], is_split: bool) -> HuggingFaceModel:
    """Open a model that Transformers has a class for: as one of our own, if that computes the same."""
    config = resolved_config(written, files.location)
    with suppress(NotOurs):
        if config["model_type"] == "gpt2":
            return GPT2Reader(files, config)
        if config["model_type"] in LLAMA_TYPES:
            return LlamaReader(files, config, is_split)
    return TransformersReader(files, config)

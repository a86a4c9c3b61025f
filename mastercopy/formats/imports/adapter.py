"""Mapping a PEFT adapter's tensor names to those in PEFT's file, and adding that file's tensors to a checkpoint."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mastercopy.checkpoint.source import Completed, Source
from mastercopy.formats.imports import huggingface
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, holds_weights, model_folder

RECORD_KEY = "adapter_tensors"  # key of the checkpoint metadata that maps PEFT's tensor names to shapes
DEFAULT = "default"
# Settings under which a LoRA adapter is more than a product of two factors on each layer.
LORA_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "target_parameters"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")  # other inits alter the base model, depending on rank
# Matches the per-adapter dictionaries of PEFT's layers, such as `lora_A`, and captures the adapter's name.
_BY_ADAPTER = re.compile(
    r"(?:^|\.)(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta|prompt_encoder"
    r"|ia3_l|hada_w\d_[ab]|lokr_w\d(?:_[ab])?|oft_R|vera_lambda_[bd]|ln_tuning_layers)\.(?!(?:weight|bias)$)([^.]+)"
)


def with_peft_file(source: Source) -> Source:
    """Add to `source` the frozen tensors, such as a resized embedding, found only in its Trainer folder's PEFT file."""
    places = (Path(source.location), Path(source.location).parent)
    folder = next((model_folder(place) for place in places if (place / "trainer_state.json").is_file()), None)
    adapters = adapters_in(source.tensors)
    if not (adapters and folder and (folder / ADAPTER_CONFIG).is_file() and holds_weights(folder)):
        return source
    files = huggingface.HuggingFaceFiles(str(folder))
    settings = huggingface.read_json(folder / ADAPTER_CONFIG)

    def saved_names(name: str) -> set[str]:
        return {saved_name(name, adapter, settings) for adapter in adapters}

    known = {saved for name in (*source.tensors, *source.ties) for saved in saved_names(name)}
    added = [name for name, info in files.tensors.items() if name not in known and info.shape != (0,)]
    trained = [name for name in source.tensors if name not in source.frozen and adapters_in([name])]
    if not all(saved_names(name) & files.tensors.keys() for name in trained):
        added = []  # the extra tensors may be derived from trained ones, so they may not be frozen
    completed = Completed(source, files, added)
    completed.record = source.record | {RECORD_KEY: {name: list(info.shape) for name, info in files.tensors.items()}}
    return completed


def adapters_in(names: Iterable[str]) -> set[str]:
    """Return the adapter names that occur in `names`, which are tensor names of an in-memory PEFT model."""
    adapters = set()
    for name in names:
        if found := _BY_ADAPTER.search(name):
            adapters.add(found[1])
        elif DEFAULT in name.split("."):
            adapters.add(DEFAULT)
    return adapters


def belongs_to(name: str, adapter: str) -> bool:
    return adapters_in([name]) == {adapter}


def stores_its_prompt(settings: Mapping[str, Any]) -> bool:
    """Return whether the prompt in an adapter's file is a parameter, rather than the output of a network."""
    kind = settings.get("peft_type")
    return kind == "PROMPT_TUNING" or (kind == "PREFIX_TUNING" and not settings.get("prefix_projection"))


def saved_name(name: str, adapter: str, settings: Mapping[str, Any]) -> str:
    """Convert a tensor's name in the in-memory model to its name in `adapter_model.safetensors`."""
    # Transformers' `add_adapter` (never used for prompts) omits PEFT's name prefix in memory, but saves with it.
    if not name.startswith("base_model.") and "num_virtual_tokens" not in settings:
        name = f"base_model.model.{name}"
    if not belongs_to(name, adapter):
        return name
    if name == f"prompt_encoder.{adapter}.embedding.weight" and stores_its_prompt(settings):
        return "prompt_embeddings"
    if f".modules_to_save.{adapter}." in name:
        return name.replace(f".modules_to_save.{adapter}.", ".")
    if name.endswith(f".lora_magnitude_vector.{adapter}.weight"):
        name = name.removesuffix(".weight")
    return re.sub(rf"\.{re.escape(adapter)}(?=(\.[^.]+)?$)", "", name, count=1)

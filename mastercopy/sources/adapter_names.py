"""PEFT's names for an adapter's tensors, which include the adapter's name in a live model but not in its files."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

DEFAULT = "default"
# The dictionaries in which PEFT's layers keep something for each adapter.
_BY_ADAPTER = re.compile(
    r"(?:^|\.)(?:lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta|prompt_encoder"
    r"|ia3_l|hada_w\d_[ab]|lokr_w\d(?:_[ab])?|oft_R|vera_lambda_[bd]|ln_tuning_layers)\.(?!(?:weight|bias)$)([^.]+)"
)


def adapters_in(names: Iterable[str]) -> set[str]:
    """Return the names of the adapters that these tensors of a live model belong to."""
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
    """Return the name that a live tensor has in `adapter_model.safetensors`."""
    # Transformers' `add_adapter` does not wrap the model, but saves it as if PEFT had. It cannot add prompts.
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

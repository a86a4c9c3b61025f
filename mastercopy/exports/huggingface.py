"""Exporting an imported Transformers model or PEFT adapter back to its own format."""

from pathlib import Path

import torch

from mastercopy.errors import CheckpointError
from mastercopy.exports.adapter import write_adapter
from mastercopy.exports.tensors import dtype_name, write_json, write_tensors
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import ADAPTER_CONFIG, parse_json


def write_with_own_config(source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Write a model or adapter in Hugging Face's format, with the configuration that the source carries."""
    if adapter := source.attachment(ADAPTER_CONFIG):
        write_adapter(source, parse_json(adapter, f"the {ADAPTER_CONFIG} of {source.location}"), folder)
    elif config := source.attachment("config.json"):
        settings = parse_json(config, f"the config.json of {source.location}")
        settings.pop("torch_dtype", None)
        # Transformers restores only the ties that the configuration asks for.
        aliases = source.ties if settings.get("tie_word_embeddings") is False else {}
        write_tensors(source, {name: name for name in source.tensors} | aliases, folder)
        write_json(folder / "config.json", settings | {"dtype": dtype_name(dtype)})
    else:
        raise CheckpointError(
            f"{source.location} does not say which Transformers model it is. Use --format safetensors."
        )

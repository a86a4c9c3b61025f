"""Exporting an imported Transformers model or PEFT adapter back to its own format."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.values import dtype_name
from mastercopy.errors import CheckpointError, MastercopyError, some_of
from mastercopy.formats.exports.tensors import write_json, write_tensors
from mastercopy.formats.imports import adapter as adapters
from mastercopy.formats.imports.adapter import adapters_in, belongs_to, saved_name, stores_its_prompt
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, parse_json, read_json
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import model_file

# Adapter types that PEFT saves unchanged. Other types are exported only if they match a file that PEFT saved.
_PLAIN_TYPES = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "TRAINABLE_TOKENS")
_EMBEDDING = re.compile(
    r".*\.(embed_tokens|lm_head|word_embeddings|wte|embed_in|embed_out|shared)(\.base_layer)?\.weight"
)


def write_with_own_config(source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Write a model or adapter in Hugging Face's format, using the config file stored with `source`."""
    if adapter := source.attachment(ADAPTER_CONFIG):
        settings = parse_json(adapter, f"the {ADAPTER_CONFIG} of {source.location}")
        is_live = adapters_in(source.tensors)
        names = _by_saved_name(source, settings) if is_live else {name: name for name in source.tensors}
        write_tensors(source, names, folder, "adapter_model")
        write_json(folder / ADAPTER_CONFIG, settings)
    elif config := source.attachment("config.json"):
        settings = parse_json(config, f"the config.json of {source.location}")
        settings.pop("torch_dtype", None)
        # Transformers ties weights on loading only if the config says so. Otherwise each alias needs its own copy.
        aliases = source.ties if settings.get("tie_word_embeddings") is False else {}
        write_tensors(source, {name: name for name in source.tensors} | aliases, folder)
        write_json(folder / "config.json", settings | {"dtype": dtype_name(dtype)})
    else:
        raise CheckpointError(f"{source.location} names no Transformers model. Use --format safetensors.")


def _by_saved_name(source: Source, settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each tensor name that the adapter file needs to that tensor's name in `source`."""
    stored = {name: name for name in source.tensors} | source.ties
    trained = [name for name in source.tensors if name not in source.frozen and name not in source.buffers]
    adapter = _trained_adapter(source, trained)
    # A `modules_to_save` copy may get the same saved name as a base tensor. Adapter tensors go last, so they win.
    ordered = sorted(stored, key=lambda name: belongs_to(name, adapter))
    available = {saved_name(name, adapter, settings): stored[name] for name in ordered}
    if expected := source.record.get(adapters.RECORD_KEY):
        _check_against(source, available, expected)
        needed = {*expected, *(saved_name(name, adapter, settings) for name in trained if not adapters_in([name]))}
    elif settings.get("peft_type") in _PLAIN_TYPES or stores_its_prompt(settings):
        own = [name for name in stored if belongs_to(name, adapter)]
        needed = {saved_name(name, adapter, settings) for name in (*trained, *own)}
        needed |= {saved_name(name, adapter, settings) for name in _resized_embeddings(source, stored, settings)}
    else:
        raise CheckpointError(
            f"{source.location} holds a {settings.get('peft_type')} adapter without PEFT's own file, so it is not "
            "known which tensors PEFT needs. Use --format safetensors."
        )
    return {name: tensor for name, tensor in available.items() if name in needed}


def _trained_adapter(source: Source, trained: list[str]) -> str:
    """Return the name of the adapter to export. With several adapters, only "default" has a saved config."""
    present = adapters_in(source.tensors)
    active = adapters_in(trained) or present
    if len(present) > 1 and active != {adapters.DEFAULT}:
        names = some_of(sorted(present))
        raise CheckpointError(f"{source.location} holds several adapters ({names}). Use --format safetensors.")
    return active.pop()


def _check_against(source: Source, available: Mapping[str, str], expected: Mapping[str, list[int]]) -> None:
    """Raise unless `source` has a tensor for every name and shape in `expected`, which describes PEFT's file."""
    shapes = {name: list(source.tensors[stored].shape) for name, stored in available.items()}
    # Under ZeRO-3 PEFT's file may hold empty placeholders.
    fitting = {name for name, shape in shapes.items() if expected.get(name) in ([0], shape)}
    if missing := [name for name in expected if name not in fitting]:
        raise CheckpointError(
            f"PEFT's own file has {some_of(missing)}, which cannot be made from the tensors of {source.location}. "
            "Use that file, or --format safetensors."
        )


def _resized_embeddings(source: Source, stored: Mapping[str, str], settings: Mapping[str, Any]) -> set[str]:
    """Return the embedding tables whose row count is not the base model's vocabulary size (all, if that is unknown).

    A resized table cannot be loaded from the base model, so the export must include it.
    """
    embeddings = {name: source.tensors[stored[name]].shape[0] for name in stored if _EMBEDDING.fullmatch(name)}
    base = str(settings.get("base_model_name_or_path"))
    try:
        path = model_file(base, "config.json", download=False)
    except MastercopyError:  # `base` may be a folder on another machine
        path = None
    size = read_json(path).get("vocab_size") if path else None
    if size is None and embeddings:
        ranks.warn(f"the vocabulary size of {base} is not known here, so the export includes the embeddings.")
    return {name for name, rows in embeddings.items() if rows != size}

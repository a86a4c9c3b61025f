"""Writing a checkpoint's LoRA adapters as PEFT saves them."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from data_utils.vocabularies import HUGGING_FACE_FILES
from mastercopy import CheckpointError, MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.exports.tensors import Rounded, write_json, write_tensors
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, HuggingFaceFiles
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.storage.location import Location
from model.backbone import LoraConfig
from model.export.folder import Export, head_size
from model.registry import family_of, open_huggingface
from model.tuning import lora

_BASE = "base"
_TOKENIZER_FILES = (*HUGGING_FACE_FILES, "tokenizer.model")


def write_adapter(source: Source, base: Export, destination: Location, write_base: Callable[[Export], None]) -> str:
    """Write the adapters into `base.folder`, which later moves to `destination`. Return the base model's name.

    An unchanged Hugging Face base model is referenced by name. Any other is written to `base/`, with its head.
    """
    record = RunRecord.of(source)
    model = record.model or {}
    config = LoraConfig.recorded(model)
    if config is None:
        raise CheckpointError(f"{source.location} was not trained with --lora-rank. Leave --adapter out.")
    family = family_of(model)
    folder = base.folder
    name = record.base_model
    is_ours_alone = head_size(source) or model.get("prompt") or model.get("block_lm")
    if name is None or is_ours_alone or not _is_still_the_base(name, lora.Base(source)):
        if not isinstance(destination, Path):
            raise CheckpointError("this adapter must name its base model by a local path. Export it to a folder.")
        name = str(destination.resolve() / _BASE)
        (folder / _BASE).mkdir()
        write_base(replace(base, folder=folder / _BASE))
        reason = "the adapter's base is no Hugging Face model as that now stands"
        ranks.log(f"Notice: {reason}, so it is written to {name}.")
        for file in (folder / _BASE).iterdir():
            if file.name in _TOKENIZER_FILES:
                shutil.copyfile(file, folder / file.name)
    else:
        base.write_tokenizer()
    adapters = filter(lora.is_adapter_tensor, source.tensors)
    names = {f"base_model.model.{family.huggingface_name(each, source)}": each for each in adapters}
    write_tensors(Rounded(source, base.dtype), names, folder, "adapter_model")
    layers = config.layers if model.get("block_lm") else [family.lora_layers[layer] for layer in config.layers]
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": name,
        "r": config.rank,
        "lora_alpha": int(config.alpha) if float(config.alpha).is_integer() else config.alpha,
        "lora_dropout": record.flags.get("lora_dropout", 0.0),
        "target_modules": list(layers),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, settings | family.adapter_settings(source))
    return name


def _is_still_the_base(name: str, frozen: Source) -> bool:
    """Return whether the Hugging Face model `name` still has the `frozen` weights and config."""
    try:
        model = open_huggingface(HuggingFaceFiles(name))
    except MastercopyError:  # the base model was deleted, or no longer opens as a supported model
        return False
    shape = frozen.record["model"]
    has_same_shape = all(shape.get(key) == value for key, value in model.record["model"].items())
    if not has_same_shape or model.tensors != frozen.tensors:
        return False
    return all(torch.equal(model.read(each), frozen.read(each)) for each in frozen.tensors)

"""Writing a checkpoint's LoRA adapters as PEFT saves them."""

from pathlib import Path

import torch

from mastercopy import CheckpointError, MastercopyError, ranks
from mastercopy.exports.tensors import Rounded, write_json, write_tensors
from mastercopy.hub import is_hub_name
from mastercopy.run_record import RunRecord
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import ADAPTER_CONFIG, HuggingFaceFiles, weight_files
from model import lora
from model.backbone import LoraConfig
from model.exporting import write_tokenizer
from model.registry import family_of, open_huggingface

_BASE = "base"


def write_adapter(source: Source, folder: Path, destination: Path, dtype: torch.dtype) -> None:
    """Write the adapters into `folder`, which will become `destination`.

    They name their base if that is a Hugging Face model, unchanged. Any other base is written beside them.
    """
    record = RunRecord.of(source)
    model = record.model or {}
    config = LoraConfig.recorded(model)
    if config is None:
        raise CheckpointError(f"{source.location} was not trained with --lora-rank. Leave --adapter out.")
    family = family_of(model)
    family.check_exportable(source)
    rounded = Rounded(source, dtype)
    base = record.base_model
    if base is None or not _is_still_the_base(base, lora.Base(source)):
        base = str(destination.resolve() / _BASE)
        (folder / _BASE).mkdir()
        family.write_huggingface(lora.Base(rounded), folder / _BASE, dtype)
        ranks.log(
            f"Notice: the adapter's base is no Hugging Face model as that now stands, so it is written to {base}."
        )
    adapters = filter(lora.is_adapter_tensor, source.tensors)
    names = {f"base_model.model.{family.huggingface_name(name)}": name for name in adapters}
    write_tensors(rounded, names, folder, "adapter_model")
    write_tokenizer(source, folder)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": int(config.alpha) if float(config.alpha).is_integer() else config.alpha,
        "lora_dropout": record.flags.get("lora_dropout", 0.0),
        "target_modules": [family.lora_layers[name] for name in config.layers],
        "fan_in_fan_out": family.stores_transposed,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, settings)


def _is_still_the_base(name: str, frozen: Source) -> bool:
    """Return whether the Hugging Face model that a run started from still has the run's frozen weights and config."""
    try:
        if is_hub_name(name) and not weight_files(name, download=False):
            ranks.warn(f"{name} is not on this machine, so it is not known to be the same as when the run started.")
            return True
        model = open_huggingface(HuggingFaceFiles(name))
    except MastercopyError:  # it is gone, or is now something else
        return False
    shape = frozen.record["model"]
    has_same_shape = all(shape.get(key) == value for key, value in model.record["model"].items())
    if not has_same_shape or model.tensors != frozen.tensors:
        return False
    return all(torch.equal(model.read(each), frozen.read(each)) for each in frozen.tensors)

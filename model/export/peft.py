"""Writing a checkpoint's LoRA adapters as PEFT saves them."""

from collections.abc import Callable

import torch

from mastercopy import CheckpointError, MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.exports.tensors import Rounded, write_json, write_tensors
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, HuggingFaceFiles
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import at_revision, is_hub_name, name_and_revision
from model.backbone import LoraConfig
from model.export.folder import Export, head_size
from model.registry import family_of, open_huggingface
from model.tuning import lora


def write_adapter(source: Source, base: Export, write_base: Callable[[Export], None]) -> str | None:
    """Write the adapters into `base.folder`.

    If their base is a model on the hub, return its `owner/model@commit`. Any other is written beside them.
    """
    record = RunRecord.of(source)
    model = record.model or {}
    config = LoraConfig.recorded(model)
    if config is None:
        raise CheckpointError(f"{source.location} was not trained with --lora-rank. Leave --adapter out.")
    family = family_of(model)
    is_ours_alone = head_size(source) or model.get("prompt") or model.get("block_lm") or family.is_encoder
    on_hub = None if is_ours_alone else _unchanged_hub_model(record, lora.Base(source))
    if on_hub:
        assert base.tokenizer is not None
        base.write_tokenizer()
        base.write_generation_config(base.tokenizer.end_ids)
    else:
        write_base(base)
        ranks.log(
            "Notice: the base is local, or has a head, trained tokens or new positions, so it is written out too."
        )
    names = {f"base_model.model.{family.huggingface_name(each, source)}": each for each in lora.factors_in(source)}
    write_tensors(Rounded(source, base.dtype), names, base.folder, "adapter_model")
    # Only the full paths are unambiguous, where the blocks differ or a head has a layer of the same name.
    layers = sorted({name.removeprefix("base_model.model.").partition(".lora_")[0] for name in names})
    name, revision = name_and_revision(on_hub) if on_hub else (None, None)
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": config.rank,
        "lora_alpha": int(config.alpha) if float(config.alpha).is_integer() else config.alpha,
        "lora_dropout": record.flags.get("lora_dropout", 0.0),
        "target_modules": layers,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(base.folder / ADAPTER_CONFIG, settings | family.adapter_settings(source))
    return on_hub


def _unchanged_hub_model(record: RunRecord, frozen: Source) -> str | None:
    """Return the run's starting model as `owner/model@commit`, if it is on the hub and has the `frozen` weights."""
    if not (record.base_model and is_hub_name(record.base_model)):
        return None
    try:
        files = HuggingFaceFiles(at_revision(record.base_model, record.revision))
        model = open_huggingface(files)
    except MastercopyError:  # the hub no longer serves it
        return None
    is_same = model.tensors == frozen.tensors and all(
        torch.equal(model.read(n), frozen.read(n)) for n in frozen.tensors
    )
    return files.pinned if is_same else None

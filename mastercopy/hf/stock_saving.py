"""Falling back to Transformers' own saving code: checking that it would be exact, and saving the buffers it omits."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.errors import Unsupported
from mastercopy.hf.model_files import model_to_save
from mastercopy.live.checks import fingerprints
from mastercopy.live.wrappers import is_a, optimizer_layers, refuse_unknown_wrappers, unwrap
from mastercopy.live.zero import is_partitioned
from mastercopy.runtime import ranks

_BUFFERS = "buffers_{rank}.safetensors"


def flaw_of_stock_save(trainer: Any) -> str | None:
    """Return why Transformers' own code would save the weights wrongly, or None. Every rank must call this."""
    parameters = list(trainer.model.parameters())
    try:
        refuse_unknown_wrappers(trainer.model_wrapped)
    except Unsupported:
        return "could not be shown to be whole"
    if any(ranks.gather(_has_finer_values(trainer))):
        return "would be rounded to half precision"
    if trainer.is_fsdp_enabled:
        is_whole = "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        return None if is_whole else "would stay in shards"
    if trainer.is_deepspeed_enabled:
        settings = trainer.accelerator.state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
        gathers = settings.get("stage3_gather_16bit_weights_on_model_save") is True and is_in_engine(trainer)
        if any(map(is_partitioned, parameters)) and not gathers:
            return "would stay in shards"
    plain = [each for each in parameters if type(each) is nn.Parameter and not (each.is_meta or is_partitioned(each))]
    # Until an engine has broadcast rank 0's weights, each rank may hold its own random values for a new layer.
    is_prepared = trainer.model_wrapped is not trainer.model
    if is_prepared and len(ranks.distinct(fingerprints(each.detach() for each in plain))) > 1:
        return "would be only rank 0's part of the model"
    return None


def is_in_engine(trainer: Any) -> bool:
    """Return whether the model to save is inside a DeepSpeed engine, whose module Transformers would then save."""
    return is_a(model_to_save(trainer), "deepspeed", "DeepSpeedEngine")


def _has_finer_values(trainer: Any) -> bool:
    """Return whether any half-precision weight has a more precise value: an fp32 master, or a pretrained original."""
    parameters = list(trainer.model.parameters())
    half = [each for each in parameters if each.dtype in HALF_DTYPES]
    engine = trainer.model_wrapped
    if is_a(engine, "deepspeed", "DeepSpeedEngine"):
        return bool(half) or engine.fp16_enabled() or engine.bfloat16_enabled()
    if trainer.is_deepspeed_enabled or trainer.optimizer is None:  # ZeRO-3 rounds a model as it loads
        return any(map(is_partitioned, half))
    innermost = [*optimizer_layers(trainer.optimizer)][-1]
    stepped = {each for group in innermost.param_groups for each in group["params"]}
    return bool(stepped - set(parameters)) and any(each.requires_grad and each not in stepped for each in half)


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that `state_dict` lists."""
    layers = unwrap(model).named_modules()
    own = ((f"{path}.{name}", name, layer) for path, layer in layers for name in layer._buffers)
    listed = {key: layer._buffers[name] for key, name, layer in own if name not in layer._non_persistent_buffers_set}
    return {key: buffer for key, buffer in listed.items() if type(buffer) is Tensor and not buffer.is_meta}


def save_own_buffers(model: nn.Module, folder: Path) -> None:
    """Save each rank's buffers if they differ, as Transformers saves only rank 0's. Every rank must call this."""
    buffers = _buffers(model)
    if len(ranks.distinct(fingerprints(buffers.values()))) > 1:
        with ranks.all_or_fail():
            folder.mkdir(parents=True, exist_ok=True)
            copies = {name: value.detach().cpu().contiguous().clone() for name, value in buffers.items()}
            save_file(copies, folder / _BUFFERS.format(rank=ranks.rank()))


def load_own_buffers(model: nn.Module, folder: Path) -> None:
    path = folder / _BUFFERS.format(rank=ranks.rank())
    buffers = _buffers(model)
    for name, value in load_file(path).items() if path.exists() else ():
        buffers[name].detach().copy_(value)

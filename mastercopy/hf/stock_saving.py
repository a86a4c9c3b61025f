"""Deciding whether Transformers' own code would save a model's exact weights, where ours cannot save it."""

from typing import Any

from torch import nn

from mastercopy import ranks
from mastercopy.errors import Unsupported
from mastercopy.live.checks import fingerprints
from mastercopy.live.masters import HALF_DTYPES
from mastercopy.live.wrappers import optimizer_layers, refuse_unknown_wrappers
from mastercopy.live.zero import is_partitioned


def flaw_of_stock_save(trainer: Any) -> str | None:
    """Return what would be wrong with the weights that the stock code saves, or None. Every rank must call this."""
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
        if settings.get("stage") == 3 and settings.get("stage3_gather_16bit_weights_on_model_save") is not True:
            return "would stay in shards"
    plain = [each for each in parameters if type(each) is nn.Parameter and not (each.is_meta or is_partitioned(each))]
    # Before an engine has broadcast rank 0's weights, each rank may have drawn a new layer differently.
    is_prepared = trainer.model_wrapped is not trainer.model
    if is_prepared and len(ranks.distinct(fingerprints(each.detach() for each in plain))) > 1:
        return "would be only rank 0's part of the model"
    return None


def _has_finer_values(trainer: Any) -> bool:
    """Return whether a half-precision weight is the rounding of a master, or of the value that it was loaded with."""
    parameters = list(trainer.model.parameters())
    half = [each for each in parameters if each.dtype in HALF_DTYPES]
    if trainer.is_deepspeed_enabled or trainer.optimizer is None:
        return trainer.is_deepspeed_enabled and bool(half)
    innermost = [*optimizer_layers(trainer.optimizer)][-1]
    stepped = {each for group in innermost.param_groups for each in group["params"]}
    return bool(stepped - set(parameters)) and any(each.requires_grad and each not in stepped for each in half)

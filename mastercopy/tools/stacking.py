"""Averaging adapters. LoRA's update is a product, so its factors are stacked: the mean of BA is [w₁B₁ w₂B₂][A₁; A₂]."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.formats.imports.adapter import LORA_VARIANTS, PLAIN_STARTS
from mastercopy.tools.averaging import Averaged

_FACTOR = re.compile(r"\.lora_(?:embedding_)?([AB])(?:\.[^.]+)?(?:\.weight)?(?<!\.bias)$")
_BIAS = re.compile(r"\.lora_B(?:\.[^.]+)?\.bias$")
# Matches PEFT tensors that affect the model nonlinearly, so that their element-wise mean would be wrong.
_NOT_LINEAR = re.compile(
    r"\.(lora(?!_rows\.)|hada|lokr|oft|vera)_|prompt_encoder\..*\b(mlp_head|lstm_head|transform)\."
)
# Supported PEFT methods. The three prompt methods save the final prompt, which can be averaged directly.
_PEFT_TYPES = ("LORA", "IA3", "LN_TUNING", "TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")


def average_adapters(average: Averaged, settings: Mapping[str, Any]) -> None:
    """Stack the LoRA factors in `average`, so that they give the mean update. Raise for unsupported adapters.

    `settings` is the checkpoints' model or PEFT config. LoRA's rank grows by a factor of `len(average.shares)`.
    """
    if variant := _unsupported_setting(settings):
        raise _refusal(f"adapters with {variant}")
    is_lora = settings.get("lora") or settings.get("peft_type") == "LORA"
    for name, info in list(average.tensors.items()):
        if is_lora and (factor := _FACTOR.search(name)):
            rank_axis = "AB".index(factor[1])
            shape = [size * len(average.shares) if axis == rank_axis else size for axis, size in enumerate(info.shape)]
            average.compute(name, tuple(shape), partial(_stacked, average, name, rank_axis))
        elif _NOT_LINEAR.search(name) and not (is_lora and _BIAS.search(name)):
            raise _refusal(f"adapters with {name}{'' if settings.get('peft_type') else ' and no adapter_config.json'}")


def _stacked(average: Averaged, name: str, rank_axis: int) -> Tensor:
    factors = [source.read(name).double() * (share if rank_axis else 1) for source, share in average.shares]
    return torch.cat(factors, rank_axis).to(average.tensors[name].dtype)


def _unsupported_setting(settings: Mapping[str, Any]) -> str | None:
    if (kind := settings.get("peft_type", "LORA")) not in _PEFT_TYPES:
        return f"peft_type {kind}"
    if (start := settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
        return f"init_lora_weights {start}"
    return next((name for name in LORA_VARIANTS if settings.get(name)), None)


def _refusal(what: str) -> CheckpointError:
    problem = f"{what} cannot be averaged: the mean of their tensors is not the mean of their models"
    return CheckpointError(f"{problem}. Merge each LoRA or other adapter into its model, and average those.")


def stacked_peft_config(config: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Return the `adapter_config.json` of `count` stacked LoRA adapters. Each layer keeps its scale."""
    growth = math.sqrt(count) if config.get("use_rslora") else count
    return {
        **config,
        "r": config["r"] * count,
        "lora_alpha": config["lora_alpha"] * growth,
        "rank_pattern": {layer: rank * count for layer, rank in (config.get("rank_pattern") or {}).items()},
        "alpha_pattern": {layer: alpha * growth for layer, alpha in (config.get("alpha_pattern") or {}).items()},
    }

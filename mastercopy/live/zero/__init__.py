"""Importing and configuring DeepSpeed, and saving its loss scale. Only `live.zero` uses DeepSpeed's private names."""

import logging
import os
import warnings
from functools import cache
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.errors import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import has_gpu

TESTED_VERSION = "0.20.3"
# Older versions report a non-finite gradient norm as -1, then square it, and so fail to skip the step.
_OLDEST_SAFE_VERSION = "0.19.8"
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# The classes that DeepSpeed pickles into its checkpoints. They only hold data, so they are safe to load.
PICKLED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler:DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler:LossScaler",
    "deepspeed.runtime.zero.config:ZeroStageEnum",
    "deepspeed.utils.tensor_fragment:fragment_address",
)


def import_deepspeed() -> Any:
    """Import and return DeepSpeed, set up so that on a CPU it accepts fp16 and compiles nothing."""
    on_cpu = not has_gpu()
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError as error:
        raise MastercopyError(f"DeepSpeed does not import ({error}). Install the 'deepspeed' extra.") from error
    _check_version(deepspeed.__version__)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls deprecated `torch.distributed` functions. Hide the warnings, which a user cannot fix.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # a harmless warning
    if on_cpu:
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def is_tested_version() -> bool:
    return Version(import_deepspeed().__version__).release == Version(TESTED_VERSION).release


@cache
def _check_version(version: str) -> None:
    release = Version(version).release
    if release < Version(_OLDEST_SAFE_VERSION).release:
        raise MastercopyError(
            f"DeepSpeed {version} is refused: before {_OLDEST_SAFE_VERSION} it applies steps whose gradients are NaN. "
            f"Run `pip install deepspeed=={TESTED_VERSION}`."
        )
    if release != Version(TESTED_VERSION).release:
        ranks.warn(f"DeepSpeed {version} is not the tested {TESTED_VERSION}. `mastercopy selftest` checks it.")


def gradient_norm(engine: Any) -> float:
    """Return the global gradient norm of the step in progress, at ZeRO stages 1 to 3.

    DeepSpeed's public API reports it only after the step.
    """
    return float(engine.optimizer._global_grad_norm)


def is_partitioned(tensor: Tensor) -> bool:
    """Return whether ZeRO-3 partitions this parameter."""
    return hasattr(tensor, "ds_id")


def use_autocast(config: dict[str, Any], model: nn.Module) -> None:
    """Switch DeepSpeed's `config` and `model` from half weights to fp32 with autocast, so layers can stay in fp32."""
    dtype = next((name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True), None)
    if dtype is None:
        return
    config[dtype] = {"enabled": False}
    config["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    for parameter in model.parameters():
        for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
            if tensor.dtype in HALF_DTYPES:
                tensor.data = tensor.data.float()


def _scalers(engine: Any) -> tuple[Any, Any]:
    """Return (DeepSpeed's dynamic loss scaler, PyTorch's `GradScaler` under autocast). Either may be None."""
    zero = engine.optimizer
    own = getattr(zero, "loss_scaler", None) or getattr(zero, "loss_scale_config", None)
    stage0_scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
    torch_scaler = getattr(zero, "torch_autocast_gradscaler", None) or stage0_scaler
    return own if engine.fp16_enabled() and engine.dynamic_loss_scale() else None, torch_scaler


def loss_scale_state(engine: Any) -> dict[str, Any]:
    own, torch_scaler = _scalers(engine)
    state = {name: getattr(own, name) for name in _SCALER_FIELDS if hasattr(own, name)}
    return state | ({"autocast": torch_scaler.state_dict()} if torch_scaler else {})


def load_loss_scale(engine: Any, state: dict[str, Any]) -> None:
    own, torch_scaler = _scalers(engine)
    for name in _SCALER_FIELDS:
        if name in state and hasattr(own, name):
            setattr(own, name, state[name])
    if torch_scaler and state.get("autocast"):
        torch_scaler.load_state_dict(state["autocast"])

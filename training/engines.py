"""Finding the engine behind the model and optimizer that a script passes around."""

from typing import Any

from torch import nn

from fp16 import FP16_Optimizer, LossScaler
from mastercopy.errors import MastercopyError
from mastercopy.live.wrappers import is_a
from training.engine import Engine
from training.native_engine import NativeEngine


def register(engine: Engine) -> None:
    engine.optimizer.mastercopy_engine = engine


def scaler_of(optimizer: Any) -> LossScaler | None:
    if isinstance(optimizer, FP16_Optimizer):
        return optimizer.loss_scaler
    engine = getattr(optimizer, "mastercopy_engine", None)
    return engine.scaler if engine else None


def engine_of(model: nn.Module, optimizer: Any) -> Engine:
    engine = vars(optimizer).get("mastercopy_engine")
    if engine is None or (isinstance(engine, NativeEngine) and engine.model is not model):
        if is_a(model, "deepspeed", "DeepSpeedEngine"):
            raise MastercopyError("a DeepSpeed model must come from setup_model_and_optimizer to be trained here.")
        engine = NativeEngine(model, engine.optimizer if engine else optimizer)
        optimizer.mastercopy_engine = engine
    return engine

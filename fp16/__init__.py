"""Training in half precision on fp32 master weights."""

from fp16.loss_scaler import DynamicLossScaler, LossScaler
from fp16.module import FP16_Module
from fp16.optimizer import FP16_Optimizer

__all__ = ["DynamicLossScaler", "FP16_Module", "FP16_Optimizer", "LossScaler"]

"""The transformer and its heads."""

from model.config import ModelConfig, RunOptions
from model.glm import GLMModel, GPT2Model

__all__ = ["GLMModel", "GPT2Model", "ModelConfig", "RunOptions"]

"""The transformer and its heads."""

from model.config import ModelConfig, RunOptions
from model.glm import GLMModel

__all__ = ["GLMModel", "ModelConfig", "RunOptions"]

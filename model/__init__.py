"""The model families, a folder each, and what they share. `model.registry` lists them."""

from model.backbone import ModelConfig, RunOptions
from model.glm.model import GLMModel

__all__ = ["GLMModel", "ModelConfig", "RunOptions"]

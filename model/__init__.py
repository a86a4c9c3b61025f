"""The model families, one folder each, and their shared code. `model.registry` lists the families."""

from model.backbone import ModelConfig, RunOptions
from model.glm.model import GLMModel

__all__ = ["GLMModel", "ModelConfig", "RunOptions"]

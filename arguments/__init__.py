"""Flags, parsed once into frozen, validated settings."""

from arguments.parser import as_settings, get_args, parse
from arguments.settings import FINETUNE, GENERATE, PRETRAIN, Settings

__all__ = ["FINETUNE", "GENERATE", "PRETRAIN", "Settings", "as_settings", "get_args", "parse"]

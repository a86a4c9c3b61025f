"""Flags, parsed once into frozen, validated settings."""

from arguments.no_effect import report_no_effect, report_unused_flags
from arguments.parser import as_settings, get_args, parse
from arguments.settings import FINETUNE, GENERATE, PRETRAIN, TRAINING, Settings, flag_name

__all__ = ["FINETUNE", "GENERATE", "PRETRAIN", "TRAINING", "Settings", "as_settings", "get_args", "parse"]
__all__ += ["flag_name", "report_no_effect", "report_unused_flags"]

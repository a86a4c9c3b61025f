"""Flags, parsed once into frozen, validated settings."""

from arguments.facts import Fact
from arguments.no_effect import report_lack, report_no_effect, report_unused_flags
from arguments.parser import as_settings, get_args, parse
from arguments.settings import FINETUNE, GENERATE, PREDICT, PRETRAIN, RUNS_TASK, TRAINING, Settings, flag_name

__all__ = ["FINETUNE", "GENERATE", "PREDICT", "PRETRAIN", "RUNS_TASK", "TRAINING", "Fact", "Settings"]
__all__ += ["as_settings", "flag_name", "get_args", "parse"]
__all__ += ["report_lack", "report_no_effect", "report_unused_flags"]

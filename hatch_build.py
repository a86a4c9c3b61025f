"""Puts the trainer into the wheel under mastercopy/trainer/, so that installing adds one importable name."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("arguments", "commands", "data_utils", "engines", "fp16", "model", "mpu", "ops", "tasks", "training")
SCRIPTS = ("scripts", "config_tasks")
MODULES = ("finetune_gpt2.py", "generate_samples.py", "pretrain_gpt2.py", "train_utils.py", "utils.py")


class TrainerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # an editable install runs the checkout's own files
            for name in (*PACKAGES, *SCRIPTS, *MODULES):
                build_data["force_include"][str(Path(self.root, name))] = f"mastercopy/trainer/{name}"

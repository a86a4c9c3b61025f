"""Puts the trainer into the wheel as the package `mastercopy.trainer`, so that installing adds one importable name."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TrainerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # an editable install runs the checkout's own files
            return
        root = Path(self.root)
        trainer = runpy.run_path(str(root / "mastercopy/trainer/__init__.py"))
        self._scratch = tempfile.TemporaryDirectory()  # deleted when the hook is freed
        copy = Path(self._scratch.name)
        for name in (*trainer["PACKAGES"], "scripts", "config_tasks"):
            shutil.copytree(root / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in trainer["MODULES"]:
            shutil.copy(root / f"{name}.py", copy)
        for path in copy.rglob("*.py"):
            path.write_text(trainer["qualified"](path.read_text("utf-8")), "utf-8")
        build_data["force_include"][str(copy)] = "mastercopy/trainer"

"""Logging metrics to Weights & Biases. The WANDB_* environment variables choose the account and project."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mastercopy import MastercopyError
from mastercopy.runs.tags import RunId


class WandbLog:
    """A Weights & Biases run. It uses the checkpoints' run id, so resuming continues the same W&B run."""

    def __init__(self, name: str, folder: Path) -> None:
        try:
            import wandb
        except ImportError as error:
            raise MastercopyError("--report-to wandb needs the wandb package. Install the 'wandb' extra.") from error
        self._wandb: Any = wandb
        self._name = name
        self._folder = folder
        self._run: Any = None

    def begin(self, run: RunId | None, flags: Mapping[str, Any]) -> None:
        usual = {"project": "mastercopy", "name": self._name, "dir": str(self._folder)}
        chosen = {key: value for key, value in usual.items() if f"WANDB_{key.upper()}" not in os.environ}
        identity = os.environ.get("WANDB_RUN_ID") or (run.name if run else None)
        try:
            # W&B's console capture would break the progress bar.
            settings = self._wandb.Settings(console="off")
            self._run = self._wandb.init(id=identity, resume="allow", config=dict(flags), settings=settings, **chosen)
        except (self._wandb.Error, ValueError) as error:
            problem = f"--report-to wandb could not start a run ({' '.join(str(error).split()).rstrip('.')})"
            raise MastercopyError(f"{problem}. Run `wandb login`, or set WANDB_MODE=offline.") from error
        # Plot against "iteration": W&B drops steps that go backwards, as they do on a resume after a crash.
        self._run.define_metric("*", step_metric="iteration")

    def log(self, iteration: int, scalars: Mapping[str, float]) -> None:
        self._run.log({**scalars, "iteration": iteration})

    def close(self) -> None:
        """Finish the W&B run, and mark it as failed if an exception is propagating."""
        if self._run:
            self._run.finish(exit_code=int(sys.exception() is not None))

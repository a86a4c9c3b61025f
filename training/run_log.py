"""What a run tells: a progress bar or plain lines, metrics.jsonl and TensorBoard events. Only rank 0 writes."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from arguments import Settings
from mastercopy import ranks
from mastercopy.disk import replace_text, unused_name
from mastercopy.errors import MastercopyError
from training.engine import Update
from training.job import Progress
from training.origin import summary_folder

METRICS, VALIDATIONS = "metrics.jsonl", "validation.jsonl"
_OUTPUTS = ("config.json", METRICS, VALIDATIONS, "results.json", "test_results.json", "events.out.tfevents.*")


class RunLog:
    def __init__(self, args: Settings, progress: Progress, total_iterations: int) -> None:
        self.folder = summary_folder(args)
        self._interval, self._progress, self._total = args.log_interval, progress, total_iterations
        self._first_iteration, self._started = progress.iteration, time.monotonic()
        self._tokens, self._seconds = 0.0, 0.0
        self._events: Any = None
        self._bar: Any = None
        ranks.decided_once(lambda: self._open(args))

    def _open(self, args: Settings) -> None:
        from tensorboardX import SummaryWriter

        with self._explaining():
            self.folder.mkdir(parents=True, exist_ok=True)
            if self._progress.iteration:
                self._forget_after(self._progress.iteration)
            else:
                self._move_aside()
        self.write("config.json", json.dumps(args.flag_values(), indent=1) + "\n")
        self._events = SummaryWriter(str(self.folder), purge_step=self._progress.iteration + 1)

    def _forget_after(self, iteration: int) -> None:
        """The iterations after the checkpoint are about to be made again."""
        for path in (self.folder / METRICS, self.folder / VALIDATIONS):
            if path.exists():
                lines = path.read_text(errors="replace").splitlines(keepends=True)
                replace_text(path, "".join(line for line in lines if _iteration_of(line) <= iteration))

    def _move_aside(self) -> None:
        earlier = [path for pattern in _OUTPUTS for path in self.folder.glob(pattern)]
        if any(path.suffix in (".json", ".jsonl") and path.name != "config.json" for path in earlier):
            target = unused_name(self.folder, "superseded")
            target.mkdir()
            for path in earlier:
                os.rename(path, target / path.name)
            ranks.say(f"Notice: moved the earlier logs and results to {target}.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MastercopyError(f"cannot write to {self.folder}: {error.strerror}. Check --summary-dir.") from error

    def write(self, name: str, text: str) -> None:
        if ranks.rank() == 0:
            with self._explaining():
                replace_text(self.folder / name, text)

    def _append(self, name: str, line: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with self._explaining(), (self.folder / name).open("a") as file:
            file.write(json.dumps(finite) + "\n")

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        if ranks.rank() or not sys.stdout.isatty():
            yield
            return
        from rich import progress as rich

        columns = (
            rich.BarColumn(),
            rich.MofNCompleteColumn(),
            rich.TextColumn("{task.description}"),
            rich.TimeRemainingColumn(),
        )
        with rich.Progress(*columns, speed_estimate_period=600) as self._bar:
            self._bar.add_task("", total=self._total, completed=self._progress.iteration)
            yield
        self._bar = None

    def step(self, loss: float, lr: float, update: Update, tokens: float, seconds: float) -> None:
        sums, iteration = self._progress.unlogged, self._progress.iteration
        counted = {"loss": loss, "losses": 1} if math.isfinite(loss) else {}
        for name, value in {**counted, "skipped": update.skipped}.items():
            sums[name] = sums.get(name, 0) + value
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        line = {
            "iteration": iteration,
            "loss": sums["loss"] / sums["losses"] if "loss" in sums else math.nan,
            "lr": lr,
            "grad_norm": update.grad_norm,
            "loss_scale": float(update.loss_scale),
            "skipped": sums["skipped"],
            "tokens_per_second": self._tokens / self._seconds,
        }
        due = iteration % self._interval == 0
        if ranks.rank() == 0:
            self._show(line, due or iteration in (self._first_iteration + 1, self._total))
            if due:
                self._append(METRICS, line)
                scalars = {name: value for name, value in line.items() if name not in ("iteration", "loss")}
                self._plot(scalars | {"train_loss": line["loss"], "elapsed_time": 1000 * seconds})
        if due:
            sums.clear()
            self._tokens, self._seconds = 0.0, 0.0

    def _show(self, line: Mapping[str, Any], worth_a_line: bool) -> None:
        iteration, speed = line["iteration"], f"{line['tokens_per_second']:,.0f} tokens/s"
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], completed=iteration, description=f"loss {line['loss']:.4f}  {speed}"
            )
        elif worth_a_line:
            pace = (time.monotonic() - self._started) / (iteration - self._first_iteration)
            parts = [f"iteration {iteration}/{self._total}", f"loss {line['loss']:.4f}", f"lr {line['lr']:.2e}"]
            if line["loss_scale"] != 1:
                parts.append(f"loss scale {line['loss_scale']:g}")
            if line["skipped"]:
                parts.append(f"{line['skipped']} skipped")
            ranks.say(
                " | ".join([*parts, speed, f"{timedelta(seconds=round(pace * max(0, self._total - iteration)))} left"])
            )

    def validation(self, title: str, metrics: Mapping[str, float]) -> None:
        if ranks.rank() == 0:
            ranks.say(f"{title}: {describe(metrics)}")
            self._append(VALIDATIONS, {"iteration": self._progress.iteration, **metrics})
            self._plot({f"valid_{name}": value for name, value in metrics.items()})

    def _plot(self, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if math.isfinite(value):
                self._events.add_scalar(f"Train/{name}", value, self._progress.iteration)

    def close(self) -> None:
        if self._events:
            self._events.close()


def describe(metrics: Mapping[str, float]) -> str:
    return " | ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def _iteration_of(line: str) -> float:
    try:
        return json.loads(line)["iteration"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):  # a line that a crash cut short
        return math.inf

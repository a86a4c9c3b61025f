"""Logging a run: a progress bar or plain lines, metrics.jsonl, TensorBoard events and W&B. Only rank 0 writes."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from arguments import Settings
from arguments.config_file import run_config
from engines.engine import StepResult
from engines.microbatch import global_batch_size
from mastercopy import MastercopyError
from mastercopy.runs.record import Progress
from mastercopy.runs.tags import RunId
from mastercopy.runtime import messages, ranks
from mastercopy.runtime.device import peak_memory
from mastercopy.storage.disk import replace_text
from tasks.metrics import format_score
from training.log_files import CONFIG, DIGESTS, METRICS, RESULTS, VALIDATIONS, LogFiles
from training.wandb_log import WandbLog

_THROUGH_SCRIPT = "MASTERCOPY_SCRIPT_AT_TERMINAL"  # set when a shell script pipes the output to a terminal
_FIRST_ESTIMATE = 6  # log an extra line after this many steps, to show the time left


def summary_folder(args: Settings) -> Path:
    return Path(args.summary_dir, "runs", args.experiment_name)


class Work(NamedTuple):
    """Tokens and FLOPs summed over all ranks, and the time that they took."""

    tokens: float = 0
    flops: float = 0
    seconds: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(self, other, strict=True)))


class RunLog:
    """The logs of one run. Every rank must call each method, so that a failed write stops them all."""

    def __init__(self, args: Settings, progress: Progress, total_iterations: int) -> None:
        self.folder = summary_folder(args)
        self._args = args
        self._progress = progress
        self._total = total_iterations
        self._first_iteration = progress.iteration
        self._warmed_up = 0.0  # when the first step ended
        self._unlogged_work = Work()
        self._last_loss: dict[str, float] = {}
        self._bar: Any = None
        self._wandb: WandbLog | None = None
        self._on_disk(self._claim, is_claimed=False)

    def _claim(self) -> None:
        if self._args.report_to:
            self._wandb = WandbLog(self._args.experiment_name, self.folder)
        self._files = LogFiles(self.folder)

    def begin(self, flags: Mapping[str, Any], run: RunId | None, keep_history: bool, is_finished: bool) -> None:
        """Start the logs. Archive earlier logs, or with `keep_history` truncate them to the checkpoint's iteration."""

        def prepare() -> None:
            if self._wandb:
                self._wandb.begin(run, flags)
            if not keep_history or self._files.belong_to_another_run(self._args.save):
                self._files.move_aside()
            elif not is_finished:
                progress = self._progress
                self._files.rewind(progress.iteration, progress.owes_validation, keep_copy=not self._args.resume)
            self._files.start_events(self._progress.iteration + 1)
            # Keep the old config.json if this command asks for fewer steps than were already trained.
            asks_for_less = is_finished and flags["train_iters"] < self._progress.iteration
            if not (keep_history and asks_for_less and (self.folder / CONFIG).exists()):
                config = run_config(self._args, flags, global_batch_size(self._args), run.name if run else None)
                replace_text(self.folder / CONFIG, json.dumps(config, indent=1) + "\n")

        self._on_disk(prepare)

    def _on_disk(self, action: Callable[[], None], is_claimed: bool = True) -> None:
        with ranks.all_or_fail():
            try:
                if ranks.rank() == 0:
                    if is_claimed:
                        self._files.lock.renew()
                    action()
            except OSError as error:
                problem = f"cannot write to {self.folder}: {error.strerror}"
                raise MastercopyError(f"{problem}. Check --summary-dir.") from error

    def write(self, name: str, text: str) -> None:
        """Write a file of the summary folder atomically."""
        self._on_disk(lambda: replace_text(self.folder / name, text))

    def write_files(self, make: Callable[[], Mapping[str, str | bytes]]) -> None:
        """Write the files that `make` returns, by name. Only rank 0 calls it."""

        def write() -> None:
            for name, content in make().items():
                replace_text(self.folder / name, content)

        self._on_disk(write)

    def _record(self, name: str, line: Mapping[str, Any], scalars: Mapping[str, float]) -> None:
        def record() -> None:
            self._files.append(name, line)
            self._files.write_scalars(self._progress.iteration, scalars)
            if self._wandb:
                self._wandb.log(self._progress.iteration, scalars)

        self._on_disk(record)

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
        at_terminal = sys.stdout.isatty() or _THROUGH_SCRIPT in os.environ
        if ranks.rank() or not (at_terminal and messages.progress.isEnabledFor(logging.INFO)):
            yield
            return
        from rich import progress as rich
        from rich.console import Console

        console = Console(force_terminal=True, soft_wrap=True)
        description = rich.TextColumn("{task.description}")
        columns = rich.BarColumn(), rich.MofNCompleteColumn(), description, rich.TimeRemainingColumn()
        is_transient = _THROUGH_SCRIPT in os.environ
        with rich.Progress(*columns, console=console, transient=is_transient, speed_estimate_period=600) as self._bar:
            self._bar.add_task("", total=self._total, completed=self._progress.iteration)
            yield
        self._bar = None

    def step(self, result: StepResult, lr: float, work: Work) -> None:
        """Add a step to the running sums, and write a line of metrics at each `--log-interval`."""
        sums = self._progress.unlogged
        iteration = self._progress.iteration
        self._last_loss = {"train_loss": result.loss}
        counted = {"loss": result.loss, "losses": 1} if math.isfinite(result.loss) else {}
        for name, value in {**counted, "skipped": result.skipped, "retries": result.retries}.items():
            sums[name] = sums.get(name, 0) + value
        self._unlogged_work = done = self._unlogged_work.plus(work)
        due = iteration % self._args.log_interval == 0
        line = {
            "iteration": iteration,
            "loss": sums["loss"] / sums["losses"] if "loss" in sums else math.nan,
            "lr": lr,
            "grad_norm": result.grad_norm,
            "loss_scale": float(result.loss_scale),
            "skipped": sums["skipped"],
            "retries": sums["retries"],
            "tokens_per_second": done.tokens / done.seconds,
            "model_flops_per_second": done.flops / done.seconds,
            "peak_memory_bytes": max(ranks.gather(peak_memory())) if due else peak_memory(),
        }
        if digest := self._progress.digest:
            self._on_disk(lambda: self._files.append(DIGESTS, {"iteration": iteration, "digest": digest}))
        steps = iteration - self._first_iteration
        if steps == 1:
            self._warmed_up = time.monotonic()
        if ranks.rank() == 0:
            self._show(line, due or steps in (1, _FIRST_ESTIMATE) or iteration == self._total)
        if due:
            scalars = {name: value for name, value in line.items() if name not in ("iteration", "loss")}
            self._record(METRICS, line, scalars | {"train_loss": line["loss"], "elapsed_time": 1000 * work.seconds})
            sums.clear()
            self._unlogged_work = Work()

    def _show(self, line: Mapping[str, Any], worth_a_line: bool) -> None:
        iteration = line["iteration"]
        speed = f"{line['tokens_per_second']:,.0f} tokens/s"
        if self._bar:
            description = f"loss {line['loss']:.4f}  {speed}"
            self._bar.update(self._bar.task_ids[0], completed=iteration, description=description)
        if worth_a_line and not (self._bar and _THROUGH_SCRIPT not in os.environ):  # a script logs lines beside the bar
            parts = [f"iteration {iteration}/{self._total}", f"loss {line['loss']:.4f}", f"lr {line['lr']:.2e}"]
            if line["loss_scale"] != 1:
                parts.append(f"loss scale {line['loss_scale']:g}")
            if line["skipped"]:
                parts.append(f"{line['skipped']} skipped")
            if line["retries"]:
                parts.append(f"{line['retries']} {'retry' if line['retries'] == 1 else 'retries'}")
            if self._progress.digest:
                parts.append(f"digest {self._progress.digest}")
            parts += [speed, f"{line['model_flops_per_second'] / 1e9:,.1f} GFLOP/s"]
            parts.append(f"peak {line['peak_memory_bytes'] / 2**30:.1f} GiB")
            if timed_steps := iteration - self._first_iteration - 1:
                pace = (time.monotonic() - self._warmed_up) / timed_steps
                parts.append(f"{timedelta(seconds=round(pace * max(0, self._total - iteration)))} left")
            ranks.log(" | ".join(parts))

    def validation(self, title: str, metrics: Mapping[str, float]) -> None:
        ranks.log(f"{title}: {format_metrics(metrics)}")
        scalars = {f"valid_{name}": value for name, value in metrics.items()}
        self._record(VALIDATIONS, {"iteration": self._progress.iteration, **metrics}, scalars)

    def latest_metrics(self) -> dict[str, float]:
        """Return the last step's loss and this iteration's validation metrics, even those from before a resume."""

        def read() -> dict[str, float]:
            path = self.folder / VALIDATIONS
            lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
            return next((line for line in lines if line.pop("iteration") == self._progress.iteration), {})

        return self._last_loss | ranks.run_on_rank_0(read)

    def final_evaluation(self, split: str, metrics: Mapping[str, float]) -> None:
        if self._wandb:
            prefix = "test" if split == "test" else f"final_{split}"
            self._wandb.log(self._progress.iteration, {f"{prefix}_{name}": value for name, value in metrics.items()})

    def best_results(self) -> None:
        if best := self._progress.best:
            self.write(RESULTS, json.dumps({**best["metrics"], "type": "validation", "epoch": best["epoch"]}) + "\n")

    def close(self) -> None:
        if ranks.rank() == 0:
            self._files.close()
        if self._wandb:
            self._wandb.close()


def format_metrics(metrics: Mapping[str, float]) -> str:
    return " | ".join(f"{name} {format_score(value)}" for name, value in metrics.items())

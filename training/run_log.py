"""Logging a run: a progress bar or plain lines, metrics.jsonl and TensorBoard events. Only rank 0 writes."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from arguments import Settings
from engines.engine import StepResult
from mastercopy import MastercopyError, ranks
from mastercopy.device import peak_memory
from mastercopy.disk import replace_text
from mastercopy.run_record import Progress
from training.log_files import CONFIG, METRICS, RESULTS, VALIDATIONS, LogFiles


def summary_folder(args: Settings) -> Path:
    """Return the folder of the run's logs and results."""
    return Path(args.summary_dir, "runs", args.experiment_name)


class Work(NamedTuple):
    """The tokens and FLOPs that all ranks together have trained on, and the time that it took."""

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
        self._started = time.monotonic()
        self._unlogged_work = Work()
        self._bar: Any = None
        self._on_disk(self._claim, is_claimed=False)

    def _claim(self) -> None:
        self._files = LogFiles(self.folder)

    def begin(self, flags: Mapping[str, Any], keep_history: bool, is_finished: bool) -> None:
        """Start the logs. Earlier ones are moved aside, or with `keep_history` cut back to the run's checkpoint."""

        def prepare() -> None:
            if not keep_history or self._files.belong_to_another_run(self._args.save):
                self._files.move_aside()
            elif not is_finished:
                self._files.rewind(self._progress.iteration, keep_copy=not self._args.resume)
            self._files.start_events(self._progress.iteration + 1)

        self._on_disk(prepare)
        self.write(CONFIG, json.dumps(flags, indent=1) + "\n")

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

    def _record(self, name: str, line: Mapping[str, Any], scalars: Mapping[str, float]) -> None:
        def record() -> None:
            self._files.append(name, line)
            self._files.write_scalars(self._progress.iteration, scalars)

        self._on_disk(record)

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
        """Show a progress bar inside the block, if the output is a terminal."""
        if ranks.rank() or not sys.stdout.isatty():
            yield
            return
        from rich import progress as rich

        description = rich.TextColumn("{task.description}")
        columns = rich.BarColumn(), rich.MofNCompleteColumn(), description, rich.TimeRemainingColumn()
        with rich.Progress(*columns, speed_estimate_period=600) as self._bar:
            self._bar.add_task("", total=self._total, completed=self._progress.iteration)
            yield
        self._bar = None

    def step(self, result: StepResult, lr: float, work: Work) -> None:
        """Add a step to the running sums, and write a line of metrics at each `--log-interval`."""
        sums = self._progress.unlogged
        iteration = self._progress.iteration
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
        if ranks.rank() == 0:
            self._show(line, due or iteration in (self._first_iteration + 1, self._total))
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
        elif worth_a_line:
            pace = (time.monotonic() - self._started) / (iteration - self._first_iteration)
            parts = [f"iteration {iteration}/{self._total}", f"loss {line['loss']:.4f}", f"lr {line['lr']:.2e}"]
            if line["loss_scale"] != 1:
                parts.append(f"loss scale {line['loss_scale']:g}")
            if line["skipped"]:
                parts.append(f"{line['skipped']} skipped")
            if line["retries"]:
                parts.append(f"{line['retries']} {'retry' if line['retries'] == 1 else 'retries'}")
            parts += [speed, f"{line['model_flops_per_second'] / 1e9:,.1f} GFLOP/s"]
            parts.append(f"peak {line['peak_memory_bytes'] / 2**30:.1f} GiB")
            left = timedelta(seconds=round(pace * max(0, self._total - iteration)))
            ranks.log(" | ".join([*parts, f"{left} left"]))

    def validation(self, title: str, metrics: Mapping[str, float]) -> None:
        ranks.log(f"{title}: {format_metrics(metrics)}")
        scalars = {f"valid_{name}": value for name, value in metrics.items()}
        self._record(VALIDATIONS, {"iteration": self._progress.iteration, **metrics}, scalars)

    def best_results(self) -> None:
        """Write the metrics of the best validation so far, if there has been one."""
        if best := self._progress.best:
            self.write(RESULTS, json.dumps({**best["metrics"], "type": "validation", "epoch": best["epoch"]}) + "\n")

    def close(self) -> None:
        if ranks.rank() == 0:
            self._files.close()


def format_metrics(metrics: Mapping[str, float]) -> str:
    return " | ".join(f"{name} {value:.4f}" for name, value in metrics.items())

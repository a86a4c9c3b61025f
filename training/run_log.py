"""What a run tells: a progress bar or plain lines, metrics.jsonl and TensorBoard events. Only rank 0 writes."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from arguments import Settings
from mastercopy import ranks
from mastercopy.device import peak_memory
from mastercopy.disk import replace_text
from mastercopy.errors import MastercopyError
from training.engine import Update
from training.job import Progress
from training.log_files import CONFIG, METRICS, VALIDATIONS, LogFiles
from training.origin import summary_folder


class Work(NamedTuple):
    """What all ranks together have trained on, and in what time."""

    tokens: float = 0
    flops: float = 0
    seconds: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(*map(sum, zip(self, other, strict=True)))


class RunLog:
    """All ranks call every method, so that a failed write stops them all."""

    def __init__(self, args: Settings, progress: Progress, total_iterations: int) -> None:
        self.folder = summary_folder(args)
        self._interval, self._progress, self._total = args.log_interval, progress, total_iterations
        self._first_iteration, self._started = progress.iteration, time.monotonic()
        self._unlogged_work = Work()
        self._bar: Any = None
        self._on_disk(self._claim, is_claimed=False)

    def _claim(self) -> None:
        self._files = LogFiles(self.folder)

    def begin(self, args: Settings, own_past: bool, finished: bool) -> None:
        """With `own_past`, the files that are there tell how this run got to its checkpoint."""

        def prepare() -> None:
            if not own_past or self._files.are_of_another_run(args.save):
                self._files.move_aside()
            elif not finished:
                self._files.rewind(self._progress.iteration, keep_copy=not args.resume)
            self._files.start_events(self._progress.iteration + 1)

        self._on_disk(prepare)
        self.write(CONFIG, json.dumps(args.flag_values(), indent=1) + "\n")

    def _on_disk(self, action: Callable[[], None], is_claimed: bool = True) -> None:
        with ranks.all_or_fail():
            try:
                if ranks.rank() == 0:
                    if is_claimed:
                        self._files.lock.renew()
                    action()
            except OSError as error:
                raise MastercopyError(
                    f"cannot write to {self.folder}: {error.strerror}. Check --summary-dir."
                ) from error

    def write(self, name: str, text: str) -> None:
        self._on_disk(lambda: replace_text(self.folder / name, text))

    def _record(self, name: str, line: Mapping[str, Any], scalars: Mapping[str, float]) -> None:
        def record() -> None:
            self._files.append(name, line)
            self._files.plot(self._progress.iteration, scalars)

        self._on_disk(record)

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

    def step(self, loss: float, lr: float, update: Update, work: Work) -> None:
        sums, iteration = self._progress.unlogged, self._progress.iteration
        counted = {"loss": loss, "losses": 1} if math.isfinite(loss) else {}
        for name, value in {**counted, "skipped": update.skipped, "retries": update.retries}.items():
            sums[name] = sums.get(name, 0) + value
        self._unlogged_work = done = self._unlogged_work.plus(work)
        due = iteration % self._interval == 0
        line = {
            "iteration": iteration,
            "loss": sums["loss"] / sums["losses"] if "loss" in sums else math.nan,
            "lr": lr,
            "grad_norm": update.grad_norm,
            "loss_scale": float(update.loss_scale),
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
            if line["retries"]:
                parts.append(f"{line['retries']} {'retry' if line['retries'] == 1 else 'retries'}")
            parts += [speed, f"{line['model_flops_per_second'] / 1e9:,.1f} GFLOP/s"]
            parts.append(f"peak {line['peak_memory_bytes'] / 2**30:.1f} GiB")
            left = timedelta(seconds=round(pace * max(0, self._total - iteration)))
            ranks.log(" | ".join([*parts, f"{left} left"]))

    def validation(self, title: str, metrics: Mapping[str, float]) -> None:
        ranks.log(f"{title}: {describe(metrics)}")
        scalars = {f"valid_{name}": value for name, value in metrics.items()}
        self._record(VALIDATIONS, {"iteration": self._progress.iteration, **metrics}, scalars)

    def close(self) -> None:
        if ranks.rank() == 0:
            self._files.close()


def describe(metrics: Mapping[str, float]) -> str:
    return " | ".join(f"{name} {value:.4f}" for name, value in metrics.items())

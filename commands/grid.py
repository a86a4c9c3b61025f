"""`mastercopy grid`: finetune once for each combination of settings, and summarise the runs."""

import argparse
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from urllib.parse import quote

from commands.grid_summary import FINAL_RESULTS, changed_inputs, summarise
from commands.launching import Ranks
from commands.reporting import show
from mastercopy.errors import MastercopyError, Parser, did_you_mean, printable, refuse_url, some_of
from mastercopy.runtime.messages import progress, quiet
from mastercopy.storage.location import Location
from training import signals
from training.output import outliving_its_reader

_FLAGS_FILE = "grid_flags.json"
# Stores --keep for a cell (one run of the grid) until it is pruned. A cell without this file is never pruned.
_KEEP_FILE = "grid_keep.txt"
_KEEP = ("all", "best", "winner")  # in order, from keeping most to keeping least
_RATES = ("6e-6", "1e-5", "2e-5")  # of the 2021 code's grid
_MOOT = ("--overwrite", "--resume-if-same")  # these flags have no effect, since grid runs always resume


@dataclass(frozen=True)
class _Cell:
    name: str
    flags: list[str]
    folder: Path  # where this run's logs and results go
    checkpoints: Location


def main(argv: Sequence[str]) -> None:
    epilog = "All other flags go to `mastercopy finetune`."
    parser = Parser("mastercopy grid", description=__doc__, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--lr", nargs="+", help="learning rates (6e-6 1e-5 2e-5, or around the task's own)")
    add("--seed", nargs="+", default=["1234", "5678", "3456"], help="seeds (1234 5678 3456)")
    add("--vary", action="append", default=[], metavar="FLAG=A,B", help="one more axis; a switch takes true,false")
    add("--ranks", type=int, default=1, metavar="N", help="processes of one cell (1)")
    add("--parallel", type=int, metavar="N", help="cells at a time (as many as the GPUs, or else the cores, allow)")
    keep = "which checkpoints to keep: all, each cell's best, or only the best cell's"
    add("--keep", choices=_KEEP, default="best", help=keep)
    add("--summarize", nargs="+", metavar="FOLDER", help="only summarise these existing run folders")
    add("--metric", help="the metric that the summary ranks by (the first)")
    options, flags = parser.parse_known_args(_with_config(argv))
    flags = [flag for flag in flags if flag != "--"]
    if options.summarize:
        if flags:
            raise MastercopyError(f"--summarize takes only --metric, not {flags[0]}.")
        for folder in options.summarize:
            refuse_url(folder, "--summarize")
        summarise(list(map(Path, options.summarize)), options.metric)
        return
    if options.ranks < 1 or (options.parallel is not None and options.parallel < 1):
        raise MastercopyError("--ranks and --parallel must be 1 or more.")
    with _world_of(options.ranks):
        cells = _cells(options, flags)
    for cell in cells:
        _check_unchanged(cell)
    waiting = [cell for cell in cells if not (cell.folder / FINAL_RESULTS).exists()]
    print(f"{len(cells)} cells, of which {len(cells) - len(waiting)} are finished.", flush=True)
    for cell in cells:
        _record_keep(cell, options.keep, cell in waiting)
    with outliving_its_reader():
        failed = _run(waiting, options.ranks, options.parallel)
    finished = [cell for cell in cells if cell not in failed]
    if finished:
        winner = summarise([cell.folder for cell in finished], options.metric)
        _prune_cells(finished, winner, has_failures=bool(failed))
    if failed:
        raise MastercopyError(f"{len(failed)} cell(s) failed: {some_of(c.name for c in failed)}. See log.txt in each.")


def _with_config(argv: Sequence[str]) -> Sequence[str]:
    """Expand `--config` files into flags, so that the grid can read its own options and detect changes."""
    if not any(word.startswith("--conf") for word in argv):
        return argv
    from arguments.config_file import split_config

    entries, rest = split_config(argv, lists=("lr", "seed"))
    return [*(word for entry in entries for word in entry.words), *rest]


@contextmanager
def _world_of(ranks: int) -> Iterator[None]:
    """Set WORLD_SIZE to `ranks` inside the block, since some flags' validity depends on it."""
    earlier = os.environ.copy()
    os.environ["WORLD_SIZE"] = str(ranks)
    try:
        yield
    finally:
        del os.environ["WORLD_SIZE"]
        os.environ.update(earlier)


def _cells(options: argparse.Namespace, flags: list[str]) -> list[_Cell]:
    from arguments import FINETUNE, parse
    from tasks.registry import task_defaults
    from training.run_log import summary_folder
    from utils import run_folder

    base = parse(FINETUNE, flags)
    _check_metric(options.metric, base.task, base.validation_metric)
    if base.save is None:
        raise MastercopyError("a grid resumes its cells from their checkpoints, so drop --no-save. See also --keep.")
    summaries, checkpoints = summary_folder(base), run_folder(base).path
    axes = []
    for axis in options.vary:
        name, _, values = axis.lstrip("-").partition("=")
        if not values:
            raise MastercopyError(f"--vary {axis} names no values. Write it as --vary pattern-id=0,1,2.")
        if name in ("lr", "seed"):
            raise MastercopyError(f"--vary {name}: list its values after --{name} instead.")
        if "false" in values.split(","):
            flags = [flag for flag in flags if flag != f"--{name}"]
        for task in values.split(",") if name == "task" else []:
            _check_metric(options.metric, task, base.validation_metric)
        axes.append([(name, value) for value in dict.fromkeys(values.split(","))])
    own_rate = task_defaults(base, has_lora=bool(base.lora_rank)).get("lr")
    rates = options.lr or ([f"{own_rate * factor:g}" for factor in (0.5, 1, 2)] if own_rate else _RATES)
    cells = []
    for lr, others, seed in product(dict.fromkeys(rates), product(*axes), dict.fromkeys(options.seed)):
        name = "-".join([lr, seed, *(f"{flag}={quote(value, safe='')}" for flag, value in others)])
        varied: list[str] = []
        for flag, value in others:
            varied += {"true": [f"--{flag}"], "false": []}.get(value, [f"--{flag}", value])
        run = ["--experiment-name", f"{base.experiment_name}/{name}", "--resume"]
        own = [*flags, *varied, "--lr", lr, "--seed", seed, *run]
        cells.append(_Cell(name, own, summaries / name, checkpoints / name))
    seen: dict[str, str] = {}
    for cell in cells:
        with quiet(), suppress(MastercopyError):  # invalid flags fail only their own run, later
            settings = json.dumps(parse(FINETUNE, cell.flags).flag_values() | {"experiment_name": None})
            if (twin := seen.setdefault(settings, cell.name)) != cell.name:
                sys.exit(printable(f"error: the cells {twin} and {cell.name} have the same settings. Drop one value."))
    return cells


def _check_metric(metric: str | None, task: str | None, validated_by: str | None) -> None:
    from tasks.registry import metric_names

    names = metric_names(task)
    if metric and metric not in (*names, validated_by):
        known = ", ".join(names) or "none"
        raise MastercopyError(f"--metric {metric} is not among those of {task}: {known}.{did_you_mean(metric, names)}")


def _check_unchanged(cell: _Cell) -> None:
    """Raise if this grid cell was started with other flags or data, as its results would not be comparable."""
    path = cell.folder / _FLAGS_FILE
    is_finished = (cell.folder / FINAL_RESULTS).exists()
    started = path.exists() and (is_finished or _has_saved(cell))
    before = json.loads(path.read_text()) if started else cell.flags
    before, now = ([flag for flag in flags if flag not in _MOOT] for flags in (before, cell.flags))
    if now != before:
        differing = [flag for flag in (*before, *now) if (flag in before) != (flag in now)]
        problem = f"{cell.folder} was run with other flags ({some_of(differing) or 'reordered'})"
        raise MastercopyError(f"{problem}. Restore them, or change --experiment-name.")
    if changed := changed_inputs(cell.folder):
        problem = f"{some_of(changed)} changed since {cell.folder} was run"
        raise MastercopyError(f"{problem}. Restore that, or change --experiment-name.")


def _slots(ranks: int, parallel: int | None) -> list[dict[str, str]]:
    """Return the environment variables (threads and GPUs) for each of the runs that go in parallel."""
    from mastercopy.runtime.device import env_for_gpus, visible_gpus
    from training.hardware import usable_cores

    gpus = visible_gpus()
    if gpus and len(gpus) < ranks:
        raise MastercopyError(f"--ranks {ranks} is more than the {len(gpus)} GPU(s).")
    cores = len(usable_cores())
    room = max(1, (len(gpus) or cores) // ranks)
    count = parallel or room
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // (count * ranks))))}
    if not gpus:
        return [threads] * count
    return [threads | env_for_gpus(gpus[slot % room * ranks :][:ranks]) for slot in range(count)]


def _run(waiting: list[_Cell], ranks: int, parallel: int | None) -> list[_Cell]:
    """Run the waiting cells, several at a time, and return those that failed."""
    free = _slots(ranks, parallel)
    failed = []
    running: dict[Ranks, tuple[_Cell, dict[str, str]]] = {}
    received_at: list[float] = []  # the arrival time of each stop signal

    def stop(number: int, _: object) -> None:
        received_at.append(time.monotonic())
        is_second_ctrl_c = number == signal.SIGINT and received_at[-1] - received_at[0] > signals.ECHO_SECONDS
        for job in running:
            # Avoid SIGTERM: the terminal already sent the children Ctrl-C, so they would take it as a second one.
            job.send_signal(signal.SIGKILL if is_second_ctrl_c else signal.SIGUSR1)

    for number in signals.handled():
        signal.signal(number, stop)
    while running or (waiting and not received_at):
        if waiting and free and not received_at:
            cell, slot = waiting.pop(0), free.pop()
            running[_start(cell, ranks, slot)] = cell, slot
        for job, (cell, slot) in list(running.items()):
            if (status := job.status()) is not None:
                del running[job]
                free.append(slot)
                log = (cell.folder / "log.txt").read_text(errors="replace").strip().split("\n")
                if status == 0 and (cell.folder / FINAL_RESULTS).exists():
                    warnings = dict.fromkeys(line for line in log if line.startswith("WARNING: "))
                    show(f"{cell.name}: finished", *warnings)
                elif not received_at:
                    failed.append(cell)
                    show(f"{cell.name}: FAILED with status {status}: {log[-1]}")
        time.sleep(0.05)
    if received_at:
        raise MastercopyError("the grid was interrupted. Run the same command to continue.")
    return failed


def _start(cell: _Cell, ranks: int, environment: dict[str, str]) -> Ranks:
    cell.folder.mkdir(parents=True, exist_ok=True)
    # If grid_flags.json is missing, --resume-if-same compares the flags with the checkpoint's instead.
    is_unrecorded = not (cell.folder / _FLAGS_FILE).exists() and _has_saved(cell)
    flags = ["--resume-if-same" if flag == "--resume" and is_unrecorded else flag for flag in cell.flags]
    (cell.folder / _FLAGS_FILE).write_text(json.dumps(cell.flags))
    show(f"{cell.name}: started, logging to {cell.folder / 'log.txt'}")
    with (cell.folder / "log.txt").open("a") as log:
        return Ranks(["finetune", *flags], ranks, environment, log)


def _has_saved(cell: _Cell) -> bool:
    from mastercopy.runs.locating import run_at
    from mastercopy.runs.store import TRACKER

    return run_at(cell.checkpoints).read_tracker(TRACKER) is not None


def _recorded_keep(cell: _Cell) -> str | None:
    path = cell.folder / _KEEP_FILE
    keep = path.read_text(errors="replace").strip() if path.exists() else None
    return keep if keep in _KEEP else None


def _record_keep(cell: _Cell, keep: str, is_waiting: bool) -> None:
    """Store `--keep` for a new or unpruned cell. If an earlier command's value keeps more, that value stays."""
    earlier = _recorded_keep(cell)
    if earlier or (is_waiting and not _has_saved(cell)):
        cell.folder.mkdir(parents=True, exist_ok=True)
        (cell.folder / _KEEP_FILE).write_text(min(keep, earlier or keep, key=_KEEP.index))


def _prune_cells(finished: Sequence[_Cell], winner: Path, has_failures: bool) -> None:
    """Prune each finished cell's checkpoints only once, so a later command never deletes what was kept."""
    from mastercopy.runs.locating import run_at
    from mastercopy.runs.tags import BEST
    from mastercopy.runtime import ranks

    def has_best(cell: _Cell) -> bool:
        return run_at(cell.checkpoints).describe(BEST) is not None

    def prune(cell: _Cell, keep_best: bool) -> None:
        run = run_at(cell.checkpoints)
        try:
            with run.locked():
                run.track(BEST)
                run.prune(keep=0, spare=BEST)
                if not keep_best:
                    run.forget()
                    run.remove(BEST)
        except (MastercopyError, OSError) as error:
            ranks.warn(f"the checkpoints of {cell.name} could not be pruned: {error}")

    has_weights = any(cell.folder == winner and has_best(cell) for cell in finished)
    if has_failures:
        progress.info("Notice: this ranking lacks the cells that failed, so the winner is not known yet.")
    elif not has_weights and any(map(has_best, finished)):
        progress.info("Notice: the best cell has no `best` checkpoint, so those of the others are kept.")
    for cell in finished:
        if not (keep := _recorded_keep(cell)):
            continue
        if keep != "all" and has_best(cell):
            prune(cell, keep_best=keep != "winner" or cell.folder == winner or has_failures or not has_weights)
        if not (keep == "winner" and has_failures):
            (cell.folder / _KEEP_FILE).unlink()

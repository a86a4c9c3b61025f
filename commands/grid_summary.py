"""Reading finished runs, and summarising them in a table, a CSV file and a plot, with their seeds averaged."""

import csv
import json
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from commands.reporting import show, table
from data_utils.readers.json_files import read_object
from data_utils.readers.spreadsheets import escape_formula
from mastercopy.errors import MastercopyError, printable
from mastercopy.runtime.messages import progress
from mastercopy.storage.disk import checksum
from tasks.metrics import baseline_answer, merit

# These flags differ between runs, but are never an axis of the grid.
_INCIDENTAL = {
    *("seed", "experiment_name", "save", "summary_dir", "log_dir", "resume", "overwrite", "load", "train_iters"),
    *("local_rank", "rank", "master_port", "iteration", "train_iters_per_epoch", "global_batch_size"),
    *("report_to", "_origin", "resume_if_same", "no_save"),
}
FINAL_RESULTS = "test_results.json"


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    results: dict[str, Any]
    provenance: dict[str, Any]  # empty for runs of release 0.1.0 or of the 2021 code
    fixes_global_batch: bool  # whether it was started with --global-batch-size

    @property
    def split(self) -> str:
        """Return the split that the results came from: "validation", "test", or "final" if unknown."""
        if self.results.get("type") != "test" or self.settings.get("eval_valid"):
            return "validation"
        return str(self.results.get("split", "final"))

    def majority_score(self, metric: str) -> float | None:
        """Return the majority-class baseline for `metric`, on the same split as the run's results."""
        return self.provenance.get("majority_class", {}).get(self.results.get("type"), {}).get(metric)

    def learnt_nothing(self) -> bool:
        if self.provenance:
            return self.provenance.get("updates") == 0
        log = self.folder / "log.txt"
        return log.is_file() and b"nothing was learnt" in log.read_bytes()


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read the finished runs. Each path is a run's folder, or a folder of such folders."""
    found: list[Path] = []
    for path in paths:
        inside = [path] if _has_results(path) else sorted(filter(_has_results, path.glob("*/")))
        if not inside and not path.is_file():
            progress.info(f"Notice: {printable(path)} holds no results, and is left out.")
        found += inside
    if not found:
        raise MastercopyError("none of the folders holds a results.json. Give the runs/<name> folder of a grid.")
    return [_read_run(folder) for folder in dict.fromkeys(found)]


def _has_results(folder: Path) -> bool:
    return not folder.name.startswith("superseded-") and any(folder.glob("*results.json"))


def _read_run(folder: Path) -> Run:
    """Read one run. If it has no config.json, take its settings from the folder's name, `<lr>-<seed>`."""
    results = folder / "results.json" if (folder / "results.json").exists() else folder / FINAL_RESULTS
    lr, _, seed = folder.name.rpartition("-")
    has_config = (folder / "config.json").exists()
    settings: dict[str, Any] = read_object(folder / "config.json") if has_config else {"lr": lr, "seed": seed}
    provenance = _read_provenance(folder)
    given = settings.get("global_batch_size")
    settings["global_batch_size"] = given or provenance.get("global_batch_size")
    return Run(folder, settings, read_object(results), provenance, fixes_global_batch=bool(given))


def _read_provenance(folder: Path) -> dict[str, Any]:
    return read_object(folder / "provenance.json") if (folder / "provenance.json").exists() else {}


def changed_inputs(folder: Path) -> list[str]:
    """Return the task's files that have changed since the finished run in `folder` read them."""
    files = _read_provenance(folder).get("files", {})
    return [name for name, recorded in files.items() if Path(name).is_file() and checksum(Path(name)) != recorded]


def summarise(paths: Sequence[Path], metric: str | None) -> Path:
    """Print a table, write grid.csv and grid.png, and return the best setting's best run."""
    runs = read_runs(paths)
    metrics = _common_metrics(runs)
    metric = metric or runs[0].settings.get("validation_metric") or next(iter(metrics), "")
    if metric not in metrics:
        raise MastercopyError(f"{runs[0].folder} has no metric {metric!r}. It has: {', '.join(metrics) or 'none'}.")
    axes, all_groups = _group_by_setting(runs)
    groups = _without_untrained(all_groups)
    _print_table(groups, metrics, metric)
    means = {setting: _mean_and_deviation(group, metric)[0] for setting, group in groups.items()}
    # A setting with a seed that learnt nothing can win only if every setting has such a seed.
    complete = [setting for setting in groups if len(groups[setting]) == len(all_groups[setting])]
    setting = max(complete or groups, key=lambda setting: merit(metric, means[setting]))
    best = _best_of(groups[setting], metric)
    show(f"Best cell: {best.folder.name}, with {metric} {best.results[metric]:.4f}")
    show(f"It is the best seed of {setting}, the setting with the best mean ({means[setting]:.4f}).")
    if poor := [each for each, group in groups.items() if _is_no_better_than_majority(group, metric)]:
        which = "every setting" if len(poor) == len(groups) else ", ".join(poor)
        notice = f"the mean {metric} of {which} is no better than always giving {baseline_answer(metric)}"
        progress.info(printable(f"Notice: {notice}."))
    target = Path(os.path.commonpath([run.folder.absolute().parent for run in runs]))
    _write_csv(target / "grid.csv", [run for group in groups.values() for run in group], axes, metrics)
    plot(groups, metric, target.name).savefig(target / "grid.png", dpi=120)
    show(f"Wrote {target / 'grid.csv'} and {target / 'grid.png'}")
    return best.folder


def _common_metrics(runs: Sequence[Run]) -> list[str]:
    """Return the first run's metrics, after checking that all runs have them, from the same kind of evaluation."""
    metrics = [name for name in runs[0].results if name not in ("type", "split", "epoch")]
    for run in runs:
        if not all(isinstance(run.results.get(name), int | float) for name in metrics):
            raise MastercopyError(f"{run.folder} lacks one of {', '.join(metrics)}. Summarise one task at a time.")
    if len({run.results.get("type") for run in runs}) > 1:
        raise MastercopyError("some of the runs have validation scores and some only final ones. Summarise them apart.")
    if {"validation", "test"} <= {run.split for run in runs}:
        raise MastercopyError("some of the runs have validation scores and some test scores. Summarise them apart.")
    return metrics


def _group_by_setting(runs: Sequence[Run]) -> tuple[list[str], dict[str, list[Run]]]:
    """Return the flags in which the runs differ, and the runs grouped by their values of those flags."""
    axes = _varied_flags(runs) or ["lr"]
    groups: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: [_sort_key(run.settings.get(axis)) for axis in axes]):
        setting = " ".join(f"{axis}={run.settings.get(axis)}" for axis in axes)
        groups.setdefault(setting, []).append(run)
    for group in groups.values():
        for one, other in pairwise(run for run in group if run.provenance):
            first, second = (run.provenance.get("data", {}) for run in (one, other))
            if differing := [name for name in first if first[name] != second.get(name)]:
                problem = f"{one.folder} and {other.folder} differ in {', '.join(differing)}"
                raise MastercopyError(f"{problem}, and cannot be averaged. Summarise one task at a time.")
    return axes, groups


def _varied_flags(runs: Sequence[Run]) -> list[str]:
    def count_distinct(subset: Sequence[Run], names: Sequence[str]) -> int:
        return len({json.dumps([run.settings.get(name) for name in names]) for run in subset})

    known_to_all = [name for name in runs[0].settings if all(name in run.settings for run in runs)]
    counts_iterations = all(run.settings.get("epochs", 0) is None for run in runs)
    incidental = _INCIDENTAL - ({"train_iters"} if counts_iterations else set())
    axes = [name for name in known_to_all if name not in incidental and count_distinct(runs, [name]) > 1]
    # With --global-batch-size, accumulation depends on the rank count. It is an axis only if the grid varies it.
    others = [name for name in axes if name != "gradient_accumulation_steps"]
    is_told_apart = count_distinct(runs, [*others, "global_batch_size", "seed"]) == len(runs)
    if is_told_apart and all(run.fixes_global_batch for run in runs):
        axes = others
    # Without --global-batch-size, the number of ranks changes the global batch.
    known = [run for run in runs if run.settings["global_batch_size"]]
    with_batch = [*axes, "global_batch_size"]
    return with_batch if count_distinct(known, with_batch) > count_distinct(known, axes) else axes


def _without_untrained(groups: dict[str, list[Run]]) -> dict[str, list[Run]]:
    untrained = [run for runs in groups.values() for run in runs if run.learnt_nothing()]
    kept = {setting: [run for run in runs if run not in untrained] for setting, runs in groups.items()}
    if not any(kept.values()):
        problem = "no cell learnt anything, so there is nothing to rank"
        raise MastercopyError(f"{problem}: every step was skipped or had a rate of 0. See log.txt in each.")
    for run in untrained:
        name = printable(run.folder.name)
        progress.info(f"Notice: {name} learnt nothing, and is left out: no update changed its weights.")
    return {setting: runs for setting, runs in kept.items() if runs}


def _is_no_better_than_majority(runs: Sequence[Run], metric: str) -> bool:
    gains = [run.results[metric] - score for run in runs if (score := run.majority_score(metric)) is not None]
    return bool(gains) and merit(metric, statistics.fmean(gains)) < 1e-6


def _split_of(groups: dict[str, list[Run]]) -> str:
    splits = {run.split for runs in groups.values() for run in runs}
    return splits.pop() if len(splits) == 1 else "final"


def _best_of(runs: Sequence[Run], metric: str) -> Run:
    return max(sorted(runs, key=lambda run: run.folder), key=lambda run: merit(metric, run.results[metric]))


def _sort_key(value: Any) -> tuple[float, str]:
    try:
        return float(value), ""
    except (TypeError, ValueError):
        return 0.0, str(value)


def _mean_and_deviation(runs: Sequence[Run], metric: str) -> tuple[float, float]:
    values = [run.results[metric] for run in runs]
    if not all(map(math.isfinite, values)):
        return sum(values), math.nan
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def _print_table(groups: dict[str, list[Run]], metrics: Sequence[str], ranked: str) -> None:
    rows = [["setting", "seeds", *(f"{name} (mean ± sd)" for name in metrics), f"median {ranked}", f"best {ranked}"]]
    for setting, runs in groups.items():
        spreads = ["{:.3f} ± {:.3f}".format(*_mean_and_deviation(runs, name)) for name in metrics]
        median = statistics.median(run.results[ranked] for run in runs)
        best = _best_of(runs, ranked).results[ranked]
        rows.append([setting, str(len(runs)), *spreads, f"{median:.3f}", f"{best:.3f}"])
    print("", printable(f"{_split_of(groups).capitalize()} scores:"), *table(rows), sep="\n")


def _as_cell(value: Any) -> Any:
    return printable(escape_formula(value)) if isinstance(value, str) else value


def _write_csv(path: Path, runs: Sequence[Run], axes: Sequence[str], metrics: Sequence[str]) -> None:
    rows: list[list[Any]] = [["run", *axes, "seed", *metrics, "epoch", "split"]]
    for run in runs:
        settings = map(run.settings.get, [*axes, "seed"])
        results = map(run.results.get, [*metrics, "epoch"])
        rows.append([run.folder.name, *settings, *results, run.split])
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_as_cell, row) for row in rows)


def plot(groups: dict[str, list[Run]], metric: str, name: str) -> Any:
    """Plot each setting's scores, with a line at the majority-class baseline. Return the figure."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2 + 0.4 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, runs in enumerate(groups.values()):
        mean, deviation = _mean_and_deviation(runs, metric)
        axes.errorbar(mean, row, xerr=deviation, fmt="s", color="C0", capsize=4)
        axes.plot([run.results[metric] for run in runs], [row] * len(runs), ".", color="C1", zorder=3)
    axes.set_yticks(range(len(groups)), list(map(printable, groups)), parse_math=False)
    axes.set(xlabel=f"{printable(metric)}: each seed, and mean ± standard deviation", ylim=(len(groups) - 0.5, -0.5))
    runs = [run for group in groups.values() for run in group]
    tasks = ", ".join(dict.fromkeys(Path(str(run.settings["task"])).stem for run in runs if run.settings.get("task")))
    split = _split_of(groups)
    figure.suptitle(printable(f"{name}: {split} {metric}{f' on {tasks}' if tasks else ''}"), parse_math=False)
    if baselines := sorted({score for run in runs if (score := run.majority_score(metric)) is not None}):
        for score in baselines:
            axes.axvline(score, color="gray", linestyle="--", label=f"always {baseline_answer(metric)} ({score:.4g})")
        figure.legend(loc="outside lower right", frameon=False)
    return figure

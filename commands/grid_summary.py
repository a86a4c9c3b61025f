"""A table, a CSV and a plot of finished runs, with the seeds of each setting taken together."""

import csv
import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commands.reporting import table
from mastercopy.errors import MastercopyError, printable

# These differ between runs without being a setting that is compared.
_INCIDENTAL = {
    *("seed", "experiment_name", "save", "summary_dir", "log_dir", "resume", "overwrite", "load", "train_iters"),
    *("local_rank", "rank", "master_port", "iteration", "train_iters_per_epoch"),
}


@dataclass(frozen=True)
class _Run:
    folder: Path
    settings: dict[str, Any]
    results: dict[str, Any]


def _read(folder: Path) -> _Run:
    from data_utils.json_files import read_object

    results = folder / "results.json" if (folder / "results.json").exists() else folder / "test_results.json"
    lr, _, seed = folder.name.rpartition("-")
    has_config = (folder / "config.json").exists()
    return _Run(
        folder,
        read_object(folder / "config.json") if has_config else {"lr": lr, "seed": seed},
        read_object(results),
    )


def _find(paths: Sequence[Path]) -> list[Path]:
    def has_results(folder: Path) -> bool:
        return not folder.name.startswith("superseded-") and any(folder.glob("*results.json"))

    found: list[Path] = []
    for path in paths:
        inside = [path] if has_results(path) else sorted(filter(has_results, path.glob("*/")))
        if not inside and not path.is_file():
            print(f"Notice: {printable(path)} holds no results, and is left out.")
        found += inside
    if not found:
        raise MastercopyError("none of the folders holds a results.json. Give the runs/<name> folder of a grid.")
    return list(dict.fromkeys(found))


def summarise(paths: Sequence[Path], metric: str | None) -> Path:
    """Gives the folder of the best run."""
    runs = [_read(folder) for folder in _find(paths)]
    metrics = [name for name in runs[0].results if name not in ("type", "epoch")]
    metric = metric or runs[0].settings.get("validation_metric") or next(iter(metrics), "")
    if metric not in metrics:
        raise MastercopyError(f"{runs[0].folder} has no metric {metric!r}. It has: {', '.join(metrics) or 'none'}.")
    for run in runs:
        if not all(isinstance(run.results.get(name), int | float) for name in metrics):
            raise MastercopyError(f"{run.folder} lacks one of {', '.join(metrics)}. Summarise one task at a time.")
    if len(kinds := {str(run.results.get("type")) for run in runs}) > 1:
        raise MastercopyError("some of the runs have validation scores and some only final ones. Summarise them apart.")
    if kinds == {"test"}:
        print("Notice: the runs did not validate, so these are the scores of their final evaluation.")
    names = [name for name in runs[0].settings if name not in _INCIDENTAL]
    axes = [name for name in names if len({json.dumps(run.settings.get(name)) for run in runs}) > 1] or ["lr"]
    groups: dict[str, list[_Run]] = {}
    for run in sorted(runs, key=lambda run: [_sort_key(run.settings.get(axis)) for axis in axes]):
        groups.setdefault(" ".join(f"{axis}={run.settings.get(axis)}" for axis in axes), []).append(run)
    best = max(sorted(runs, key=lambda run: run.folder), key=lambda run: run.results[metric])
    _print_table(groups, metrics, metric)
    print(f"Best cell: {printable(best.folder.name)}, with {metric} {best.results[metric]:.4f}")
    target = Path(os.path.commonpath([run.folder.absolute().parent for run in runs]))
    _write_csv(target / "grid.csv", [run for group in groups.values() for run in group], axes, metrics)
    _plot(target / "grid.png", groups, metric)
    print(f"Wrote {target / 'grid.csv'} and {target / 'grid.png'}")
    return best.folder


def _sort_key(value: Any) -> tuple[float, str]:
    try:
        return float(value), ""
    except (TypeError, ValueError):
        return 0.0, str(value)


def _mean_and_deviation(runs: Sequence[_Run], metric: str) -> tuple[float, float]:
    values = [run.results[metric] for run in runs]
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def _print_table(groups: dict[str, list[_Run]], metrics: Sequence[str], ranked: str) -> None:
    rows = [["setting", "seeds", *(f"{name} (mean ± sd)" for name in metrics), f"median {ranked}", f"best {ranked}"]]
    for setting, runs in groups.items():
        spreads = ["{:.3f} ± {:.3f}".format(*_mean_and_deviation(runs, name)) for name in metrics]
        values = [run.results[ranked] for run in runs]
        rows.append([setting, str(len(runs)), *spreads, f"{statistics.median(values):.3f}", f"{max(values):.3f}"])
    print("", *map(printable, table(rows)), sep="\n")


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _write_csv(path: Path, runs: Sequence[_Run], axes: Sequence[str], metrics: Sequence[str]) -> None:
    rows: list[list[Any]] = [["run", *axes, "seed", *metrics, "epoch"]]
    for run in runs:
        rows.append(
            [run.folder.name, *map(run.settings.get, [*axes, "seed"]), *map(run.results.get, [*metrics, "epoch"])]
        )
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _plot(path: Path, groups: dict[str, list[_Run]], metric: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.5 + 0.4 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for row, runs in enumerate(groups.values()):
        mean, deviation = _mean_and_deviation(runs, metric)
        axes.errorbar(mean, row, xerr=deviation, fmt="s", color="C0", capsize=4)
        axes.plot([run.results[metric] for run in runs], [row] * len(runs), ".", color="C1", zorder=3)
    axes.set_yticks(range(len(groups)), list(groups), parse_math=False)
    axes.set(xlabel=f"{metric}: each seed, and mean ± standard deviation", ylim=(len(groups) - 0.5, -0.5))
    figure.savefig(path, dpi=120)

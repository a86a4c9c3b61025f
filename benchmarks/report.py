"""Showing a comparison as a Markdown table, and training comparisons as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.harness import Comparison, Turn
from benchmarks.ratios import Ratio
from benchmarks.steps import LIMIT

Measured = Mapping[str, Sequence[Turn]]


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _values(comparison: Comparison, turns: Sequence[Turn]) -> list[float]:
    """Return each turn's rate, or its seconds if the comparison has no unit."""
    return [turn.amount / turn.seconds if comparison.unit else turn.seconds for turn in turns]


def _flop_rates(turns: Sequence[Turn]) -> list[float]:
    return [(turn.flops or 0) / turn.seconds for turn in turns]


def _baseline(comparison: Comparison, measured: Measured) -> str:
    """Return the name of the contender that the ratios are to."""
    names = [each.name for each in comparison.contenders if each.is_baseline] or [comparison.contenders[0].name]
    return max(names, key=lambda name: median(turn.amount / turn.seconds for turn in measured[name]))


def table(comparison: Comparison, measured: Measured) -> str:
    first = next(iter(measured.values()))
    baseline = _baseline(comparison, measured)
    unit = f"{comparison.unit}/s" if comparison.unit else "seconds"
    lines = [f"| {comparison.title} | {unit} | Range | Ratio | MiB | |", "|---|--:|--:|--:|--:|---|"]
    for name, turns in measured.items():
        if name == LIMIT:
            continue
        values = _values(comparison, turns)
        notes = [turns[-1].note]
        if LIMIT in measured and turns[0].flops:
            limit = _flop_rates(measured[LIMIT])
            notes.append(f"{Ratio.of(_flop_rates(turns), limit).median:.0%} of {median(limit) / 1e9:,.0f} GFLOP/s")
        if turns[0].result and turns is not first:
            difference = max(abs(one - other) for one, other in zip(turns[0].result, first[0].result, strict=True))
            notes.append(f"scores within {difference:.0e}")
        spread = f"{_format_number(min(values))} to {_format_number(max(values))}" if len(values) > 1 else ""
        ratio = "1" if name == baseline else str(Ratio.of(values, _values(comparison, measured[baseline])))
        memory = f"{max(turn.memory or 0 for turn in turns) >> 20:,}"
        cells = [name, _format_number(median(values)), spread, ratio, memory, "; ".join(filter(None, notes))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results: Sequence[tuple[Comparison, Measured]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.8 * len(results)), layout="constrained")
    for axes, (comparison, measured) in zip(figure.subplots(len(results), squeeze=False).flat, results, strict=True):
        for name in reversed([name for name in measured if name != LIMIT]):
            values = _values(comparison, measured[name])
            middle = median(values)
            colour = "#1f6fb2" if name.startswith("mastercopy") else "#b0b0b0"
            axes.barh(name, middle, xerr=[[middle - min(values)], [max(values) - middle]], color=colour)
        axes.set_title(f"{comparison.title} ({comparison.unit + '/s' if comparison.unit else 'seconds'})", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)

"""Run mastercopy and its peers in turn on the same work, and print what each took."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import chat, dcp, inference, memory, muon, reading, rte, steps, storage, tables
from benchmarks.harness import Comparison, Measured, Turn, compare
from benchmarks.ratios import CONFIDENCE, Ratio
from benchmarks.subjects import POSITIONS, Setup
from mastercopy.runtime.device import device_name, has_gpu, is_ampere_or_later

_TRAINING = (rte.finetune, steps.pretrain, steps.precision, steps.ranks)
_STORAGE = (storage.save, dcp.fsdp, storage.checks, storage.sizes, storage.bucket, storage.average)
_OTHERS = (steps.deterministic, muon.muon, memory.memory, inference.choices, inference.decode, *_STORAGE, reading.read)
_PRETRAINED = (rte.llama, rte.frozen, chat.chat, chat.prepare, tables.tables, tables.rows)
BENCHMARKS = {each.__name__: each for each in (*_TRAINING, *_PRETRAINED, *_OTHERS)}
_NEED_SUPERGLUE = {"choices", "read", "llama", "frozen"}
_NEED_CHATS = {"chat", "prepare"}
_NEED_TABLES = {"tables", "rows"}
_ON_A_GPU: dict[str, Any] = {"precision": "bf16", "batch_size": 16, "seq_length": 1024, "steps": 20}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _flop_rates(turns: Sequence[Turn]) -> list[float]:
    return [(turn.flops or 0) / turn.seconds for turn in turns]


def _table(comparison: Comparison, measured: Measured) -> str:
    first = next(iter(measured.values()))
    baseline = comparison.baseline(measured)
    unit = f"{comparison.unit}/s" if comparison.unit else "seconds"
    title = f"{comparison.title}, {len(first)} turn(s)"
    lines = [f"| {title} | {unit} | Range | Ratio | MiB | |", "|---|--:|--:|--:|--:|---|"]
    for name, turns in measured.items():
        if name == steps.LIMIT:
            continue
        values = comparison.values(turns)
        notes = [turns[-1].note]
        if steps.LIMIT in measured and turns[0].flops:
            limit = _flop_rates(measured[steps.LIMIT])
            notes.append(f"{Ratio.of(_flop_rates(turns), limit).median:.0%} of {median(limit) / 1e9:,.0f} GFLOP/s")
        if turns[0].result and turns is not first:
            difference = max(abs(one - other) for one, other in zip(turns[0].result, first[0].result, strict=True))
            notes.append(f"scores within {difference:.0e}")
        spread = f"{_format_number(min(values))} to {_format_number(max(values))}" if len(values) > 1 else ""
        ratio = "1" if name == baseline else str(comparison.ratio(name, measured))
        memory = f"{max(turn.memory or 0 for turn in turns) >> 20:,}"
        cells = [name, _format_number(median(values)), spread, ratio, memory, "; ".join(filter(None, notes))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _plot(results: Sequence[tuple[Comparison, Measured]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.8 * len(results)), layout="constrained")
    for axes, (comparison, measured) in zip(figure.subplots(len(results), squeeze=False).flat, results, strict=True):
        for name in reversed([name for name in measured if name != steps.LIMIT]):
            values = comparison.values(measured[name])
            middle = median(values)
            colour = "#1f6fb2" if name.startswith("mastercopy") else "#b0b0b0"
            axes.barh(name, middle, xerr=[[middle - min(values)], [max(values) - middle]], color=colour)
        axes.set_title(f"{comparison.title} ({comparison.unit + '/s' if comparison.unit else 'seconds'})", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--superglue", type=Path, default=Path("data"), help="the folder of RTE, COPA and ReCoRD")
    parser.add_argument("--chats", type=Path, default=Path("alpaca_en.json"), help="a file of conversations")
    parser.add_argument("--corpus", type=Path, default=Path("corpus.txt"), help="a text of about a megabyte")
    parser.add_argument("--tables", type=Path, default=Setup.tables, help="the folder of banking77 and stsb")
    parser.add_argument("--layers", type=int, default=Setup.layers, help="the model's number of layers")
    parser.add_argument("--width", type=int, default=Setup.width, help="the model's hidden size; a multiple of 64")
    parser.add_argument("--llama", default=Setup.llama, help="the Llama of `llama` and `frozen`, by name or folder")
    parser.add_argument("--batch-size", type=int, help="sequences in a pretraining step: 4, and on a GPU 16")
    parser.add_argument("--seq-length", type=int, help="their length: 256, and on a GPU 1024")
    parser.add_argument("--dropout", type=float, help="of every contender that trains: 0.1")
    parser.add_argument("--steps", type=int, help="steps in a turn: 1, and on a GPU 20; above 1, RTE takes an epoch")
    parser.add_argument(
        "--turns", type=int, help="measurements of each contender; by default, until training's ratios are within 5%%"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--compile-ours", action="store_true", help="time our --compile on a CPU too")
    parser.add_argument("--plot", type=Path, help="draw the training speeds into this PNG file")
    parser.add_argument("--baseline", type=Path, help="another checkout, whose programs `memory` runs too")
    options = parser.parse_args()
    names = options.names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(BENCHMARKS)}")
    if _NEED_SUPERGLUE & set(names) and not (options.superglue / "RTE").is_dir():
        parser.error(f"there is no {options.superglue / 'RTE'}. Give SuperGLUE's folder to --superglue")
    if _NEED_CHATS & set(names) and not options.chats.is_file():
        parser.error(f"there is no {options.chats}. Give a file of conversations to --chats")
    if "muon" in names and not options.corpus.is_file():
        parser.error(f"there is no {options.corpus}. Give a text to --corpus")
    if _NEED_TABLES & set(names) and not (options.tables / "banking77").is_dir():
        parser.error(f"there is no {options.tables / 'banking77'}. Give its folder to --tables")
    if options.plot and not any(BENCHMARKS[name] in _TRAINING for name in names):
        parser.error("--plot draws only benchmarks of training, and none is named")
    if options.compile_ours and options.no_compile:
        parser.error("--compile-ours and --no-compile exclude each other")
    if options.baseline and not ("memory" in names and (options.baseline / "pretrain_gpt2.py").is_file()):
        parser.error("--baseline must be a checkout of mastercopy, and needs the benchmark `memory`")
    baseline = options.baseline and options.baseline.resolve()
    setup = Setup(options.superglue.resolve(), options.layers, options.width, not options.no_compile)
    setup = replace(setup, baseline=baseline, compiles_ours=setup.compiled and (has_gpu() or options.compile_ours))
    setup = replace(setup, llama=str(Path(options.llama).resolve()) if Path(options.llama).is_dir() else options.llama)
    setup = replace(setup, chats=options.chats.resolve(), tables=options.tables.resolve())
    setup = replace(setup, corpus=options.corpus.resolve())
    for name in ("layers", "width", "batch_size", "seq_length", "steps", "turns"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    if options.width % 64:
        parser.error("--width must be a multiple of 64, the size of a head")
    if (options.seq_length or 0) > POSITIONS:
        parser.error(f"--seq-length must be at most {POSITIONS}")
    if not 0 <= (options.dropout or 0) < 1:
        parser.error("--dropout must be at least 0 and below 1")
    given = {name: getattr(options, name) for name in ("batch_size", "seq_length", "dropout", "steps")}
    chosen = {name: value for name, value in given.items() if value is not None}
    setup = replace(setup, **(_ON_A_GPU if is_ampere_or_later() else {}) | chosen)
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [device_name()]
    hardware = device_name() if has_gpu() else f"{torch.get_num_threads()} threads of {processors[0]}"
    print(f"PyTorch {torch.__version__} on {hardware}")
    print(f"A ratio is the median of the turns' ratios to the row marked 1, with its {CONFIDENCE:.0%} interval.")
    plotted = []
    for benchmark in map(BENCHMARKS.__getitem__, names):
        for comparison in benchmark(setup):
            with tempfile.TemporaryDirectory() as folder:
                turns = replace(comparison, turns=options.turns, most_turns=0) if options.turns else comparison
                measured = compare(turns, Path(folder))
            print(f"\n{_table(comparison, measured)}", flush=True)
            if options.plot and benchmark in _TRAINING:
                plotted.append((comparison, measured))
                _plot(plotted, options.plot)


if __name__ == "__main__":
    main()

"""`mastercopy predict`: label a file's rows with a finetuned model, or write a text for each."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from torch import nn

import mpu
from arguments import PREDICT, Settings, report_no_effect, report_unused_flags
from arguments.parser import flag_parser, read_flags, settings_of, with_values
from commands.reporting import RUN_OR_TAG_HELP
from data_utils.readers.files import lines_in_place, suffix_of
from data_utils.readers.records import DELIMITERS, holds_rows, read_rows
from data_utils.readers.row import Row
from data_utils.readers.row_writing import RowWriter, writer_for
from mastercopy.checkpoint.source import Source
from mastercopy.errors import MastercopyError, refuse_url
from mastercopy.runtime import ranks
from mastercopy.runtime.messages import quiet
from mastercopy.storage import partials
from tasks.evaluation import compare_with_majority
from tasks.prediction import INPUT_CUT, PREDICTION, PREDICTION_CUT, Item, Predictor, predictor_for
from tasks.recorded import recorded_task
from tasks.task import Task
from training.output import discard
from training.process import init_distributed, run_as_program
from training.resume import RunStart
from training.run_log import format_metrics
from utils import open_source

_BATCH_SIZE = 16
BATCHES_AT_ONCE = 8  # batches that each rank runs between writes to the output
_SURVEYED_AT_ONCE = 256
_SECONDS_BETWEEN_LINES = 60


def main(argv: Sequence[str]) -> None:
    parser = flag_parser(PREDICT, "--help-all" in argv)
    parser.usage = "%(prog)s CHECKPOINT INPUT [--output FILE] [flags]"
    parser.description = f"{__doc__} The checkpoint records its task, so the other flags are seldom needed."
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help=RUN_OR_TAG_HELP)
    add("input", metavar="INPUT", help="rows in CSV, TSV, Excel, JSON, Parquet or Arrow, or a text on each line")
    add("-o", "--output", metavar="FILE", help="a .csv, .tsv, .jsonl or .parquet file, if not standard output")
    standard_output = sys.stdout
    with run_as_program():
        given = read_flags(PREDICT, parser, argv)
        with redirect_stdout(sys.stderr):  # keep standard output for the predicted rows
            _predict(given, standard_output)


def _predict(given: dict[str, Any], standard_output: Any) -> None:
    overwrite = given.pop("overwrite", False)
    for name in ("checkpoint", "input", "output"):
        if name != "checkpoint":
            refuse_url(given.get(name), name.upper())
        if given.get(name) == "":
            raise MastercopyError(f"{name.upper()} is empty. Is a shell variable unset?")
    args = predict_settings(given)
    path, output = Path(given["input"]), given.get("output")
    init_distributed(args)
    usual_suffix = suffix_of(path) if suffix_of(path) in DELIMITERS else ".jsonl"
    writer = writer_for(output or f"output{usual_suffix}")
    if output:
        ranks.run_on_rank_0(lambda: _check_output(Path(output), path))
    elif overwrite:
        report_no_effect(["--overwrite"], "without --output")
    source, task, predictor = open_predictor(given["checkpoint"], args)
    with ranks.all_or_fail():
        total = _survey(path, args.data_encoding, predictor, writer)
        if output and not overwrite and ranks.rank() == 0:
            _refuse_to_replace(Path(output), writer, predictor.columns())

    model = load_model(source, task)
    at_once = BATCHES_AT_ONCE * args.batch_size * mpu.get_data_parallel_world_size()
    has_bar = sys.stderr.isatty() and bool(output or not standard_output.isatty())
    with _opened(output, standard_output) as file, _progress(total, has_bar) as advance:
        writer.begin(file, predictor.columns())
        chunks = _chunks(path, args.data_encoding, predictor, at_once)
        while items := _next_quietly(chunks):
            writer.write([row for row, _ in items], predictor.predict(model, items))
            advance(len(items))
        writer.end()

    ranks.log(f"Wrote {total:,} row(s) with predictions{f' to {output}' if output else ''}.")
    if count := predictor.shortened:
        ranks.log(f"Notice: the model read only a part of {count:,} row(s) that are too long. {INPUT_CUT} marks them.")
    if count := predictor.unfinished:
        ranks.log(f"Notice: {count:,} text(s) had not ended at their limit. {PREDICTION_CUT} marks them.")
    if predictor.labelled:
        metrics = predictor.metrics()
        ranks.log(f"Scores of the {predictor.labelled:,} that have labels: {format_metrics(metrics)}.")
        compare_with_majority(next(iter(metrics)), metrics, predictor.majority_metrics())


def predict_settings(given: dict[str, Any]) -> Settings:
    return with_values(settings_of(PREDICT, given), {"batch_size": given.get("batch_size", _BATCH_SIZE)})


def open_predictor(checkpoint: str, args: Settings) -> tuple[Source, Task, Predictor]:
    source = open_source(checkpoint, prefer_best=True, needs_optimizer=False, verifies_first=False)
    task = recorded_task(source, args)
    predictor = predictor_for(task)
    report_unused_flags(PREDICT, args.explicit, task.spec.flag_values(task.args), predictor.own_flags)
    return source, task, predictor


def load_model(source: Source, task: Task) -> nn.Module:
    return RunStart(task.args, pretrained=source).model_for_inference(task.model_spec)


def _check_output(output: Path, path: Path) -> None:
    if not os.access(output.resolve().parent, os.W_OK) or (output.exists() and not output.is_file()):
        raise MastercopyError(f"--output {output} cannot be written. Name a file in a folder that exists and is yours.")
    if output.exists() and path.exists() and output.samefile(path):
        raise MastercopyError(f"--output {output} is the input. Name another file.")


def _refuse_to_replace(output: Path, writer: RowWriter, added: Iterable[str]) -> None:
    """Refuse to overwrite a file, unless its columns show that it is an earlier prediction output."""
    if not output.exists() or not output.stat().st_size:
        return
    marks = (INPUT_CUT, PREDICTION_CUT)  # an earlier output may or may not have these columns
    ours = [name for name in added if name not in marks]
    names = []
    with suppress(MastercopyError, StopIteration), quiet():
        names = [name for name, _ in next(read_rows(output, PREDICTION)).cells if name not in marks]
    if names[-len(ours) :] != ours or not {(name, 0) for name in names[: -len(ours)]} <= writer.columns.keys():
        raise MastercopyError(f"{output} exists, and holds no such predictions. Name another file, or add --overwrite.")


def _chunks(path: Path, encoding: str, predictor: Predictor, size: int) -> Iterator[list[Item]]:
    """Read the input in lists of `size` rows. Each line of a plain text file is a row with one field."""
    keys = predictor.key_fields
    if holds_rows(path, encoding):
        rows = predictor.rows_of(path, encoding)
    else:
        ranks.log(f"Notice: {path} is read as plain text, with the {keys[0]!r} of one row on each line.")
        rows = (Row([(keys[0], line)], f"{path}, line {number}") for number, line in lines_in_place(path, encoding))
    items = predictor.read(rows)
    while chunk := list(islice(items, size)):
        yield chunk


def _survey(path: Path, encoding: str, predictor: Predictor, writer: RowWriter) -> int:
    """Validate and count all rows before the model is built, and let the writer collect their columns."""
    total = 0
    for items in _chunks(path, encoding, predictor, _SURVEYED_AT_ONCE):
        writer.survey([row for row, _ in items])
        predictor.survey(items)
        total += len(items)
    if not total:
        raise MastercopyError(f"{path} holds no rows.")
    writer.refuse_clashes(predictor.columns())
    return total


def _next_quietly(chunks: Iterator[list[Item]]) -> list[Item]:
    with quiet():  # `_survey` has already logged the file's notices
        return next(chunks, [])


@contextmanager
def _opened(output: str | None, standard_output: Any) -> Iterator[BinaryIO]:
    """Yield the output stream. A named file appears only when complete. Ranks other than 0 get /dev/null."""
    if ranks.rank():
        with open(os.devnull, "wb") as nowhere:
            yield nowhere
    elif output is None:
        try:
            yield standard_output.buffer
        except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
            discard(standard_output.fileno())
            raise SystemExit(128 + signal.SIGPIPE) from None
    else:
        target = Path(output).resolve()
        try:
            with partials.unique(target) as partial, partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
        except OSError as error:
            raise MastercopyError(f"cannot write {output}: {error.strerror}. Name another --output.") from error


@contextmanager
def _progress(total: int, has_bar: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports finished rows, on a progress bar or in periodic log lines."""
    from rich import progress as rich
    from rich.console import Console

    columns = rich.BarColumn(), rich.MofNCompleteColumn(), rich.TextColumn("rows"), rich.TimeRemainingColumn()
    is_shown = has_bar and ranks.rank() == 0
    bar = rich.Progress(*columns, console=Console(stderr=True), speed_estimate_period=600, disable=not is_shown)
    task = bar.add_task("", total=total)
    last_line = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal last_line
        bar.advance(task, rows)
        if not has_bar and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            ranks.log(f"{bar.tasks[0].completed:,.0f} of {total:,} rows")

    with bar if is_shown else nullcontext():
        yield advance

"""Benchmarks on tables: whole runs beside Transformers' Trainer, and preparing a large file."""

import csv
import os
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import commands
import mastercopy
from arguments import FINETUNE, parse
from benchmarks import peers, table_trainer
from benchmarks.harness import Comparison, Contender, Turn, timed, with_extra_memory
from benchmarks.subjects import Setup
from benchmarks.table_trainer import Table
from model.spec import resolve_model_spec
from tasks.registry import find_task
from tasks.task import DEV, TRAIN
from training.resume import start_from_flags
from training.run_log import format_metrics

_BANKING77 = Table("classify", "banking77/train.csv", "banking77/test.csv", ("text", "category"), has_header=True)
_STSB = Table("regress", "stsb/stsb-en-train.csv", "stsb/stsb-en-dev.csv", ("first", "second", "score"), False)


def _flags(setup: Setup, table: Table, data: Path) -> list[str]:
    *texts, label = table.columns
    flags = ["--task", table.task, "--train-data", str(data), "--text-key", *texts, "--label-key", label]
    flags += [] if table.has_header else ["--columns", *table.columns]
    return [*flags, "--load-pretrained", setup.encoder, "--cache-dir", "cache"]


def _ours(setup: Setup, table: Table) -> Iterator[Turn]:
    test = {"test_data": setup.tables / table.test, "columns": None if table.has_header else table.columns}
    while True:
        seconds = timed(partial(commands.main, ["finetune", *_flags(setup, table, setup.tables / table.train)]))
        scores = mastercopy.finetune(load_pretrained="checkpoints/glm", epochs=0, **test).metrics
        yield Turn(seconds, note=format_metrics(scores).replace(" |", ","))
        for folder in ("cache", "checkpoints"):
            shutil.rmtree(folder)


def _theirs(setup: Setup, table: Table) -> Iterator[Turn]:
    peers.use_our_products()
    while True:
        tests = []
        seconds = timed(lambda: tests.append(table_trainer.train(table, setup.tables, setup.encoder)))  # noqa: B023
        yield Turn(seconds, note=format_metrics(tests[0]()).replace(" |", ","))


def _alone(turns: "partial[Iterator[Turn]]") -> Iterator[Turn]:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # as if started without a launcher
        del os.environ[name]
    return turns()


def tables(setup: Setup) -> Iterator[Comparison]:
    for table in (_BANKING77, _STSB):
        sides = {"Trainer, grouped by length": _theirs, "mastercopy": _ours}
        contenders = [Contender(name, partial(_alone, partial(side, setup, table))) for name, side in sides.items()]
        yield Comparison(f"{Path(setup.encoder).name} on {table.train}, with its test scores", None, contenders, 1)


def _prepare(setup: Setup, count: int) -> Iterator[Turn]:
    """Time reading, checking, tokenising and dividing `count` distinct rows of a CSV file."""
    path = Path(f"{count}.csv")
    with (setup.tables / _BANKING77.train).open(newline="") as source, path.open("w", newline="") as file:
        header, *rows = csv.reader(source)
        numbered = ((f"{number}: {text}", label) for number, (text, label) in enumerate(islice(cycle(rows), count)))
        csv.writer(file).writerow(header)
        csv.writer(file).writerows(numbered)
    args = parse(FINETUNE, [*_flags(setup, _BANKING77, path), "--epochs", "1"])
    spec = resolve_model_spec(args, start_from_flags(args).sources)

    def prepare() -> None:
        task = find_task(args.task)(args, spec)
        for split in (TRAIN, DEV):
            task.load(split)
            task.fingerprints(split)

    while True:
        yield with_extra_memory(prepare)
        shutil.rmtree("cache")


def rows(setup: Setup) -> Iterator[Comparison]:
    contenders = [Contender(f"{count:,}", partial(_prepare, setup, count)) for count in setup.row_counts]
    yield Comparison("Preparing a table's rows, with the memory that it adds", None, contenders, 1)

"""What the checkpoint tools share: a result as text or, with --json, as one JSON object."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, NoReturn

from mastercopy.errors import MastercopyError, printable


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MastercopyError(f"{message}. See `{self.prog} --help`.")


def tool_parser(name: str, description: str | None, epilog: str | None = None) -> argparse.ArgumentParser:
    parser = OneLineParser(f"mastercopy {name}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


class Report:
    def __init__(self) -> None:
        self.result: dict[str, Any] = {}
        self.lines: list[str] = []


@contextmanager
def reporting(as_json: bool) -> Iterator[Report]:
    report = Report()
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            yield report
    except (MastercopyError, OSError) as error:
        if as_json:
            print(json.dumps({**report.result, "error": str(error)}))
        raise
    print(json.dumps(report.result) if as_json else "\n".join(map(printable, report.lines)))


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def shares(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count / max(1, sum(counts.values())):.1%} {name}" for name, count in counts.items() if count)

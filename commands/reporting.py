"""Helpers for the checkpoint commands: argument parsing, destination checks, and text or JSON output."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError, Parser, printable
from mastercopy.storage.location import Location, Url, as_location, briefly

RUN_OR_TAG_HELP = "a run folder (its best, else its newest) or a tag folder"


def tool_parser(name: str, description: str | None, epilog: str | None = None) -> Parser:
    parser = Parser(f"mastercopy {name}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


@dataclass
class Report:
    """A tool's outcome: `result` is printed under `--json`, and `lines` otherwise."""

    result: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


@contextmanager
def reporting(as_json: bool) -> Iterator[Report]:
    """Yield a report to fill, and print it afterwards. With `as_json`, standard output holds only the JSON."""
    report = Report()
    try:
        with redirect_stdout(sys.stderr) if as_json else nullcontext():
            yield report
    except (MastercopyError, OSError) as error:
        if as_json:
            print(json.dumps({**report.result, "error": str(error)}))
        raise
    print(json.dumps(report.result) if as_json else "\n".join(map(printable, report.lines)))


def show(*lines: str) -> None:
    """Print lines with their control characters escaped, and indent all but the first."""
    print(*map(printable, lines), sep="\n  ", flush=True)


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def checked_destination(typed: str, *sources: str) -> Location:
    """Parse a destination, which must be new or empty, and outside the `sources`."""
    from mastercopy.storage.bucket.objects import holds_anything

    destination = as_location(typed, "DST")
    if isinstance(destination, Url):
        with briefly():
            is_used = holds_anything(destination)
    else:
        is_used = destination.exists() and (not destination.is_dir() or any(destination.iterdir()))
    if is_used:
        raise MastercopyError(f"{destination} exists and is not an empty folder. Name a new one.")
    for source in sources:
        if Path(str(destination.resolve())).is_relative_to(str(as_location(source, "SRC").resolve())):
            raise MastercopyError(f"{destination} is inside the source, {source}. Name a folder outside it.")
    return destination

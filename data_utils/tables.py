"""CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from data_utils.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.row import Row, fields_of, plain
from mastercopy import ranks
from mastercopy.errors import MastercopyError

MAX_TITLE_LINES = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class _BrokenRow(MastercopyError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}.")
        self.line = line


@dataclass(frozen=True)
class _Table:
    path: Path
    header_line: int
    names: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter
    quoted: bool = True

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row, with the line that it starts on."""
        lines = (f"{line}\n" for _, line in islice(read_lines(self.path), self.header_line, None))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True)
        start, width = self.header_line + 1, len(self.names)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) < width or any(map(str.strip, cells[width:])):
                        remedy = "It may be cut off" if len(cells) < width else f"Quote a text with {self.delimiter!r}"
                        raise _BrokenRow(self.path, start, f"{len(cells)} cells under a header of {width}. {remedy}")
                    yield start, cells
                start = self.header_line + reader.line_num + 1
        except csv.Error as error:
            problem = f"a quoted cell is cut off or badly closed ({error}). Write a quotation mark in it twice"
            raise _BrokenRow(self.path, start, problem) from error

    def first_fault(self) -> float:
        try:
            for _ in self.records():
                pass
        except _BrokenRow as error:
            return error.line
        return float("inf")


def table_rows(path: Path, keys: Sequence[str], usual_delimiter: str) -> Iterator[Row]:
    """The header is the first line that names one of the fields `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    table = _find_header(path, keys, usual_delimiter)
    if table is None:
        return
    if table.delimiter == "\t" and _quotes_are_text(table):
        table = replace(table, quoted=False)
    header = sorted(map(plain, table.names))
    for line, cells in table.records():
        if len(cells) > 1 and cells == table.names:  # a second file joined on repeats the header
            continue
        if len(cells) > 1 and sorted(map(plain, cells)) == header:
            raise _BrokenRow(path, line, "a second header, unlike the first. Keep the two tables in two files")
        yield Row(fields_of(zip(table.names, cells, strict=False)), f"{path}, line {line}")


def _find_header(path: Path, keys: Sequence[str], usual_delimiter: str) -> _Table | None:
    lines = list(islice(((n, line) for n, line in read_lines(path) if line.strip()), MAX_TITLE_LINES + 1))
    headers = [_as_header(path, *line, keys, usual_delimiter) for line in lines]
    for above, (table, following) in enumerate(pairwise([*headers, None])):
        if table and not _is_title(table, following):
            if above:
                ranks.log(
                    f"Notice: {path}: the {above} line(s) above the header in line {table.header_line} are left out."
                )
            return table
    if lines:
        raise MastercopyError(
            f"{path}, line 1: no header names the column {keys[0]!r} (the file starts with {lines[0][1][:80]!r}). "
            "Name the columns in a line above the rows."
        )
    return None


def _is_title(line: _Table, following: _Table | None) -> bool:
    """A title may be the name of a field, alone on its line above a header of several."""
    is_alone = bool(line.names[0]) and not any(line.names[1:])
    return is_alone and following is not None and len(following.names) > 1 and following.delimiter == line.delimiter


def _as_header(path: Path, number: int, line: str, keys: Sequence[str], usual_delimiter: str) -> _Table | None:
    readings = [
        _Table(path, number, _cells(line, each), each, line.count(f"{each} ") == line.count(each) > 0)
        for each in (usual_delimiter, *",;\t|")
    ]
    naming = [table for table in readings if any(_names(name, key) for name in table.names for key in keys)]
    return max(naming, key=lambda table: len(table.names), default=None)


def _names(column: str, key: str) -> bool:
    return plain(key) in (plain(column), plain(column).partition(".")[0])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _quotes_are_text(table: _Table) -> bool:
    """Many TSV files, GLUE's among them, quote nothing. The reading that gets further is the right one."""
    bare = replace(table, quoted=False)
    bare_fault, quoted_fault = bare.first_fault(), table.first_fault()
    if bare_fault != quoted_fault or bare_fault != float("inf"):
        return bare_fault > quoted_fault
    if len(table.names) == 1 and (line := next((n for n, cells in table.records() if "\n" in cells[0]), None)):
        raise _BrokenRow(table.path, line, "this may begin one quoted text or several plain ones. Save it as CSV")
    return any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for _, cells in bare.records() for cell in cells)

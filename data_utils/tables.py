"""Reading CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from data_utils.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.row import Row, merge_fields, plain
from mastercopy import MastercopyError, ranks

MAX_TITLE_LINES = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_LINE_ENDING = re.compile(r"\r\n?")


class _BrokenRow(MastercopyError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}.")
        self.line = line


@dataclass(frozen=True)
class _Table:
    """One way of parsing a file: where its header is, and how its cells are delimited and quoted."""

    path: Path
    header_line: int
    names: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter
    quoted: bool = True

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line that each non-blank row starts on, and the row's cells."""
        lines = (line for _, line in islice(read_lines(self.path, keep_endings=True), self.header_line, None))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True)
        start = self.header_line + 1
        width = len(self.names)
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

    def first_broken_line(self) -> float:
        """Return the line of the first row that cannot be parsed, or infinity if all can."""
        try:
            for _ in self.records():
                pass
        except _BrokenRow as error:
            return error.line
        return float("inf")


def table_rows(path: Path, keys: Sequence[str], usual_delimiter: str) -> Iterator[Row]:
    """Yield a table's rows. The header is the first line, other than a title, that names one of the fields `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    table = _find_header(path, keys, usual_delimiter)
    if table is None:
        return
    if table.delimiter == "\t" and _quotes_are_text(table):
        table = replace(table, quoted=False)
    header = sorted(map(plain, table.names))
    for line, cells in table.records():
        if len(cells) > 1 and cells == table.names:  # concatenated files repeat the header
            continue
        if len(cells) > 1 and sorted(map(plain, cells)) == header:
            raise _BrokenRow(path, line, "a second header, unlike the first. Keep the two tables in two files")
        written = list(zip(table.names, cells, strict=False))
        fields = merge_fields((name, _LINE_ENDING.sub("\n", cell)) for name, cell in written)
        yield Row(fields, f"{path}, line {line}", written)


def _find_header(path: Path, keys: Sequence[str], usual_delimiter: str) -> _Table | None:
    """Find the header among the first lines, and return the table that it starts, or None if the file is blank."""
    lines = list(islice(((n, line) for n, line in read_lines(path) if line.strip()), MAX_TITLE_LINES + 1))
    headers = [_as_header(path, *line, keys, usual_delimiter) for line in lines]
    for above, (table, following) in enumerate(pairwise([*headers, None])):
        if table and not _is_title(table, following):
            if above:
                header = f"the header in line {table.header_line}"
                ranks.log(f"Notice: {path}: the {above} line(s) above {header} are left out.")
            return table
    if lines:
        raise MastercopyError(
            f"{path}, line 1: no header names the column {keys[0]!r} (the file starts with {lines[0][1][:80]!r}). "
            "Name the columns in a line above the rows."
        )
    return None


def _is_title(line: _Table, following: _Table | None) -> bool:
    """Return whether an apparent header is only a title: one name, directly above a header of several columns."""
    is_alone = bool(line.names[0]) and not any(line.names[1:])
    return is_alone and following is not None and len(following.names) > 1 and following.delimiter == line.delimiter


def _as_header(path: Path, number: int, line: str, keys: Sequence[str], usual_delimiter: str) -> _Table | None:
    """Parse a line as a header, with the delimiter that yields most columns. Return None if it names no key."""
    matching = []
    for delimiter in (usual_delimiter, *",;\t|"):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if any(_is_key_column(name, keys) for name in names):
            spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
            matching.append(_Table(path, number, names, delimiter, spaced))
    return max(matching, key=lambda table: len(table.names), default=None)


def _is_key_column(column: str, keys: Sequence[str]) -> bool:
    """Return whether a column is one of `keys`, or a flattened part of one, such as `passage.text`."""
    return any(plain(key) in (plain(column), plain(column).partition(".")[0]) for key in keys)


def _quotes_are_text(table: _Table) -> bool:
    """Return whether the quotation marks in a TSV file are ordinary characters, as they are in GLUE's.

    The file is parsed with and without quoting, and the way that gets further wins. If both succeed, they are
    ordinary if any cell has one without being properly quoted.
    """
    unquoted = replace(table, quoted=False)
    unquoted_breaks_at, quoted_breaks_at = unquoted.first_broken_line(), table.first_broken_line()
    if unquoted_breaks_at != quoted_breaks_at or unquoted_breaks_at != float("inf"):
        return unquoted_breaks_at > quoted_breaks_at
    if len(table.names) == 1:
        for line, cells in table.records():
            if "\n" in cells[0] or "\r" in cells[0]:
                problem = "this may begin one quoted text or several plain ones. Save it as CSV"
                raise _BrokenRow(table.path, line, problem)
    return any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for _, cells in unquoted.records() for cell in cells)

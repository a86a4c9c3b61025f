"""Reading CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.readers.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.readers.row import Row, plain
from data_utils.readers.tsv import is_full_row, tsv_cells
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runtime import ranks

MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"


class NoHeader(MastercopyError):
    """No row at a table's top names a wanted column. `cells` is the row that is likeliest to be the header."""

    cells: Sequence[str]

    @staticmethod
    def of(where: object, key: str, cells: Sequence[str]) -> "NoHeader":
        problem = f"no header names the column {key!r} (the first full row has {listed(cells)})"
        error = NoHeader(f"{where}: {problem}. Name the columns in a row above the others.")
        error.cells = cells
        return error


def listed(names: Iterable[str]) -> str:
    """Quote columns' names or labels for a message."""
    return some_of((repr(name if len(name) <= 60 else f"{name[:57]}...") for name in names), 30) or "none"


def fullest(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the filled cells of the first row that has the most of them."""
    return max(([cell.strip() for cell in row if cell.strip()] for row in rows), key=len, default=[])


class _Header(NamedTuple):
    names: list[str]
    start: int  # how many lines come before the header
    end: int
    dialect: Any


def table_rows(
    path: Path, keys: Sequence[str], usual_delimiter: str, encoding: str, columns: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV file. The header is `columns`, or the first non-title row with one of `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)

    def lines(start: int = 0) -> Iterator[str]:
        return (line for _, line in islice(read_lines(path, encoding, keep_endings=True), start, None))

    top = list(islice(lines(), 5 * MAX_TITLE_LINES))  # allows for blank lines and multi-line column names
    if columns and not any(is_among(next(csv.reader(top, delimiter=each), []), columns) for each in _DELIMITERS):
        names, end, dialect = list(columns), 0, _dialect_without_header(path, top, usual_delimiter, len(columns))
    else:
        names, _, end, dialect = _find_header(path, top, keys, usual_delimiter)
    if dialect.delimiter == "\t":
        rows = tsv_cells(path, lambda: lines(end), end, dialect, len(names))
    else:
        rows = _csv_cells(path, lines(end), end, dialect, len(names))
    for where, cells in rows:
        is_empty_text = cells == [""] and len(names) == 1  # a lone "" is an empty text, not a blank line
        if not ("".join(cells).strip() or is_empty_text) or is_header_again(cells, names, where):
            continue
        if not is_full_row(cells, len(names)):
            remedy = "It may be cut off" if len(cells) < len(names) else f"Quote a text with {dialect.delimiter!r}"
            if columns:
                problem = f"{len(cells)} cells, but --columns names {len(names)}"
                raise MastercopyError(f"{where}: {problem}. Name every column, and remove any title.")
            raise MastercopyError(f"{where}: {len(cells)} cells under a header of {len(names)}. {remedy}.")
        yield Row(list(zip(names, cells, strict=False)), where, is_table=True)


def names_a_key(names: Iterable[str], keys: Sequence[str]) -> bool:
    """Return whether any column name equals one of `keys`, or has the form `key.part`."""
    return any(re.fullmatch(rf"{re.escape(plain(key))}(\.\w+)*", plain(name)) for name in names for key in keys)


def is_among(cells: Iterable[str], columns: Sequence[str]) -> bool:
    """Return whether a first row is a header after all, as it holds nothing but names that `--columns` gives."""
    names = set(map(plain, cells)) - {""}
    return bool(names) and names <= set(map(plain, columns))


def is_header_again(cells: list[str], names: list[str], where: str) -> bool:
    """Return whether a row repeats the header, as in concatenated files. Refuse a reordered header."""
    if len(cells) < 2 or plain(cells[0]) not in map(plain, names):
        return False
    if cells != names and sorted(map(plain, cells)) == sorted(map(plain, names)):
        raise MastercopyError(f"{where}: a second header, unlike the first. Keep the two tables in two files.")
    return cells == names


def _csv_cells(
    path: Path, lines: Iterator[str], number: int, dialect: Any, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each CSV row's location and cells. `lines` starts after line `number` of the file."""
    for line in lines:
        where = f"{path}, line {number + 1}"
        reader = csv.reader(chain([line], lines), dialect, strict=True)
        is_text = width == 1 and not line.startswith('"') and line.strip(", \r\n")  # one column: commas are text
        try:
            cells = [line.rstrip("\r\n")] if is_text else next(reader)
        except csv.Error:
            problem = "a quoted cell is cut off or badly closed"
            raise MastercopyError(f"{where}: {problem}. Write a quotation mark in it twice.") from None
        number += max(1, reader.line_num)
        yield where, cells


def _find_header(path: Path, top: list[str], keys: Sequence[str], usual_delimiter: str) -> _Header:
    starts = [index for index, line in enumerate(top) if line.strip()][: MAX_TITLE_LINES + 1]
    if not starts:
        return _Header([], 0, len(top), csv.excel)
    candidates: Iterator[_Header] = filter(None, (_as_header(top, start, keys, usual_delimiter) for start in starts))
    if (header := next(candidates, None)) is None:
        rows = csv.reader(top, delimiter=_likeliest_delimiter(top, usual_delimiter))
        raise NoHeader.of(f"{path}, line 1", keys[0], fullest(rows))
    if not any(header.names[1:]) and (wider := next((h for h in candidates if _heads_several_columns(h, top)), None)):
        # A line with one name is either a title above the real header, or the header of a one-column table.
        is_next = starts.index(wider.start) == starts.index(header.start) + 1
        has_same_delimiter = wider.dialect.delimiter == header.dialect.delimiter
        is_unspaced = not wider.dialect.skipinitialspace
        if sum((is_next, has_same_delimiter, is_unspaced)) >= 2:  # two of these three signs mark `wider` as the header
            header = wider
        else:
            ranks.log(f"Notice: {path}, line {wider.start + 1} is read as a text. If it is the header, put it first.")
    if above := starts.index(header.start):
        ranks.log(f"Notice: {path}: the {above} line(s) above the header in line {header.start + 1} are left out.")
    return header


def _widths(top: list[str], delimiter: str) -> Counter[int]:
    """Count the rows by how many cells they have under `delimiter`."""
    return Counter(len(row) for row in csv.reader(top, delimiter=delimiter) if "".join(row).strip())


def _likeliest_delimiter(top: list[str], usual_delimiter: str, width: int | None = None) -> str:
    """Return the one that gives most rows `width` cells, or else gives most rows an equal number of several."""

    def fitting_rows(delimiter: str) -> tuple[int, int]:
        widths = _widths(top, delimiter)
        return widths[width or 0], max((rows for cells, rows in widths.items() if cells > 1), default=0)

    return usual_delimiter if width == 1 else max((usual_delimiter, *_DELIMITERS), key=fitting_rows)


def _dialect_without_header(path: Path, top: list[str], usual_delimiter: str, width: int) -> Any:
    delimiter = _likeliest_delimiter(top, usual_delimiter, width)
    of_semicolons = _widths(top, ";")
    if delimiter == "," and width > 1 and len(of_semicolons) == 1 and 1 not in of_semicolons:  # such as `good;4,5`
        problem = f"{path}: the cells may be separated by ',' or by ';'"
        raise MastercopyError(f"{problem}. Name the columns in a line above the rows, and leave --columns out.")
    return _dialect_like(next(filter(str.strip, top), ""), delimiter)


def _dialect_like(line: str, delimiter: str) -> Any:
    """Return a dialect that drops the space after each delimiter, if `line` has one after all of them."""
    is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
    return csv.reader([], delimiter=delimiter, skipinitialspace=is_spaced).dialect


def _heads_several_columns(header: _Header, top: list[str]) -> bool:
    """Return whether the header has several columns, and at least half of the rows below have as many."""
    rows = filter(any, csv.reader(top[header.end :], header.dialect))
    are_full = [is_full_row(row, len(header.names)) for row in rows]
    return any(header.names[1:]) and 0 < len(are_full) <= 2 * sum(are_full)


def _as_header(top: list[str], start: int, keys: Sequence[str], usual_delimiter: str) -> _Header | None:
    """Parse line `start` as a header, with the delimiter that gives most columns. Return None if it names no key."""
    headers = []
    for delimiter in (usual_delimiter, *_DELIMITERS):
        reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            names = next(reader)
        except csv.Error:  # a stray quotation mark, or a space after a closing quote
            reader = csv.reader([top[start]], delimiter=delimiter, skipinitialspace=True)
            names = next(reader)
        if names_a_key(names, keys):
            headers.append(_Header(names, start, start + reader.line_num, _dialect_like(top[start], delimiter)))
    return max(headers, key=lambda header: len(header.names), default=None)

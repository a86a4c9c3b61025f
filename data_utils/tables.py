"""Reading CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.row import Row, plain
from mastercopy import MastercopyError, ranks

MAX_TITLE_LINES = 20


class _Header(NamedTuple):
    names: list[str]
    last_line: int
    dialect: Any
    fits_next_row: bool = False


def table_rows(path: Path, keys: Sequence[str], usual_delimiter: str, encoding: str) -> Iterator[Row]:
    """Yield a table's rows. The header is the first row, other than a title, that names one of the fields `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = (line for _, line in read_lines(path, encoding, keep_endings=True))
    top = list(islice(lines, 5 * MAX_TITLE_LINES))  # with room for blank lines and wrapped names
    names, number, dialect, _ = _find_header(path, top, keys, usual_delimiter)
    (rest,) = tee(chain(top[number:], lines), 1)
    for line in rest:
        where = f"{path}, line {number + 1}"
        cells, length = _parse_row(chain([line], tee(rest)[1]), dialect, len(names), where)
        number += 1 + len(list(islice(rest, length - 1)))
        if not "".join(cells).strip() or (len(cells) > 1 and cells == names):  # joined files repeat the header
            continue
        if len(cells) > 1 and sorted(map(plain, cells)) == sorted(map(plain, names)):
            raise MastercopyError(f"{where}: a second header, unlike the first. Keep the two tables in two files.")
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            remedy = "It may be cut off" if len(cells) < len(names) else f"Quote a text with {dialect.delimiter!r}"
            raise MastercopyError(f"{where}: {len(cells)} cells under a header of {len(names)}. {remedy}.")
        yield Row(list(zip(names, cells, strict=False)), where, is_table=True)


def _parse_row(lines: Iterator[str], dialect: Any, width: int, where: str) -> tuple[list[str], int]:
    """Return a row's cells and its number of lines. A TSV row that is not properly quoted is not quoted at all."""
    as_quoted, as_rows, as_unquoted = tee(lines, 3)
    reader = csv.reader(as_quoted, dialect, strict=True)
    with suppress(csv.Error):
        cells = next(reader)
        if dialect.delimiter != "\t" or (reader.line_num == 1 and len(cells) >= width):
            return cells, reader.line_num
        spanned = filter(str.strip, islice(as_rows, reader.line_num))
        if len(cells) >= width and any(line.count("\t") + 1 != width for line in spanned):
            return cells, reader.line_num
        if len(cells) == width == 1:
            raise MastercopyError(f"{where}: this may begin one quoted text or several plain ones. Save it as CSV.")
    if dialect.delimiter != "\t":
        raise MastercopyError(f"{where}: a quoted cell is cut off or badly closed. Write a quotation mark in it twice.")
    return next(csv.reader(as_unquoted, dialect, quoting=csv.QUOTE_NONE)), 1


def _find_header(path: Path, top: list[str], keys: Sequence[str], usual_delimiter: str) -> _Header:
    starts = [index for index, line in enumerate(top) if line.strip()][: MAX_TITLE_LINES + 1]
    candidates = (_as_header(top, start, keys, usual_delimiter) for start in starts)
    for above, (header, below) in enumerate(pairwise(chain(candidates, [None]))):
        if header and not (below and _is_title(header, below)):
            if above:
                place = f"the header in line {starts[above] + 1}"
                ranks.log(f"Notice: {path}: the {above} line(s) above {place} are left out.")
            return header
    if starts:
        problem = f"no header names the column {keys[0]!r} (the file starts with {top[starts[0]].strip()[:80]!r})"
        raise MastercopyError(f"{path}, line 1: {problem}. Name the columns in a line above the rows.")
    return _Header([], len(top), csv.excel)


def _is_title(row: _Header, below: _Header) -> bool:
    """One name is a title above a header of several, but a header above a sentence such as "Text, and more"."""
    if len(row.names) > 1:  # a spreadsheet pads a title to the table's width
        return bool(row.names[0]) and not any(row.names[1:]) and row.dialect.delimiter == below.dialect.delimiter
    return len(below.names) > 1 and below.fits_next_row and not below.dialect.skipinitialspace


def _as_header(top: list[str], start: int, keys: Sequence[str], usual_delimiter: str) -> _Header | None:
    """Parse a row with the delimiter that yields most columns. Return None if it names no key, nor a `key.part`."""
    headers = []
    for delimiter in (usual_delimiter, *",;\t|"):
        reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True)
        names = next(reader)
        if any(re.fullmatch(rf"{re.escape(plain(key))}(\.\w+)*", plain(name)) for key in keys for name in names):
            is_spaced = top[start].count(f"{delimiter} ") == top[start].count(delimiter) > 0
            between = delimiter if len(names) > 1 or delimiter == "\t" else "\0"  # in one column, a comma is text
            dialect = csv.reader([], delimiter=between, skipinitialspace=is_spaced).dialect
            last_line = start + reader.line_num
            headers.append(_Header(names, last_line, dialect, len(next(filter(any, reader), [])) >= len(names)))
    return max(headers, key=lambda header: len(header.names), default=None)

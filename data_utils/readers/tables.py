"""Reading CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, Literal, NamedTuple

from data_utils.readers.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.readers.row import Row, plain
from mastercopy import MastercopyError
from mastercopy.runtime import ranks

MAX_TITLE_LINES = 20
_NOT_TEXT = re.compile(r"[-+.0-9eE]*|NA|NULL|\\N")  # numbers and nulls are never quoted


class _Header(NamedTuple):
    names: list[str]
    start: int  # how many lines come before the header
    end: int
    dialect: Any


def table_rows(path: Path, keys: Sequence[str], usual_delimiter: str, encoding: str) -> Iterator[Row]:
    """Yield a table's rows. The header is the first row, other than a title, that names one of the fields `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)

    def lines(start: int = 0) -> Iterator[str]:
        return (line for _, line in islice(read_lines(path, encoding, keep_endings=True), start, None))

    top = list(islice(lines(), 5 * MAX_TITLE_LINES))  # with room for blank lines and wrapped names
    names, _, end, dialect = _find_header(path, top, keys, usual_delimiter)
    if dialect.delimiter == "\t":
        rows = _tsv_cells(path, lambda: lines(end), end, dialect, len(names))
    else:
        rows = _csv_cells(path, lines(end), end, dialect, len(names))
    for where, cells in rows:
        is_empty_text = cells == [""] and len(names) == 1  # a lone "" is an empty text, not a blank line
        if not ("".join(cells).strip() or is_empty_text) or is_header_again(cells, names, where):
            continue
        if not _is_full_row(cells, len(names)):
            remedy = "It may be cut off" if len(cells) < len(names) else f"Quote a text with {dialect.delimiter!r}"
            raise MastercopyError(f"{where}: {len(cells)} cells under a header of {len(names)}. {remedy}.")
        yield Row(list(zip(names, cells, strict=False)), where, is_table=True)


def names_a_key(names: Iterable[str], keys: Sequence[str]) -> bool:
    """Return whether one of the names is a key, or a `key.part`."""
    return any(re.fullmatch(rf"{re.escape(plain(key))}(\.\w+)*", plain(name)) for name in names for key in keys)


def is_header_again(cells: list[str], names: list[str], where: str) -> bool:
    """Return whether a row repeats the header, as in joined files. Refuse one that has the names in another order."""
    if len(cells) < 2 or plain(cells[0]) not in map(plain, names):
        return False
    if cells != names and sorted(map(plain, cells)) == sorted(map(plain, names)):
        raise MastercopyError(f"{where}: a second header, unlike the first. Keep the two tables in two files.")
    return cells == names


def _csv_cells(
    path: Path, lines: Iterator[str], number: int, dialect: Any, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row in the lines after line `number`."""
    for line in lines:
        where = f"{path}, line {number + 1}"
        reader = csv.reader(chain([line], lines), dialect, strict=True)
        is_text = width == 1 and not line.startswith('"') and line.strip(", \r\n")  # in one column, a comma is text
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
        problem = f"no header names the column {keys[0]!r} (the file starts with {top[starts[0]].strip()[:80]!r})"
        raise MastercopyError(f"{path}, line 1: {problem}. Name the columns in a line above the rows.")
    if not any(header.names[1:]) and (wider := next((h for h in candidates if _heads_several_columns(h, top)), None)):
        # A lone name is either a title, or the header of one column with a sentence below.
        is_next = starts.index(wider.start) == starts.index(header.start) + 1
        has_same_delimiter = wider.dialect.delimiter == header.dialect.delimiter
        is_unspaced = not wider.dialect.skipinitialspace
        if sum((is_next, has_same_delimiter, is_unspaced)) >= 2:  # each is a sign of a header
            header = wider
        else:
            ranks.log(f"Notice: {path}, line {wider.start + 1} is read as a text. If it is the header, put it first.")
    if above := starts.index(header.start):
        ranks.log(f"Notice: {path}: the {above} line(s) above the header in line {header.start + 1} are left out.")
    return header


def _heads_several_columns(header: _Header, top: list[str]) -> bool:
    """Return whether this header has several names, and half of the rows below are as wide."""
    rows = filter(any, csv.reader(top[header.end :], header.dialect))
    are_full = [_is_full_row(row, len(header.names)) for row in rows]
    return any(header.names[1:]) and 0 < len(are_full) <= 2 * sum(are_full)


def _as_header(top: list[str], start: int, keys: Sequence[str], usual_delimiter: str) -> _Header | None:
    """Parse a row with the delimiter that yields most columns. Return None if it names no key."""
    headers = []
    for delimiter in (usual_delimiter, *",;\t|"):
        reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            names = next(reader)
        except csv.Error:  # a stray quotation mark, or a space after one
            reader = csv.reader([top[start]], delimiter=delimiter, skipinitialspace=True)
            names = next(reader)
        if names_a_key(names, keys):
            is_spaced = top[start].count(f"{delimiter} ") == top[start].count(delimiter) > 0
            dialect = csv.reader([], delimiter=delimiter, skipinitialspace=is_spaced).dialect
            headers.append(_Header(names, start, start + reader.line_num, dialect))
    return max(headers, key=lambda header: len(header.names), default=None)


class _TsvReading(NamedTuple):
    """A row's cells, read with its quotation marks as text and, if possible, as quotes."""

    kind: Literal["bare", "quoted", "either", "open", "cut", "joining", "indented"]
    bare: list[str]
    unquoted: list[str]
    length: int = 1  # the row's lines, if its marks are taken as quotes


@dataclass
class _Habits:
    """What a file's unambiguous rows show of the program that wrote it."""

    quotes: bool = False
    leaves_marks_bare: bool = False
    has_empty_first_cell: bool = False
    bare_texts: set[tuple[int, bool]] = field(default_factory=set)  # each is (column, has a comma)
    quoted_texts: set[tuple[int, bool]] = field(default_factory=set)  # the same, if quoted


def _tsv_cells(
    path: Path, lines: Callable[[], Iterator[str]], number: int, dialect: Any, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and cells. `lines` returns those after line `number`, and may be called twice.

    Some programs quote a cell as in CSV, and to others a quotation mark is text. If a row can be read
    in both ways, the rest of the file must show which kind of program wrote it.
    """
    habits = cache(lambda: _habits(lines(), dialect, width))
    (rest,) = tee(lines(), 1)  # a further `tee` of `rest` looks ahead without advancing it
    for line in rest:
        where = f"{path}, line {number + 1}"
        cells, length = _choose_reading(_read_tsv_row(line, rest, dialect, width), habits, where)
        number += 1 + len(list(islice(rest, length - 1)))
        yield where, cells


def _is_full_row(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _read_tsv_row(line: str, rest: Iterator[str], dialect: Any, width: int) -> _TsvReading:
    bare = next(csv.reader([line], dialect, quoting=csv.QUOTE_NONE))
    if not any(cell.startswith('"') for cell in bare):
        return _TsvReading("bare", bare, [])
    reader = csv.reader(_from(line, rest), dialect, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        if "end of data" not in str(error):
            return _TsvReading("bare", bare, [])
        later = islice(_from(line, rest), 1, None)
        has_rows_after = width > 1 and any(_is_full_row(each.split("\t"), width) and each[0] != "\t" for each in later)
        is_last_cell = re.search(r'(^|\t) ?"([^"\t]|"")*\Z', line) or len(bare) != width
        return _TsvReading("cut" if is_last_cell and not has_rows_after else "open", bare, [])
    if len(cells) < width:
        return _TsvReading("bare", bare, [])
    if reader.line_num == 1:
        is_escaped = len(cells) != len(bare) or any(b.startswith('"') and '"' in b[1:-1] for b in bare)
        return _TsvReading("quoted" if is_escaped else "either", bare, cells)
    first, *others = lines = list(islice(_from(line, rest), reader.line_num))
    if not all(_is_full_row(each.split("\t"), width) for each in lines if each.strip()):
        return _TsvReading("quoted", bare, cells, reader.line_num)
    is_indented = width > 1 and first[0] != "\t" and all(re.fullmatch(r"\t+[^\t]*|\s*", each) for each in others)
    return _TsvReading("indented" if is_indented else "joining", bare, cells, reader.line_num)


def _from(line: str, rest: Iterator[str]) -> Iterator[str]:
    yield line
    yield from tee(rest)[1]


def _habits(lines: Iterator[str], dialect: Any, width: int) -> _Habits:
    habits = _Habits()
    (rest,) = tee(lines, 1)
    for line in rest:
        kind, bare, unquoted, length = _read_tsv_row(line, rest, dialect, width)
        list(islice(rest, length - 1))
        habits.quotes |= kind == "quoted"
        if kind in ("bare", "either") and line.strip():
            habits.leaves_marks_bare |= kind == "bare" and '"' in line
            habits.has_empty_first_cell |= not bare[0]
            texts = [(column, cell) for column, cell in enumerate(bare) if not _NOT_TEXT.fullmatch(cell)]
            habits.bare_texts |= {(column, "," in cell) for column, cell in texts if not cell.startswith('"')}
        if kind == "either":
            # A program quotes all texts of a column, or those with a comma (Excel), or only where needed.
            pairs = enumerate(zip(bare, unquoted, strict=True))
            cells = [(column, cell) for column, (written, cell) in pairs if cell and cell != written]
            habits.quoted_texts |= {(column, comma) for column, cell in cells for comma in (True, "," in cell)}
    return habits


def _choose_reading(row: _TsvReading, habits: Callable[[], _Habits], where: str) -> tuple[list[str], int]:
    """Return a row's cells and its number of lines."""
    if row.kind == "bare":
        return row.bare, 1
    if row.kind == "quoted":
        return row.unquoted, row.length
    seen = habits()
    if seen.leaves_marks_bare and not seen.quotes and row.kind != "indented":
        return row.bare, 1
    if row.kind == "either":
        return row.bare if seen.quoted_texts & seen.bare_texts else row.unquoted, 1
    if row.kind == "indented" and not seen.has_empty_first_cell:
        return row.unquoted, row.length
    if row.kind == "open" and (seen.leaves_marks_bare or not seen.quotes):
        return row.bare, 1
    if row.kind in ("open", "cut"):
        raise MastercopyError(f"{where}: a quoted cell is cut off. If the file is whole, save it as CSV.")
    raise MastercopyError(f"{where}: this may begin one quoted text or several plain rows. Save the file as CSV.")

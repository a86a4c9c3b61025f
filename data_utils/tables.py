"""Reading CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from data_utils.files import MAX_LINE_CHARACTERS, read_lines
from data_utils.row import Row, plain
from mastercopy import MastercopyError, ranks

MAX_TITLE_LINES = 20
_CUT_OFF = "a quoted cell is cut off"


class _Header(NamedTuple):
    names: list[str]
    start: int  # how many lines come before it
    end: int
    dialect: Any


def table_rows(path: Path, keys: Sequence[str], usual_delimiter: str, encoding: str) -> Iterator[Row]:
    """Yield a table's rows. The header is the first row, other than a title, that names one of the fields `keys`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = (line for _, line in read_lines(path, encoding, keep_endings=True))
    top = list(islice(lines, 5 * MAX_TITLE_LINES))  # with room for blank lines and wrapped names
    names, _, number, dialect = _find_header(path, top, keys, usual_delimiter)
    sorted_names = sorted(map(plain, names))
    (rest,) = tee(chain(top[number:], lines), 1)  # a further `tee` of it looks ahead without moving it
    for line in rest:
        where = f"{path}, line {number + 1}"
        cells, length = _parse_row(line, tee(rest)[1], dialect, len(names), where)
        number += 1 + len(list(islice(rest, length - 1)))
        if not "".join(cells).strip() or (len(cells) > 1 and cells == names):  # joined files repeat the header
            continue
        if len(cells) > 1 and sorted(map(plain, cells)) == sorted_names:
            raise MastercopyError(f"{where}: a second header, unlike the first. Keep the two tables in two files.")
        if not _is_full_row(cells, len(names)):
            remedy = "It may be cut off" if len(cells) < len(names) else f"Quote a text with {dialect.delimiter!r}"
            raise MastercopyError(f"{where}: {len(cells)} cells under a header of {len(names)}. {remedy}.")
        yield Row(list(zip(names, cells, strict=False)), where, is_table=True)


def _is_full_row(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _parse_row(line: str, later: Iterator[str], dialect: Any, width: int, where: str) -> tuple[list[str], int]:
    """Return a row's cells and its number of lines. A TSV row that is not properly quoted is not quoted at all."""
    is_tsv = dialect.delimiter == "\t"
    if width == 1 and not is_tsv and not line.startswith('"') and line.strip(", \r\n"):
        return [line.rstrip("\r\n")], 1  # in one column, a comma is text
    lines, again = tee(chain([line], later))
    reader = csv.reader(lines, dialect, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        if not is_tsv:
            raise MastercopyError(f"{where}: {_CUT_OFF} or badly closed. Write a quotation mark in it twice.") from None
        if "end of data" in str(error) and re.search(r'(^|\t)"[^\t\r\n]*\Z', line):
            raise MastercopyError(f"{where}: {_CUT_OFF}. If the file is whole, end it with a line break.") from None
    else:
        if not is_tsv or (len(cells) >= width and not _are_plain_rows(islice(again, reader.line_num), width, where)):
            return cells, reader.line_num
    return next(csv.reader([line], dialect, quoting=csv.QUOTE_NONE)), 1


def _are_plain_rows(lines: Iterator[str], width: int, where: str) -> bool:
    """Return whether TSV lines that quotes would join are each a full row, and not the indented lines of one text."""
    first, *later = lines
    are_full = all(_is_full_row(line.split("\t"), width) for line in (first, *later) if line.strip())
    if not later or not are_full:
        return False
    if width == 1:
        raise MastercopyError(f"{where}: this may begin one quoted text or several plain ones. Save it as CSV.")
    is_indented = not first.startswith("\t") and all(re.fullmatch(r"\t+[^\t]*|\s*", line) for line in later)
    reading = "one row" if is_indented else "separate rows"
    ranks.log(f"Notice: {where} and the next {len(later)} are read as {reading}. If that is wrong, save it as CSV.")
    return not is_indented


def _find_header(path: Path, top: list[str], keys: Sequence[str], usual_delimiter: str) -> _Header:
    starts = [index for index, line in enumerate(top) if line.strip()][: MAX_TITLE_LINES + 1]
    if not starts:
        return _Header([], 0, len(top), csv.excel)
    candidates: Iterator[_Header] = filter(None, (_as_header(top, start, keys, usual_delimiter) for start in starts))
    if (header := next(candidates, None)) is None:
        problem = f"no header names the column {keys[0]!r} (the file starts with {top[starts[0]].strip()[:80]!r})"
        raise MastercopyError(f"{path}, line 1: {problem}. Name the columns in a line above the rows.")
    if not any(header.names[1:]) and (wider := next((h for h in candidates if _heads_several_columns(h, top)), None)):
        # One name alone may be a title. Or it heads one column, and the wider line is a sentence.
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
    """Tell a header from a sentence such as "Text, and more": at least half of the rows below it are as wide."""
    rows = filter(any, csv.reader(top[header.end :], header.dialect))
    are_full = [_is_full_row(row, len(header.names)) for row in rows]
    return any(header.names[1:]) and 0 < len(are_full) <= 2 * sum(are_full)


def _as_header(top: list[str], start: int, keys: Sequence[str], usual_delimiter: str) -> _Header | None:
    """Parse a row with the delimiter that yields most columns. Return None if it names no key, nor a `key.part`."""
    headers = []
    for delimiter in (usual_delimiter, *",;\t|"):
        reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            names = next(reader)
        except csv.Error:  # a stray quotation mark, or a space after one
            reader = csv.reader([top[start]], delimiter=delimiter, skipinitialspace=True)
            names = next(reader)
        if any(re.fullmatch(rf"{re.escape(plain(key))}(\.\w+)*", plain(name)) for key in keys for name in names):
            is_spaced = top[start].count(f"{delimiter} ") == top[start].count(delimiter) > 0
            dialect = csv.reader([], delimiter=delimiter, skipinitialspace=is_spaced).dialect
            headers.append(_Header(names, start, start + reader.line_num, dialect))
    return max(headers, key=lambda header: len(header.names), default=None)

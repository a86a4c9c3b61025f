"""Splitting a TSV file into cells. Some programs quote cells as in CSV; others write quotation marks as plain text.

Most rows parse in only one way. An ambiguous row follows the quoting style seen in the rest of the file.
"""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, tee
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mastercopy import MastercopyError

_NOT_TEXT = re.compile(r"[-+.0-9eE]*|NA|NULL|\\N")  # numbers and nulls are never quoted


class _TsvReading(NamedTuple):
    """Two parses of a TSV row: `bare` treats quotation marks as text, and `unquoted` as CSV quoting."""

    kind: Literal["bare", "quoted", "either", "open", "cut", "joining", "indented"]
    bare: list[str]
    unquoted: list[str]
    length: int = 1  # how many lines the row spans when parsed with CSV quoting


@dataclass
class _Habits:
    """The quoting style of a TSV file, inferred from its unambiguous rows."""

    quotes: bool = False
    leaves_marks_bare: bool = False
    has_empty_first_cell: bool = False
    bare_texts: set[tuple[int, bool]] = field(default_factory=set)  # (column, has a comma) for unquoted text cells
    quoted_texts: set[tuple[int, bool]] = field(default_factory=set)  # (column, has a comma) for quoted text cells


def tsv_cells(
    path: Path, lines: Callable[[], Iterator[str]], number: int, dialect: Any, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each TSV row's location and cells. `lines()` yields the lines after line `number`, and may run twice.

    Some programs quote cells as in CSV, and others write quotation marks as plain text. A row that parses
    both ways follows the quoting style seen in the rest of the file.
    """
    habits = cache(lambda: _habits(lines(), dialect, width))
    (rest,) = tee(lines(), 1)  # a further `tee` of `rest` looks ahead without advancing it
    for line in rest:
        where = f"{path}, line {number + 1}"
        cells, length = _choose_reading(_read_tsv_row(line, rest, dialect, width), habits, where)
        number += 1 + len(list(islice(rest, length - 1)))
        yield where, cells


def is_full_row(cells: list[str], width: int) -> bool:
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
        has_rows_after = width > 1 and any(is_full_row(each.split("\t"), width) and each[0] != "\t" for each in later)
        is_last_cell = re.search(r'(^|\t) ?"([^"\t]|"")*\Z', line) or len(bare) != width
        return _TsvReading("cut" if is_last_cell and not has_rows_after else "open", bare, [])
    if len(cells) < width:
        return _TsvReading("bare", bare, [])
    if reader.line_num == 1:
        is_escaped = len(cells) != len(bare) or any(b.startswith('"') and '"' in b[1:-1] for b in bare)
        return _TsvReading("quoted" if is_escaped else "either", bare, cells)
    first, *others = lines = list(islice(_from(line, rest), reader.line_num))
    if not all(is_full_row(each.split("\t"), width) for each in lines if each.strip()):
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
            # Programs quote every text in a column, or only texts with a comma (Excel), or only where needed.
            pairs = enumerate(zip(bare, unquoted, strict=True))
            cells = [(column, cell) for column, (written, cell) in pairs if cell and cell != written]
            habits.quoted_texts |= {(column, comma) for column, cell in cells for comma in (True, "," in cell)}
    return habits


def _choose_reading(row: _TsvReading, habits: Callable[[], _Habits], where: str) -> tuple[list[str], int]:
    """Choose between a row's plain and quoted parses. Return the cells, and how many lines they span."""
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

"""Reading the table in an Excel workbook. Every cell is converted to text, as if read from CSV."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from data_utils.readers.files import read_lines, reading, suffix_of
from data_utils.readers.row import BadCell, Numeral, PaddedNumeral, Row
from data_utils.readers.tables import MAX_TITLE_LINES, NoHeader, fullest, is_among, is_header_again, names_a_key
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runtime import ranks

_READ = (".xlsx", ".xlsm")
WORKBOOK_SUFFIXES = (*_READ, ".xls", ".xlsb", ".ods")
MAX_UNPACKED_BYTES = 1 << 30
_LFS_POINTER_BYTES = 200
_MAX_ROWS = 1 << 20  # Excel's own limit on a sheet's rows
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")  # Excel's escapes for control characters, such as CR
_UNCOMPUTED = "a formula that was never computed. Recalculate and save the workbook, or write the value as text"

Sheet = dict[int, dict[int, str]]  # the cells that are not empty, by row and column


def workbook_rows(path: Path, keys: Sequence[str], given_names: Sequence[str] = ()) -> Iterator[Row]:
    """Yield the rows of the one visible sheet whose header names one of `keys`, or which has no header."""
    sheets = _read_sheets(path)
    if any(is_among(next(iter(sheet.values())).values(), given_names) for sheet in sheets.values()):
        given_names = ()
    title, header = _only_sheet(path, sheets) if given_names else _sheet_with_header(path, sheets, keys)
    table = {number: cells for number, cells in sheets[title].items() if number >= header}
    if above := len(sheets[title]) - len(table):
        ranks.log(f"Notice: {path}: the {above} row(s) above the header in row {header} are left out.")
    columns = sorted({column for cells in table.values() for column in cells})
    names = list(given_names) or [str(table[header].get(column, "")) for column in columns]
    if len(names) != len(columns):
        raise MastercopyError(f"{path} has {len(columns)} columns, but --columns names {len(names)}. Name every one.")
    for number, cells in table.items():
        where = f"{path}, sheet {title!r}, row {number}"
        values = [cells.get(column, "") for column in columns]
        if number > header and "".join(values).strip() and not is_header_again(values, names, where):
            yield Row(list(zip(names, values, strict=True)), where, is_table=True)


def _only_sheet(path: Path, sheets: dict[str, Sheet]) -> tuple[str, int]:
    if len(sheets) != 1:
        problem = f"{path} has {len(sheets)} visible sheets with cells, and --columns describes one"
        raise MastercopyError(f"{problem}. Leave only that one visible.")
    return next(iter(sheets)), 0


def _sheet_with_header(path: Path, sheets: dict[str, Sheet], keys: Sequence[str]) -> tuple[str, int]:
    """Return the sheet's title, and its header's row number."""
    headers = {title: number for title, sheet in sheets.items() if (number := _find_header(sheet, keys))}
    if len(headers) > 1:
        problem = f"the sheets {some_of(map(repr, headers))} each have the column {keys[0]!r}"
        raise MastercopyError(f"{path}: {problem}. Hide all but one, or save each as a workbook of its own.")
    if not headers:
        top = (list(row.values()) for sheet in sheets.values() for row in islice(sheet.values(), MAX_TITLE_LINES + 1))
        raise NoHeader.of(f"{path} (visible sheets with cells: {some_of(sheets) or 'none'})", keys[0], fullest(top))
    ((title, header),) = headers.items()
    if len(sheets) > 1:
        ranks.log(f"Notice: {path}: only the sheet {title!r} has the column {keys[0]!r}, and is read.")
    return title, header


def _find_header(sheet: Sheet, keys: Sequence[str]) -> int | None:
    """Return the header's row number: the first row that names one of `keys`, preferring rows with several cells."""
    top = list(sheet)[: MAX_TITLE_LINES + 1]
    found = [number for number in top if names_a_key(sheet[number].values(), keys)]
    return min(found, key=lambda number: len(sheet[number]) == 1, default=None)


def _read_sheets(path: Path) -> dict[str, Sheet]:
    from openpyxl import load_workbook

    if suffix_of(path) not in _READ:
        raise MastercopyError(f"{path} is a kind of workbook that is not read. Save it as .xlsx, or as CSV.")
    try:
        with reading(path), warnings.catch_warnings(action="ignore"), _opened(path) as file:
            # openpyxl loads either formulas or their results, so a book with formulas is loaded twice.
            book = cache(partial(load_workbook, file, read_only=True, keep_links=False))
            titles = [sheet.title for sheet in book().worksheets if sheet.sheet_state == "visible"]
            return {title: sheet for title in titles if (sheet := _read_sheet(book, title, path))}
    except MastercopyError:
        raise
    except Exception as error:  # openpyxl raises the errors of zipfile, of the XML parser and of its own checks
        problem = f"not a whole .xlsx workbook ({' '.join(str(error).split())})"
        raise MastercopyError(f"{path} is {problem}. Copy it again, or save it anew without a password.") from error


def _opened(path: Path) -> BinaryIO:
    if not path.is_file() or path.stat().st_size < _LFS_POINTER_BYTES:
        next(read_lines(path), None)  # raises a clearer error for a missing file, a pipe or a Git LFS pointer
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename) > MAX_UNPACKED_BYTES:
            raise MastercopyError(f"{path} unpacks to over {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
    return path.open("rb")


def _cells(sheet: Any, path: Path) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs record too small a sheet size, and openpyxl would stop early
    for number, row in enumerate(sheet.iter_rows()):
        if number >= _MAX_ROWS:
            raise MastercopyError(f"{path} has over {_MAX_ROWS:,} rows in a sheet. Save it as CSV.")
        yield from (cell for cell in row if cell.value is not None or cell.data_type == "str")


def _read_sheet(book: Any, title: str, path: Path) -> Sheet:
    sheet: Sheet = {}
    formulas = set()
    for cell in _cells(book()[title], path):
        if cell.data_type == "f":
            formulas.add((cell.row, cell.column))
        if text := _as_text(cell):
            sheet.setdefault(cell.row, {})[cell.column] = text
    computed = _cells(book(data_only=True)[title], path) if formulas else ()
    results = [cell for cell in computed if (cell.row, cell.column) in formulas]
    if any(cell.value != 0 for cell in results):  # all zeros means uncomputed: XlsxWriter stores 0
        for cell in results:
            sheet[cell.row][cell.column] = _as_text(cell)
    return sheet


def _as_text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "f":
        return BadCell.of(str(getattr(value, "text", value if isinstance(value, str) else "=")), _UNCOMPUTED)
    if cell.data_type == "e":
        return BadCell.of(value, f"the error {value}. Correct the cell")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _as_number(value, cell.number_format)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), "" if value is None else str(value))


def _as_number(value: float, number_format: str) -> str:
    """Format a number as text. Keep the zeros of a cell format such as `000` or `0.0`, but never round."""
    if zeros := re.fullmatch(r"00+|0+\.(0+)", number_format):
        shown = f"{value:0{len(number_format)}.{len(zeros[1] or '')}f}"
        if float(shown) == value:
            return PaddedNumeral(shown)
    return Numeral(f"{Decimal(str(value)):f}".removesuffix(".0"))

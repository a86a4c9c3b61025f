"""Reading the rows or the texts of a user's file, whichever format it is in."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from data_utils.readers.arrow_files import arrow_rows, is_parquet
from data_utils.readers.files import nonblank_lines, reading, suffix_of
from data_utils.readers.json_files import json_rows
from data_utils.readers.row import Row
from data_utils.readers.saved_datasets import is_saved, saved_files
from data_utils.readers.tables import table_rows
from data_utils.readers.workbooks import WORKBOOK_SUFFIXES, workbook_rows

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ROW_SUFFIXES = (".jsonl", ".json", ".ndjson", *DELIMITERS, ".parquet", ".arrow", *WORKBOOK_SUFFIXES)


def read_rows(
    path: Path, *keys: str, encoding: str = "utf-8", only_key: bool = False, columns: Sequence[str] = ()
) -> Iterator[Row]:
    """Yield the rows of a file or a saved dataset. A table's header must name one of the columns `keys`.

    With `only_key`, columns other than `keys[0]` may be skipped. With `columns`, a table needs no header.
    """
    for file in saved_files(path):
        suffix = suffix_of(file)
        with reading(file):
            if suffix in (".parquet", ".arrow") or is_parquet(file):
                yield from arrow_rows(file, keys[0] if only_key else None)
            elif suffix in WORKBOOK_SUFFIXES:
                yield from workbook_rows(file, keys, columns)
            elif suffix in DELIMITERS:
                yield from table_rows(file, keys, DELIMITERS[suffix], encoding, columns)
            else:
                yield from json_rows(file, encoding)


def holds_rows(path: Path, encoding: str) -> bool:
    """Return whether a file holds rows rather than plain text. JSON is recognised under any file name."""
    if suffix_of(path) in ROW_SUFFIXES or is_parquet(path) or is_saved(path):
        return True
    start = "".join(line.strip()[:100] for _, line in islice(nonblank_lines(path, encoding), 3))
    return re.match(r'\[?\s*\{\s*"[^"]*"\s*:', start) is not None


def read_texts(path: Path, key: str, encoding: str = "utf-8") -> Iterator[tuple[str, str]]:
    """Return (location, text) pairs: the field `key` of each row, or each non-blank line of a plain text file."""
    if holds_rows(path, encoding):
        return ((row.where, row.text(key)) for row in read_rows(path, key, encoding=encoding, only_key=True))
    return ((f"{path}, line {number}", line) for number, line in nonblank_lines(path, encoding))

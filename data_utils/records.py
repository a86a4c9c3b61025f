"""Reading the rows or the texts of a user's file, whichever format it is in."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from data_utils.files import read_lines, suffix_of
from data_utils.json_files import json_rows
from data_utils.parquet import is_parquet, parquet_rows
from data_utils.row import Row
from data_utils.tables import table_rows

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON_START = re.compile(r'\[?\s*\{\s*"[^"]*"\s*:')
ROW_SUFFIXES = (".jsonl", ".json", ".ndjson", *DELIMITERS, ".parquet")


def read_rows(path: Path, *keys: str, only_key: bool = False) -> Iterator[Row]:
    """Return the rows of a JSON, CSV, TSV or Parquet file.

    `keys` are fields of which every row has at least one; a table's header is recognised by them.
    With `only_key`, a Parquet file's columns other than `keys[0]` are not read.
    """
    suffix = suffix_of(path)
    if suffix == ".parquet" or is_parquet(path):
        return parquet_rows(path, keys[0] if only_key else None)
    return table_rows(path, keys, DELIMITERS[suffix]) if suffix in DELIMITERS else json_rows(path)


def holds_rows(path: Path) -> bool:
    """Return whether a file holds rows rather than plain text. JSON is recognised under any file name."""
    if suffix_of(path) in ROW_SUFFIXES or is_parquet(path):
        return True
    start = "".join(islice((line.strip()[:100] for _, line in read_lines(path) if line.strip()), 3))
    return _JSON_START.match(start) is not None


def read_texts(path: Path, key: str) -> Iterator[tuple[str, str]]:
    """Return (location, text) pairs: the field `key` of each row, or each non-blank line of a plain text file."""
    if holds_rows(path):
        return ((row.where, row.text(key)) for row in read_rows(path, key, only_key=True))
    return ((f"{path}, line {number}", line) for number, line in read_lines(path) if line.strip())

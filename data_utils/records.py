"""Reading the rows or the texts of a user's file, whichever format it is in."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from data_utils.files import nonblank_lines, suffix_of
from data_utils.json_files import json_rows
from data_utils.parquet import is_parquet, parquet_rows
from data_utils.row import Row
from data_utils.tables import table_rows

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ROW_SUFFIXES = (".jsonl", ".json", ".ndjson", *DELIMITERS, ".parquet")


def read_rows(path: Path, *keys: str, encoding: str = "utf-8", only_key: bool = False) -> Iterator[Row]:
    """Return a file's rows, each of which has one of the fields `keys`. With `only_key`, others may be left out."""
    suffix = suffix_of(path)
    if suffix == ".parquet" or is_parquet(path):
        return parquet_rows(path, keys[0] if only_key else None)
    return table_rows(path, keys, DELIMITERS[suffix], encoding) if suffix in DELIMITERS else json_rows(path, encoding)


def holds_rows(path: Path, encoding: str) -> bool:
    """Return whether a file holds rows rather than plain text. JSON is recognised under any file name."""
    if suffix_of(path) in ROW_SUFFIXES or is_parquet(path):
        return True
    start = "".join(line.strip()[:100] for _, line in islice(nonblank_lines(path, encoding), 3))
    return re.match(r'\[?\s*\{\s*"[^"]*"\s*:', start) is not None


def read_texts(path: Path, key: str, encoding: str = "utf-8") -> Iterator[tuple[str, str]]:
    """Return (location, text) pairs: the field `key` of each row, or each non-blank line of a plain text file."""
    if holds_rows(path, encoding):
        return ((row.where, row.text(key)) for row in read_rows(path, key, encoding=encoding, only_key=True))
    return ((f"{path}, line {number}", line) for number, line in nonblank_lines(path, encoding))

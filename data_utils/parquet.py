"""Parquet files, read a batch of rows at a time."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_utils.files import read_lines
from data_utils.row import NamedLabel, Row, plain
from mastercopy import MastercopyError

MAGIC = b"PAR1"
_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


class ParquetRow(Row):
    """A row that keeps its Arrow values, which Python's cannot always stand for."""

    def __init__(self, fields: dict[str, Any], where: str, batch: Any, index: int) -> None:
        super().__init__(fields, where)
        self.batch = batch
        self.index = index


def is_parquet(path: Path) -> bool:
    """Return whether the file begins like a Parquet file, whatever its name."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC) + 1) == MAGIC + b"\x15"  # how its first page or its footer begins
    except OSError:
        return False


def parquet_rows(path: Path, only: str | None = None) -> Iterator[Row]:
    """Yield the file's rows. If `only` names a column that exists, read just that column."""
    import pyarrow.parquet

    if not is_parquet(path):
        next(read_lines(path), None)  # raises a clearer error for a missing file, a Git LFS pointer or a web page
    number = 0
    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            columns = [name for name in file.schema_arrow.names if only and plain(name) == plain(only)]
            classes = _class_names(file.schema_arrow.metadata or {})
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns or None):
                for index, fields in enumerate(_with_nanoseconds_as_text(batch).to_pylist()):
                    number += 1
                    named = {name: _with_class_name(fields.get(name), names) for name, names in classes.items()}
                    yield ParquetRow(fields | named, f"{path}, row {number}", batch, index)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        cause = " ".join(str(error).split())
        message = f"{path} is not a whole Parquet file after row {number} ({cause}). Copy it again."
        raise MastercopyError(message) from error


def _with_nanoseconds_as_text(batch: Any) -> Any:
    """Python's times end at microseconds, and Arrow refuses to round a finer one."""
    for index, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            batch = batch.set_column(index, field.name, batch.column(index).cast("string"))
    return batch


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return each label column's class names, which Hugging Face's `datasets` stores in the schema's metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, each["names"])) for name, each in features.items() if "names" in each}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def _with_class_name(value: Any, names: list[str]) -> Any:
    """Return a valid class number as a `NamedLabel`, and any other value unchanged."""
    if type(value) is not int or not 0 <= value < len(names):
        return value
    label = NamedLabel(value)
    label.name = names[value]
    return label

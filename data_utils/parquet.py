"""Reading Parquet files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_utils.files import read_lines
from data_utils.row import Row, plain
from mastercopy import MastercopyError


def is_parquet(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(5) == b"PAR1\x15"
    return False


def parquet_rows(path: Path, only: str | None) -> Iterator[Row]:
    """Yield the file's rows. If `only` names a column that exists, read just that column."""
    import pyarrow.parquet

    if not is_parquet(path):
        next(read_lines(path), None)  # raises a clearer error for a missing file, a Git LFS pointer or a web page
    number = 0
    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            columns = [name for name in file.schema_arrow.names if only and plain(name) == plain(only)]
            class_names = _class_names(file.schema_arrow.metadata)
            for batch in file.iter_batches(256, columns=columns or None):
                names = batch.schema.names
                for index, values in enumerate(zip(*map(_as_list, batch.columns), strict=True)):
                    number += 1
                    cells = list(zip(names, values, strict=True))
                    yield Row(cells, f"{path}, row {number}", arrow=(batch, index), class_names=class_names)
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        problem = f"not a whole Parquet file after row {number} ({' '.join(str(error).split())})"
        raise MastercopyError(f"{path} is {problem}. Copy it again.") from error


def _as_list(column: Any) -> list[Any]:
    """Python's times end at microseconds, and Arrow refuses to round a finer one, so that becomes text."""
    return (column.cast("string") if getattr(column.type, "unit", None) == "ns" else column).to_pylist()


def _class_names(metadata: Any) -> dict[tuple[str, Any], str]:
    """Return the name of each (column, class number), which Hugging Face's `datasets` stores with the schema."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        names = {plain(column): feature["names"] for column, feature in features if "names" in feature}
        return {(column, number): plain(name) for column in names for number, name in enumerate(names[column])}
    return {}

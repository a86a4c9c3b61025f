"""Reading Parquet and Arrow files, a batch of rows at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from data_utils.readers.files import out_of_memory, read_lines, reading
from data_utils.readers.row import BadCell, RepeatingObject, Row, plain
from mastercopy import MastercopyError

_PARQUET = b"PAR1\x15"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_END_OF_STREAM = _ARROW_STREAM + bytes(4)
_BATCH_ROWS = 256
_NO_PYTHON_VALUE = (ValueError, OverflowError, KeyError, NotImplementedError)


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(8)
    return b""


def is_parquet(path: Path) -> bool:
    return _head(path).startswith(_PARQUET)


def arrow_rows(path: Path, only: str | None) -> Iterator[Row]:
    """Yield the rows of a Parquet or Arrow file. If `only` names a column that exists, read just that column."""
    import pyarrow

    if not _head(path).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
        next(read_lines(path), None)  # raises a clearer error for a missing file, a Git LFS pointer or a web page
    kind = "Arrow" if path.suffix.lower() == ".arrow" and not is_parquet(path) else "Parquet"
    number = 0
    try:
        with reading(path), path.open("rb") as raw:
            schema, batches = (_open_arrow if kind == "Arrow" else _open_parquet)(raw, only)
            class_names = _class_names(schema.metadata)
            for batch in batches:
                names = batch.schema.names
                for index, values in enumerate(zip(*map(_as_list, batch.columns), strict=True)):
                    number += 1
                    cells = list(zip(names, values, strict=True))
                    yield Row(cells, f"{path}, row {number}", arrow=(batch, index), class_names=class_names)
    except pyarrow.ArrowCapacityError as error:
        raise out_of_memory(path) from error
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        problem = f"not a whole {kind} file after row {number} ({' '.join(str(error).split())})"
        raise MastercopyError(f"{path} is {problem}. Copy it again.") from error


def _wanted(schema: Any, only: str | None) -> list[int]:
    return [index for index, name in enumerate(schema.names) if only and plain(name) == plain(only)]


def _open_parquet(raw: BinaryIO, only: str | None) -> tuple[Any, Iterator[Any]]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    schema = file.schema_arrow
    columns = [schema.names[index] for index in _wanted(schema, only)]
    return schema, file.iter_batches(_BATCH_ROWS, columns=columns or None)


def _open_arrow(raw: BinaryIO, only: str | None) -> tuple[Any, Iterator[Any]]:
    import pyarrow

    raw.seek(max(0, os.fstat(raw.fileno()).st_size - len(_END_OF_STREAM)))
    tail = raw.read()
    raw.seek(0)
    if tail.endswith(_ARROW_FILE):
        reader = pyarrow.ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif tail == _END_OF_STREAM:
        batches = reader = pyarrow.ipc.open_stream(raw)
    else:  # Arrow would silently accept a stream that is truncated between two batches
        raise ValueError("its end is missing")

    def checked() -> Iterator[Any]:
        for whole in batches:
            batch = whole.select(_wanted(reader.schema, only) or range(whole.num_columns))
            batch.validate(full=True)  # Arrow does not check offsets, and a corrupt offset would crash it
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))

    return reader.schema, checked()


def _as_list(column: Any) -> list[Any]:
    """Convert an Arrow column to a list. Nanosecond times become text, since Python stops at microseconds."""
    with suppress(*_NO_PYTHON_VALUE):
        if getattr(column.type, "unit", None) == "ns":
            return column.cast("string").to_pylist()
        if not _has_nanoseconds(column.type):
            return column.to_pylist()
    return list(map(_as_value, column))


def _has_nanoseconds(kind: Any) -> bool:
    """Return whether a type has such times at any depth. Arrow gives them as pandas' objects, if that is installed."""
    return "[ns" in str(kind)


def _as_value(scalar: Any) -> Any:
    """Convert an Arrow scalar to Python. Values that Python cannot hold, such as the year 10000, become text."""
    import pyarrow

    with suppress(*_NO_PYTHON_VALUE):
        if not (scalar.is_valid and _has_nanoseconds(scalar.type)):
            return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return RepeatingObject([(field.name, _as_value(scalar[index])) for index, field in enumerate(scalar.type)])
    if isinstance(scalar, pyarrow.ListScalar):
        return _as_list(scalar.values)
    if hasattr(scalar, "as_buffer"):
        text = scalar.as_buffer().to_pybytes().decode(errors="backslashreplace")
        return BadCell.of(text, "bytes that are not UTF-8 text. Correct them")
    if isinstance(scalar.value, pyarrow.Scalar):  # a dictionary, a union or an extension wraps another scalar
        return _as_value(scalar.value)
    with suppress(*_NO_PYTHON_VALUE):
        return scalar.cast("string").as_py()
    return str(scalar.value)


def _class_names(metadata: Any) -> dict[str, list[str]]:
    """Return the names of each column's classes, which Hugging Face's `datasets` stores with the schema."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        items = {column: each.get("feature", each) for column, each in features if isinstance(each, dict)}  # of a list
        names = {column: each.get("names") for column, each in items.items() if isinstance(each, dict)}
        return {column: list(map(str, each)) for column, each in names.items() if isinstance(each, list)}
    return {}

"""Writing a user's rows back unchanged, plus added columns: as CSV, TSV, JSON Lines or Parquet."""

import base64
import csv
import io
import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from data_utils.readers.json_files import WrittenFloat
from data_utils.readers.records import DELIMITERS
from data_utils.readers.row import Row, class_name, pairs_of, plain
from data_utils.readers.spreadsheets import escape_formula
from mastercopy.errors import MastercopyError, printable

Column = tuple[str, int]  # (column name, number of earlier columns with the same name)
_GROUP_BYTES = 4 << 20  # the size of a Parquet file's row groups


class RowWriter(ABC):
    """Writes rows to one file. Pass every row to `survey` before calling `begin`, since their fields may differ."""

    can_repeat_names = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.columns: dict[Column, str] = {}  # where in the input each column first appears

    def survey(self, rows: Sequence[Row]) -> None:
        """Record the columns of these rows, and refuse values that the output format cannot hold."""
        for row in rows:
            for column in self._by_column(row):
                self.columns.setdefault(column, row.where)

    def _by_column(self, row: Row) -> dict[Column, Any]:
        """Return a row's values by column. If the format needs unique names, a second `note` becomes `note_2`.

        Class numbers become class names, because only Parquet can store the names as metadata.
        """
        taken = {name for name, _ in row.cells}
        seen: Counter[str] = Counter()
        values = {}
        for name, value in row.cells:
            column = name, seen[name]
            if seen[name] and not self.can_repeat_names:
                column = next(new for number in count(seen[name] + 1) if (new := f"{name}_{number}") not in taken), 0
                taken.add(column[0])
            values[column] = class_name(row.class_names.get(name, ()), value) or value
            seen[name] += 1
        return values

    def refuse_clashes(self, added: Iterable[str]) -> None:
        ours = set(map(plain, added))
        for (name, _), where in self.columns.items():
            if plain(name) in ours:
                problem = f"there is a column {name!r} already, and one is to be added"
                raise MastercopyError(f"{where}: {problem}. Rename it.")

    def begin(self, file: BinaryIO, added: Mapping[str, Any]) -> None:
        """Start the file. `added` maps each new column's name to an example value, which sets its type."""
        self.file = file

    @abstractmethod
    def write(self, rows: Sequence[Row], added: Sequence[Mapping[str, Any]]) -> None:
        """Write each row's own columns, followed by its new columns from `added`."""

    def end(self) -> None:
        self.file.flush()


class _Table(RowWriter):
    can_repeat_names = True

    def begin(self, file: BinaryIO, added: Mapping[str, Any]) -> None:
        super().begin(file, added)
        self._is_terminal = file.isatty()
        self._line = io.StringIO()
        self._writer = csv.writer(self._line, delimiter=DELIMITERS[Path(self.name).suffix.lower()])
        self._write_line([*(name for name, _ in self.columns), *added])

    def write(self, rows: Sequence[Row], added: Sequence[Mapping[str, Any]]) -> None:
        for row, ours in zip(rows, added, strict=True):
            theirs = map(_as_cell, map(self._by_column(row).get, self.columns))
            self._write_line([*theirs, *(escape_formula(_as_cell(value)) for value in ours.values())])

    def _write_line(self, cells: Sequence[str]) -> None:
        self._line.seek(0)
        self._line.truncate()
        self._writer.writerow(cells)
        line = self._line.getvalue().removesuffix("\r\n")  # if told to end lines in LF, csv would not quote a CR
        line = printable(line, keep="\t") if self._is_terminal else line
        self.file.write(f"{line}\n".encode(errors="backslashreplace"))


class _JsonLines(RowWriter):
    def write(self, rows: Sequence[Row], added: Sequence[Mapping[str, Any]]) -> None:
        for row, ours in zip(rows, added, strict=True):
            theirs = {name: value for (name, _), value in self._by_column(row).items()}
            self.file.write(f"{printable(_as_json({**theirs, **ours}))}\n".encode())


class _Parquet(RowWriter):
    def __init__(self, name: str) -> None:
        import pyarrow.parquet

        super().__init__(name)
        self._arrow = pyarrow
        self._schema: Any = None  # the schema of the input's columns, without the added columns
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def survey(self, rows: Sequence[Row]) -> None:
        super().survey(rows)
        if rows[0].arrow:
            schema = rows[0].arrow[0].schema
            renamed = [field.with_name(name) for field, (name, _) in zip(schema, self.columns, strict=True)]
            self._schema = self._arrow.schema(renamed, schema.metadata)
            return
        arrow = self._arrow
        fields = {field.name: field for field in self._schema or ()}
        for name, values in self._values(rows).items():
            try:
                schemas = [arrow.schema([fields[name]])] if name in fields else []
                schemas.append(arrow.schema({name: arrow.array(values).type}))
                (fields[name],) = arrow.unify_schemas(schemas, promote_options="permissive")
            except MemoryError:  # Arrow's MemoryError is an ArrowException too
                raise
            except (arrow.ArrowException, OverflowError, UnicodeError) as error:
                where = f"{rows[0].where} and after"
                problem = f"{where}: the values of {name!r} do not fit one type of Parquet's ({error})"
                raise MastercopyError(f"{problem}. Write a .jsonl or .csv file.") from error
        self._schema = arrow.schema(fields.values())

    def _values(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        by_column = list(map(self._by_column, rows))
        return {column[0]: [values.get(column) for values in by_column] for column in self.columns}

    def begin(self, file: BinaryIO, added: Mapping[str, Any]) -> None:
        super().begin(file, added)
        self._added = self._arrow.Table.from_pylist([added]).schema
        self._whole = self._arrow.schema([*self._schema, *self._added], self._schema.metadata)
        try:
            self._writer = self._arrow.parquet.ParquetWriter(file, self._whole)
        except self._arrow.ArrowException as error:
            raise self._unwritable(error) from error

    def write(self, rows: Sequence[Row], added: Sequence[Mapping[str, Any]]) -> None:
        tables = self._arrow.Table
        slices = [batch.slice(index, 1) for batch, index in (row.arrow for row in rows if row.arrow)]
        try:
            theirs = tables.from_batches(slices) if slices else tables.from_pydict(self._values(rows), self._schema)
        except self._arrow.ArrowException as error:  # such as a large integer in a column with fractions
            raise self._unwritable(error) from error
        columns = [*theirs.combine_chunks().columns, *tables.from_pylist(added, self._added).columns]
        self._waiting.append(tables.from_arrays(columns, schema=self._whole))
        self._waiting_bytes += self._waiting[-1].nbytes
        if self._waiting_bytes > _GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        if self._waiting:
            self._writer.write_table(self._arrow.concat_tables(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0

    def end(self) -> None:
        self._write_group()
        self._writer.close()
        super().end()

    def _unwritable(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError):
            return MemoryError(str(error))
        return MastercopyError(f"{self.name} cannot hold these rows ({error}). Write a .jsonl or .csv file.")


def writer_for(name: str) -> RowWriter:
    suffix = Path(name).suffix.lower()
    if suffix in DELIMITERS:
        return _Table(name)
    if suffix in (".jsonl", ".ndjson"):
        return _JsonLines(name)
    if suffix == ".parquet":
        return _Parquet(name)
    raise MastercopyError(f"--output {name} must end in .csv, .tsv, .jsonl or .parquet.")


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    return _as_json(value) if isinstance(value, int | WrittenFloat | list | tuple | dict) else _as_text(value)


def _as_json(value: Any) -> str:
    """Serialise a value as JSON, keeping each float's spelling from the input file."""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity
        return "null" if math.isnan(value) else str(value).replace("inf", "1e999")
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(name)}: {_as_json(each)}" for name, each in pairs_of(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: Any) -> str:
    """Convert a value that has no JSON type, such as a date, to text. Bytes become base64."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

"""One row of a user's file, with errors that name the file, the line and the field."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from numbers import Number
from typing import Any

from data_utils.files import SURROGATE
from mastercopy.errors import MastercopyError, some_of

_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_OTHER_SPELLING = {"true": "1", "false": "0", "1": "true", "0": "false"}


@dataclass
class Row:
    """A row's (name, value) pairs as written. Names are matched regardless of case and surrounding spaces."""

    cells: Collection[tuple[str, Any]]
    where: str
    is_table: bool = False
    arrow: Any = None  # of a Parquet file: the batch, and the row's index in it
    class_names: dict[tuple[str, Any], str] | None = None  # of a Parquet file: by column and class number

    @staticmethod
    def of(value: object, where: str) -> "Row":
        if not isinstance(value, dict):
            raise MastercopyError(f"{where}: expected a JSON object, found {reprlib.repr(value)}.")
        return Row(value.items(), where)

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.where}: {problem}.")

    def get(self, name: str) -> Any:
        """Return a field's value, or None. The columns `name.a` and `name.b` count as one object."""
        values = [value for key, value in self.cells if key == name]
        first, *others = values or [value for key, value in self.cells if plain(key) == plain(name)] or [None]
        if any(value != first for value in others):
            raise self.error(f"the field {name!r} is there twice, with different values. Remove one")
        if first is not None:
            return first
        prefix = f"{plain(name)}."
        return {plain(key)[len(prefix) :]: value for key, value in self.cells if plain(key).startswith(prefix)} or None

    def has(self, name: str) -> bool:
        return self.get(name) not in (None, "")

    def _require(self, name: str, value: Any, kind: Any, described: str) -> Any:
        if value is None:
            present = some_of([key.strip() for key, _ in self.cells], 12) or "none"
            raise self.error(f"the field {name!r} is missing or null (present: {present}). Add it, or check its name")
        if not isinstance(value, kind):
            raise self.error(f"the field {name!r} must be {described}, not {reprlib.repr(value)}")
        return value

    def text(self, name: str) -> str:
        """Return a field as text. A number or a date counts as text, as in a table, but pandas' NaN does not."""
        value = self.get(name)
        if isinstance(value, Number | date) and value == value:
            value = str(value).lower() if isinstance(value, bool) else getattr(value, "text", str(value))
        text = self._require(name, value, str, "text")
        if not text.isascii() and SURROGATE.search(text):
            raise self.error(f"the field {name!r} holds half of a surrogate pair. Fix or remove that character")
        return re.sub("\r\n?", "\n", text) if self.is_table else text

    def integer(self, name: str) -> int:
        return int(self._require(name, as_integer(self.get(name)), int, "a whole number"))

    def row(self, name: str) -> "Row":
        return Row.of(self._require(name, parse_cell(self.get(name)), dict, "an object"), self.where)

    def rows(self, name: str) -> list["Row"]:
        return [Row.of(each, self.where) for each in self._require(name, parse_cell(self.get(name)), list, "a list")]

    def texts(self, name: str) -> list[str]:
        items = self._require(name, parse_cell(self.get(name)), list, "a list")
        return [Row([(name, item)], self.where).text(name) for item in items]

    def choice(self, name: str, options: Sequence[object], numbered: bool = False) -> int:
        """Return the index of the field's value among `options`. With `numbered`, it may be that index itself."""
        value = self._require(name, self.get(name), str | int | float, "a label")
        spelling = plain(as_integer(value))
        known = [plain(as_integer(option)) for option in options]
        for candidate in ((self.class_names or {}).get((plain(name), value)), spelling, _OTHER_SPELLING.get(spelling)):
            if candidate in known:
                return known.index(candidate)
        if numbered and spelling in map(str, range(len(options))):
            return int(spelling)
        raise self.error(f"the {name} {reprlib.repr(value)} is not one of {', '.join(map(str, options))}. Correct it")

    def label(self, name: str, options: Sequence[object], numbered: bool = False) -> int | None:
        """Return the same as `choice`, or None if the field is empty or holds Hugging Face's -1."""
        is_minus_one = as_integer(self.get(name)) == -1 and -1 not in map(as_integer, options)
        return self.choice(name, options, numbered) if self.has(name) and not is_minus_one else None


def plain(name: object) -> str:
    return str(name).strip().lower()


def as_integer(value: Any) -> Any:
    """Convert a whole number in any spelling ("3", "3.0", 3.0) to an int. Return anything else unchanged."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0+)?\s*", value)):
        return int(match[1])
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_cell(cell: Any) -> Any:
    """Parse text that holds a list or an object, as JSON, Python or NumPy write it. Return anything else unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if re.fullmatch(r"\s*\[[\s,]*\]\s*", _PYTHON_STRING.sub("", cell)):  # NumPy puts no commas between strings
                return [ast.literal_eval(each) for each in _PYTHON_STRING.findall(cell)]
            return ast.literal_eval(cell.strip())
    return cell

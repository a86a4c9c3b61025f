"""One row of a user's file, with errors that name the file, the line and the field."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from numbers import Number
from typing import Any

from data_utils.readers.files import SURROGATE
from mastercopy.errors import MastercopyError, some_of

_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
DECIMAL = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_OTHER_SPELLING = {"true": "1", "false": "0", "1": "true", "0": "false"}


class BadCell(str):
    """An unusable cell value, such as a spreadsheet's #N/A. It raises an error only if its field is read."""

    problem: str

    @staticmethod
    def of(text: str, problem: str) -> "BadCell":
        cell = BadCell(text)
        cell.problem = problem
        return cell


class Numeral(str):
    """An Excel number as text. Excel does not record whether `1`, `01` or `1.0` was typed."""


class PaddedNumeral(str):
    """An Excel number padded with the zeros that its cell format shows, such as `007` or `1.50`."""


class RepeatingObject(dict[str, Any]):
    """A JSON object with a duplicate key. `pairs` keeps every (key, value) pair."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def pairs_of(value: dict[str, Any]) -> Collection[tuple[str, Any]]:
    return value.pairs if isinstance(value, RepeatingObject) else value.items()


@dataclass
class Row:
    """A row's (name, value) pairs as written. Names are matched regardless of case and surrounding spaces."""

    cells: Collection[tuple[str, Any]]
    where: str
    is_table: bool = False
    arrow: Any = None  # for a Parquet or Arrow file: the batch, and the row's index in the batch
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each column's class names

    @staticmethod
    def of(value: object, where: str) -> "Row":
        if not isinstance(value, dict):
            raise MastercopyError(f"{where}: expected a JSON object, found {reprlib.repr(value)}.")
        return Row(pairs_of(value), where)

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.where}: {problem}.")

    def get(self, name: str) -> Any:
        """Return a field's value, or None. Columns such as `name.a` and `name.b` are returned as one dict."""
        first, *others = _named(self.cells, name) or [None]
        for other in (other for other in others if other != first):
            both = f"{reprlib.repr(first)} and {reprlib.repr(other)}"
            raise self.error(f"the field {name!r} is there twice, as {both}. Remove one")
        if isinstance(first, BadCell):
            raise self.error(f"the field {name!r} holds {first.problem}")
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
        """Return a field as text. Numbers and dates are converted, but pandas' NaN is an error."""
        value = self._class_name(name) or self.get(name)
        if isinstance(value, Number | date) and value == value:
            value = _spelling(value)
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
        return [Row([(name, item)], self.where, class_names=self.class_names).text(name) for item in items]

    def classes(self, name: str) -> Sequence[str]:
        """Return the names that the file's metadata gives to the numbers in a field, if it has any."""
        return next(iter(_named(self.class_names.items(), name)), ()) if self.class_names else ()

    def _class_name(self, name: str) -> str | None:
        """Return the class name that the file's metadata gives to a field's integer value, or None."""
        classes = self.classes(name)
        return class_name(classes, self.get(name)) if classes else None

    def choice(self, name: str, options: Sequence[object], numbered: bool = False) -> int:
        """Return the index of the field's value in `options`. With `numbered`, the field may hold the index."""
        value = self._require(name, self.get(name), str | Number | date, "a label")
        known = list(map(str, options))
        classes = self.classes(name)
        # COPA's labels are the positions 0 and 1, which Hugging Face's files name choice1 and choice2.
        are_positions = isinstance(next(iter(options), None), int) and not all(_matches(c, known) for c in classes)
        if classes and not are_positions and isinstance(value, int):
            value = self._class_name(name)
            if value is None or not _matches(value, known):
                problem = f"the {name} is class {self.get(name)} of the file's own {some_of(classes, 12)}"
                raise self.error(f"{problem}, and so not one of {', '.join(known)}. Give both the same labels")
        found = _matches(value, known)
        if not found and numbered:
            found = _matches(as_integer(value), list(map(str, range(len(known)))))
        if len(found) > 1:
            both = " or ".join(known[index] for index in found)
            raise self.error(f"the {name} {reprlib.repr(value)} may be {both}. Store it as text, spelt as one of them")
        if not found:
            raise self.error(f"the {name} {reprlib.repr(value)} is not one of {some_of(known, 30)}. Correct it")
        return found[0]

    def label(self, name: str, options: Sequence[object], numbered: bool = False) -> int | None:
        """Return the label's index in `options`, or None if the field is empty or -1 (Hugging Face's "no label")."""
        is_minus_one = as_integer(self.get(name)) == -1
        is_none = is_minus_one and (self.classes(name) or -1 not in map(as_integer, options))
        return self.choice(name, options, numbered) if self.has(name) and not is_none else None


def class_name(classes: Sequence[str], number: Any) -> str | None:
    return classes[number] if isinstance(number, int) and 0 <= number < len(classes) else None


def _named(pairs: Collection[tuple[str, Any]], name: str) -> list[Any]:
    exact = [value for key, value in pairs if key == name]
    return exact or [value for key, value in pairs if plain(key) == plain(name)]


def _spelling(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else getattr(value, "text", str(value))


def _matches(value: Any, labels: list[str]) -> list[int]:
    """Return the indices of the labels that match `value`. Looser spellings are tried only if stricter ones fail."""
    text = _spelling(value).strip()
    has_lost_spelling = type(value) in (float, Numeral) or (isinstance(value, PaddedNumeral) and text not in labels)
    if has_lost_spelling:
        numbers = [float(label) if DECIMAL.fullmatch(label) else None for label in labels]
        if found := [index for index, number in enumerate(numbers) if number == float(value)]:
            return found
    if text in labels:
        return [labels.index(text)]
    if found := [index for index, label in enumerate(labels) if plain(label) == plain(text)]:
        return found
    if re.match("0[0-9]", text):  # "01" does not match "1": programs may drop a leading zero, but never add one
        return []
    whole = plain(as_integer(text))
    loose = [plain(as_integer(label)) for label in labels]
    wanted = whole if whole in loose else _OTHER_SPELLING.get(whole)
    return [index for index, label in enumerate(loose) if label == wanted]


def plain(name: object) -> str:
    return str(name).strip().lower()


def as_integer(value: Any) -> Any:
    """Convert a whole number in any spelling ("3", "3.0", 3.0) to an int. Return anything else unchanged."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0+)?\s*", value)):
        return int(match[1])
    return int(value) if isinstance(value, float) and value.is_integer() else value


def parse_cell(cell: Any) -> Any:
    """Parse a cell that holds a list or dict in JSON, Python or NumPy syntax. Return other cells unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if re.fullmatch(r"\s*\[[\s,]*\]\s*", _PYTHON_STRING.sub("", cell)):  # NumPy puts no commas between strings
                return [ast.literal_eval(each) for each in _PYTHON_STRING.findall(cell)]
            return ast.literal_eval(cell.strip())
    return cell

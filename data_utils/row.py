"""One record of a user's file, with errors that name the file, the line and the field."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from data_utils.files import is_encodable
from mastercopy.errors import MastercopyError, some_of

_AMBIGUOUS = object()
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_OTHER_SPELLING = {"true": "1", "false": "0", "1": "true", "0": "false"}


def plain(name: object) -> str:
    """Normalise a name for comparison: strip it, and put it in lower case."""
    return str(name).strip().lower()


def merge_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from (name, value) pairs. A name with two different values is marked, so that `Row.get` raises."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value and fields[name] != value:
            fields[name] = _AMBIGUOUS
    return fields


class NamedLabel(int):
    """A class number that also carries the name that the file has for that class."""

    name: str


class Row:
    """One record of a data file, with typed access to its fields. `where` is its location, for error messages.

    Field names are matched regardless of case and surrounding spaces. `cells` has the record as the file has it.
    """

    def __init__(self, fields: object, where: str, cells: Iterable[tuple[str, Any]] | None = None) -> None:
        self.where = where
        if not isinstance(fields, dict):
            raise self.error(f"expected a JSON object, found {reprlib.repr(fields)}")
        self.cells = fields.items() if cells is None else cells
        self._original = fields
        self._fields = merge_fields((plain(name), value) for name, value in fields.items())

    def error(self, problem: str) -> MastercopyError:
        """Return an error, for the caller to raise, that starts with this row's location."""
        return MastercopyError(f"{self.where}: {problem}.")

    def get(self, name: str) -> Any:
        """Return a field's value, or None if it is missing."""
        value = self._original[name] if name in self._original else self._fields.get(plain(name))
        if value is _AMBIGUOUS:
            raise self.error(f"the field {name!r} is there twice, with different values. Remove one")
        if value is None:  # an object that was flattened to `name.part`
            prefix = f"{plain(name)}."
            return {key.removeprefix(prefix): v for key, v in self._fields.items() if key.startswith(prefix)} or None
        return value

    def has(self, name: str) -> bool:
        """Return whether the field is present, and neither null nor an empty string."""
        return self.get(name) not in (None, "")

    def names(self) -> list[str]:
        """Return the field names, stripped and in lower case."""
        return list(self._fields)

    def original_names(self) -> list[str]:
        """Return the field names, stripped but in the file's own case."""
        return [str(name).strip() for name in self._original]

    def _require(self, name: str, kind: Any, described: str) -> Any:
        """Return a field's value, or raise unless it is of type `kind`. `described` names that type for the user."""
        value = self.get(name)
        if value is None:
            present = some_of(self.original_names(), 12) or "none"
            raise self.error(f"the field {name!r} is missing or null (present: {present}). Add it, or check its name")
        if isinstance(value, str) and kind in (list, dict):
            value = _parse_cell(value)
        if not isinstance(value, kind):
            raise self.error(f"the field {name!r} must be {described}, not {reprlib.repr(value)}")
        return value

    def text(self, name: str) -> str:
        value = self._require(name, str, "text")
        if not is_encodable(value):
            raise self.error(f"the field {name!r} holds half of a surrogate pair. Fix or remove that character")
        return value

    def is_integer(self, name: str) -> bool:
        return isinstance(_as_integer(self.get(name)), int)

    def integer(self, name: str) -> int:
        value = _as_integer(self.get(name))
        return int(value) if isinstance(value, int) else self._require(name, int, "a whole number")

    def is_object(self, name: str) -> bool:
        """Return whether the field holds an object, or text that can be parsed as one."""
        value = self.get(name)
        return isinstance(_parse_cell(value) if isinstance(value, str) else value, dict)

    def texts(self, name: str) -> list[str]:
        return [Row({name: each}, self.where).text(name) for each in self._require(name, list, "a list")]

    def row(self, name: str) -> "Row":
        """Return a field that holds an object, as a row."""
        return Row(self._require(name, dict, "an object"), self.where)

    def rows(self, name: str) -> list["Row"]:
        """Return a field that holds a list of objects, as rows."""
        return [Row(each, self.where) for each in self._require(name, list, "a list")]

    def choice(self, name: str, options: Sequence[object], numbered: bool = False) -> int:
        """Return the index of the field's value among `options`. "true" matches 1, and "false" matches 0.

        With `numbered`, the value may also be the index itself.
        """
        value = self._require(name, str | int | float, "a label")
        spelling = plain(_as_integer(value))
        known = [plain(_as_integer(option)) for option in options]
        for candidate in (plain(getattr(value, "name", spelling)), spelling, _OTHER_SPELLING.get(spelling)):
            if candidate in known:
                return known.index(candidate)
        if numbered and spelling in map(str, range(len(options))):
            return int(spelling)
        raise self.error(f"the {name} {reprlib.repr(value)} is not one of {', '.join(map(str, options))}. Correct it")

    def label(self, name: str, options: Sequence[object], numbered: bool = False) -> int | None:
        """Return the same as `choice`, or None if the row is unlabelled: the field is empty, or Hugging Face's -1."""
        if not self.has(name) or (_as_integer(self.get(name)) == -1 and -1 not in map(_as_integer, options)):
            return None
        return self.choice(name, options, numbered)


def _as_integer(value: Any) -> Any:
    """Convert a whole number in any spelling ("3", "3.0", 3.0) to an int. Return anything else unchanged."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0+)?\s*", value)
        return int(match[1]) if match else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_cell(cell: str) -> Any:
    """Parse a cell that holds a list or an object, as JSON, Python or NumPy write it. Return other text unchanged."""
    text = cell.strip()
    if not text.startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # NumPy puts no commas between strings, and Python would join them.
        if re.fullmatch(r"\[[\s,]*\]", _PYTHON_STRING.sub("", text)):
            return [ast.literal_eval(each) for each in _PYTHON_STRING.findall(text)]
        return ast.literal_eval(text)
    return cell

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
    return str(name).strip().lower()


def fields_of(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A name that comes with two values is an error, but only for whoever asks for it."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value and fields[name] != value:
            fields[name] = _AMBIGUOUS
    return fields


class NamedLabel(int):
    """A class number, from a file that also says what the class is called."""

    name: str


class Row:
    """Field names count without regard to case and surrounding spaces."""

    def __init__(self, fields: object, where: str) -> None:
        self.where = where
        if not isinstance(fields, dict):
            raise self.error(f"expected a JSON object, found {reprlib.repr(fields)}")
        self._exact = fields
        self._fields = fields_of((plain(name), value) for name, value in fields.items())

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.where}: {problem}.")

    def get(self, name: str) -> Any:
        value = self._exact[name] if name in self._exact else self._fields.get(plain(name))
        if value is _AMBIGUOUS:
            raise self.error(f"the field {name!r} is there twice, with different values. Remove one")
        if value is None:  # an object that was flattened to `name.part`
            prefix = f"{plain(name)}."
            return {key.removeprefix(prefix): v for key, v in self._fields.items() if key.startswith(prefix)} or None
        return value

    def has(self, name: str) -> bool:
        return self.get(name) not in (None, "")

    def names(self) -> list[str]:
        return list(self._fields)

    def spellings(self) -> list[str]:
        return [str(name).strip() for name in self._exact]

    def _require(self, name: str, kind: Any, described: str) -> Any:
        value = self.get(name)
        if value is None:
            present = some_of(self.spellings(), 12) or "none"
            raise self.error(f"the field {name!r} is missing or null (present: {present}). Add it, or check its name")
        if isinstance(value, str) and kind in (list, dict):
            value = _unpacked(value)
        if not isinstance(value, kind):
            raise self.error(f"the field {name!r} must be {described}, not {reprlib.repr(value)}")
        return value

    def text(self, name: str) -> str:
        value = self._require(name, str, "text")
        if not is_encodable(value):
            raise self.error(f"the field {name!r} holds half of a surrogate pair. Mend or remove that character")
        return value

    def is_integer(self, name: str) -> bool:
        return isinstance(_whole(self.get(name)), int)

    def integer(self, name: str) -> int:
        return int(_whole(self.get(name))) if self.is_integer(name) else self._require(name, int, "a whole number")

    def is_object(self, name: str) -> bool:
        value = self.get(name)
        return isinstance(_unpacked(value) if isinstance(value, str) else value, dict)

    def texts(self, name: str) -> list[str]:
        return [Row({name: each}, self.where).text(name) for each in self._require(name, list, "a list")]

    def row(self, name: str) -> "Row":
        return Row(self._require(name, dict, "an object"), self.where)

    def rows(self, name: str) -> list["Row"]:
        return [Row(each, self.where) for each in self._require(name, list, "a list")]

    def choice(self, name: str, options: Sequence[object], numbered: bool = False) -> int:
        """The index of the field's value among `options`, for which true is 1 and false is 0.

        If they are `numbered`, the value may also be that index.
        """
        value = self._require(name, str | int | float, "a label")
        spelt, known = plain(_whole(value)), [plain(_whole(option)) for option in options]
        for candidate in (plain(getattr(value, "name", spelt)), spelt, _OTHER_SPELLING.get(spelt)):
            if candidate in known:
                return known.index(candidate)
        if numbered and spelt in map(str, range(len(options))):
            return int(spelt)
        listed = ", ".join(map(str, options))
        raise self.error(f"the {name} {reprlib.repr(value)} is not one of {listed}. Correct it")

    def label(self, name: str, options: Sequence[object], numbered: bool = False) -> int | None:
        """As `choice`, or None for a row without one, which Hugging Face marks by -1."""
        if not self.has(name) or (_whole(self.get(name)) == -1 and -1 not in map(_whole, options)):
            return None
        return self.choice(name, options, numbered)


def _whole(value: Any) -> Any:
    """A whole number as an int, however it is spelt. Anything else stays as it is."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([-+]?[0-9]{1,18})(\.0+)?\s*", value)):
        return int(match[1])
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unpacked(cell: str) -> Any:
    """A list or an object that a table holds as text: in JSON, or as Python or NumPy print it."""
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

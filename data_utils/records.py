"""Records in JSON files, with errors that name the file, the line and the field."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from data_utils.files import is_encodable, read_lines
from mastercopy.errors import MastercopyError

_WHITESPACE = re.compile(r"\s*")


def _plain(name: object) -> str:
    return str(name).strip().lower()


class Row:
    """A JSON object whose field names count without regard to case and surrounding spaces."""

    def __init__(self, fields: object, where: str) -> None:
        self.where = where
        if not isinstance(fields, dict):
            raise self.error(f"expected a JSON object, found {json.dumps(fields)[:40]}")
        self._exact = fields
        self._fields = {_plain(name): value for name, value in fields.items()}

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.where}: {problem}.")

    def get(self, name: str) -> Any:
        return self._exact[name] if name in self._exact else self._fields.get(_plain(name))

    def names(self) -> list[str]:
        return list(self._fields)

    def _require(self, name: str, kind: Any, described: str) -> Any:
        value = self.get(name)
        if value is None:
            raise self.error(f"the field {name!r} is missing or null (present: {', '.join(self._exact) or 'none'})")
        if not isinstance(value, kind):
            raise self.error(f"the field {name!r} must be {described}, not {json.dumps(value)[:40]}")
        return value

    def text(self, name: str) -> str:
        value = self._require(name, str, "text")
        if not is_encodable(value):
            raise self.error(f"the field {name!r} holds half of a surrogate pair. Mend or remove that character")
        return value

    def integer(self, name: str) -> int:
        value = self.get(name)
        if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,18}\s*", value):
            return int(value)
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return self._require(name, int, "a whole number")

    def texts(self, name: str) -> list[str]:
        return [Row({name: each}, self.where).text(name) for each in self._require(name, list, "a list")]

    def row(self, name: str) -> "Row":
        return Row(self._require(name, dict, "an object"), self.where)

    def rows(self, name: str) -> list["Row"]:
        return [Row(each, self.where) for each in self._require(name, list, "a list")]

    def choice(self, name: str, options: Sequence[object]) -> int:
        """The index of the field's value among `options`. For two-valued fields, true and 1 are the same."""
        value = self._require(name, str | int | float, "a label")
        spelt = _plain(int(value) if isinstance(value, float) and value.is_integer() else value)
        known = [_plain(option) for option in options]
        for candidate in (spelt, {"true": "1", "false": "0", "1": "true", "0": "false"}.get(spelt)):
            if candidate in known:
                return known.index(candidate)
        raise self.error(f"the {name} {value!r} is not one of {', '.join(map(str, options))}")


def read_rows(path: Path) -> Iterator[Row]:
    """The objects of a file that holds one a line, or a JSON array of them."""
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("[") or first[1].strip() == "{":
        yield from _rows_across_lines(path)
        return
    for number, line in chain([first], lines):
        value, end = _decode(line, _skip_space(line, 0), path, number)
        if line[end:].strip():
            raise MastercopyError(f"{path}, line {number}: text follows the JSON object. Put one object on each line.")
        yield Row(value, f"{path}, line {number}")


def _rows_across_lines(path: Path) -> Iterator[Row]:
    text = _whole_text(path)
    position = _skip_space(text, 0)
    in_array = text[position] == "["
    position, line, counted = _skip_space(text, position + in_array), 1, 0
    while text[position : position + 1] != ("]" if in_array else ""):
        line, counted = line + text.count("\n", counted, position), position
        value, end = _decode(text, position, path)
        yield Row(value, f"{path}, line {line}")
        position = _skip_space(text, end)
        if in_array and text[position : position + 1] == ",":
            position = _skip_space(text, position + 1)
    if text[position + 1 :].strip():
        raise MastercopyError(f"{path}: text follows the JSON array. Keep one array, or one object on each line.")


def read_object(path: Path) -> Mapping[str, Any]:
    text = _whole_text(path)
    value, end = _decode(text, _skip_space(text, 0), path)
    if not isinstance(value, dict) or text[end:].strip():
        raise MastercopyError(f"{path} must hold one JSON object.")
    return value


def _whole_text(path: Path) -> str:
    return "\n".join(line for _, line in read_lines(path))


def _skip_space(text: str, position: int) -> int:
    return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]


_DECODER = json.JSONDecoder(strict=False)


def _decode(text: str, position: int, path: Path, first_line: int = 1) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise MastercopyError(f"{where}: not valid JSON ({error.msg}). Mend the line; it may be cut off.") from error
    except (RecursionError, ValueError) as error:
        raise MastercopyError(
            f"{path}, line {first_line}: JSON nested too deeply or with too long a number."
        ) from error

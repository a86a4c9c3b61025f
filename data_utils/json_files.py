"""Reading JSON files that hold an object on each line, an array of objects, or a single object."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from data_utils.files import read_lines, read_text
from data_utils.row import Row
from mastercopy import MastercopyError

MAX_NESTING = 100
_WHITESPACE = re.compile(r"\s*")


def json_rows(path: Path) -> Iterator[Row]:
    """Yield a row for each JSON object in the file."""
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            yield from _rows_across_lines(path)
            return
        value, end = _decode(line, _skip_space(line, 0), path, number)
        if line[end:].strip():
            raise MastercopyError(f"{path}, line {number}: text follows the JSON object. Put one object on each line.")
        yield Row(value, f"{path}, line {number}")


def _rows_across_lines(path: Path) -> Iterator[Row]:
    """Yield the rows of a file whose objects may span lines: an array, or pretty-printed objects one after another."""
    text = read_text(path)
    position = _skip_space(text, 0)
    in_array = text[position] == "["
    if in_array:
        position = _skip_space(text, position + 1)
    line, line_counted_to = 1, 0
    while text[position : position + 1] != ("]" if in_array else ""):
        line += text.count("\n", line_counted_to, position)
        line_counted_to = position
        value, end = _decode(text, position, path)
        yield Row(value, f"{path}, line {line}")
        position = _skip_space(text, end)
        if in_array and text.startswith(",", position):
            position = _skip_space(text, position + 1)
    if text[position + 1 :].strip():
        raise MastercopyError(f"{path}: text follows the JSON array. Keep one array, or one object on each line.")


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that must hold exactly one JSON object."""
    text = read_text(path)
    value, end = _decode(text, _skip_space(text, 0), path, decoder=_DECODER)
    if not isinstance(value, dict) or text[end:].strip():
        raise MastercopyError(f"{path} must hold one JSON object.")
    return value


def _skip_space(text: str, position: int) -> int:
    return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]


class WrittenFloat(float):
    """A number that remembers how the file spelt it, such as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text


class _RepeatedName(Exception):
    """A JSON object has the same field twice, with different values."""


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] != value:
                raise _RepeatedName(name)
    return fields


_decoder = partial(json.JSONDecoder, strict=False, object_pairs_hook=_object_without_conflicts)
_DECODER = _decoder()
_ROW_DECODER = _decoder(parse_float=WrittenFloat, parse_constant=WrittenFloat)


def _decode(
    text: str, position: int, path: Path, first_line: int = 1, decoder: json.JSONDecoder = _ROW_DECODER
) -> tuple[Any, int]:
    """Return the JSON value at `position`, and where it ends. `first_line` is the text's line in the file."""
    try:
        value, end = decoder.raw_decode(text, position)
        if not _is_too_deep(value):
            return value, end
        raise RecursionError
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise MastercopyError(f"{where}: not valid JSON ({cause}). Fix the line; it may be cut off.") from error
    except _RepeatedName as error:
        problem = f"the field {error.args[0]!r} is there twice, with different values. Remove one"
    except RecursionError:
        problem = f"JSON nested too deeply. The limit is {MAX_NESTING} levels"
    except ValueError:
        problem = "a number has thousands of digits. Put it in quotes"
    line = first_line + text.count("\n", 0, position)
    raise MastercopyError(f"{path}, line {line}: {problem}.")


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True

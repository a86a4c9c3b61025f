"""JSON files: an object a line, an array of objects, or one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from data_utils.files import read_lines
from data_utils.row import Row
from mastercopy.errors import MastercopyError

MAX_NESTING = 100
_WHITESPACE = re.compile(r"\s*")


def json_rows(path: Path) -> Iterator[Row]:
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


def read_object(path: Path) -> dict[str, Any]:
    text = _whole_text(path)
    value, end = _decode(text, _skip_space(text, 0), path)
    if not isinstance(value, dict) or text[end:].strip():
        raise MastercopyError(f"{path} must hold one JSON object.")
    return value


def _whole_text(path: Path) -> str:
    return "\n".join(line for _, line in read_lines(path))


def _skip_space(text: str, position: int) -> int:
    return _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]


class _RepeatedName(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (repeated := [name for name, value in pairs if fields[name] != value]):
        raise _RepeatedName(repeated[0])
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _decode(text: str, position: int, path: Path, first_line: int = 1) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, position)
        if not _is_too_deep(value):
            return value, end
        raise RecursionError
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise MastercopyError(f"{where}: not valid JSON ({cause}). Mend the line; it may be cut off.") from error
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
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True

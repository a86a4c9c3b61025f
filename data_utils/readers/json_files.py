"""Reading JSON files that hold an object on each line, an array of objects, or a single object."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from data_utils.readers.files import nonblank_lines, read_text, suffix_of
from data_utils.readers.row import RepeatingObject, Row, pairs_of
from mastercopy import MastercopyError

MAX_NESTING = 100
_NOT_SPACE = re.compile(r"\S")


class WrittenFloat(float):
    """A float that keeps its spelling in the file, such as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text


def json_rows(path: Path, encoding: str) -> Iterator[Row]:
    _, first_line = next(nonblank_lines(path, encoding), (0, ""))
    if re.match(r"\s*(\[|\{\s*$)", first_line):  # an array, or objects that span lines
        text = re.sub(r",\s*\]\s*\Z", "]", read_text(path, encoding))  # allows a trailing comma
        rows = (each if isinstance(each, list) else [each] for each in _values(text, path))
        return (Row.of(row, f"{path}, row {number}") for number, row in enumerate(chain.from_iterable(rows), 1))
    lines = nonblank_lines(path, encoding)
    return (Row.of(row, f"{path}, line {number}") for number, line in lines for row in _values(line, path, number))


def read_object(path: Path) -> dict[str, Any]:
    match list(_values(read_text(path), path, decoder=_decoder())):
        case [dict(value)]:
            return value
    raise MastercopyError(f"{path} must hold one JSON object.")


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs:
        if fields[name] is not value and fields[name] != value:
            both = f"{reprlib.repr(value)} and {reprlib.repr(fields[name])}"
            raise ValueError(f"the field {name!r} is there twice, as {both}. Remove one")
    return fields


def _all_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object that keeps duplicate keys. `Row` rejects conflicting values only when they are read."""
    fields = dict(pairs)
    return fields if all(fields[name] is value for name, value in pairs) else RepeatingObject(pairs)


_decoder = partial(json.JSONDecoder, strict=False, object_pairs_hook=_unique_fields)
_ROW_DECODER = _decoder(parse_float=WrittenFloat, parse_constant=WrittenFloat, object_pairs_hook=_all_fields)


def _values(text: str, path: Path, line: int = 1, decoder: json.JSONDecoder = _ROW_DECODER) -> Iterator[Any]:
    """Yield each JSON value in `text`. `line` is the text's first line number in the file, for errors."""
    end = 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            _check_nesting(value, MAX_NESTING)
            yield value
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        remedy = "Fix the line: it may be cut off, or have a comment or a trailing comma"
        if decoder is _ROW_DECODER and "json" not in suffix_of(path):
            remedy += ". A table's name must end in .csv or .tsv"
        raise MastercopyError(f"{where}: not valid JSON ({cause}). {remedy}.") from error
    except RecursionError as error:
        raise MastercopyError(f"{path}, line {line}: JSON nested too deeply, over {MAX_NESTING} levels.") from error
    except ValueError as error:
        lines = f"line {line}" + " or later" * ("\n" in text)
        raise MastercopyError(f"{path}, {lines}: {error}.") from error


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for _, each in pairs_of(value) if isinstance(value, dict) else enumerate(value):
            _check_nesting(each, levels - 1)

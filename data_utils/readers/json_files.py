"""Reading JSON files that hold an object on each line, an array of objects, or a single object."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from data_utils.readers.files import MAX_LINE_CHARACTERS, nonblank_lines, read_lines, read_text, suffix_of
from data_utils.readers.row import RepeatingObject, Row, pairs_of
from mastercopy import MastercopyError

MAX_NESTING = 100
_PIECE_SIZE = 1 << 18  # characters of an array that are read at a time
_LONGEST_ATOM = 16  # a cut inside an escape or a word such as "false" is reported at its start
_LINE_END = re.compile("\r\n?")
_NOT_SPACE = re.compile(r"\S")


class WrittenFloat(float):
    """A float that keeps its spelling in the file, such as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text


def json_rows(path: Path, encoding: str) -> Iterator[Row]:
    pieces = (piece for _, piece in read_lines(path, encoding, piece_size=_PIECE_SIZE))
    if re.match(r"\s*(\[|\{\s*$)", next(filter(str.strip, pieces), "")):  # an array, or objects that span lines
        rows = enumerate(_Stream(path, encoding).items(), 1)
        return (Row.of(row, f"{path}, line {line}, row {number}") for number, (line, row) in rows)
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
    except (ValueError, RecursionError) as error:
        raise _explained(error, text, path, line, holds_rows=decoder is _ROW_DECODER) from error


class _Stream:
    """Reads the items of JSON arrays, and values outside any array, without holding the whole file."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        lines = read_lines(path, encoding, keep_endings=True, piece_size=_PIECE_SIZE)
        self._pieces = (_LINE_END.sub("\n", piece) if "\r" in piece else piece for _, piece in lines)
        self._text = ""
        self._at = 0  # how much of `_text` has been consumed
        self._line, self._column = 1, 0  # where `_at` is in the file

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yield each item with the line on which it begins. An array may end with a comma."""
        try:
            while first := self._peek():
                if first != "[":
                    yield self._line, self._value()
                    continue
                self._move_to(self._at + 1)
                while self._peek() != "]":
                    yield self._line, self._value()
                    if self._peek() == ",":
                        self._move_to(self._at + 1)
                    elif self._peek() != "]":
                        raise json.JSONDecodeError("Expecting ',' delimiter", self._text, self._at)
                self._move_to(self._at + 1)
        except (ValueError, RecursionError) as error:
            rest = self._text[self._at :]
            if isinstance(error, json.JSONDecodeError):  # count its line and column from `_at`
                error = json.JSONDecodeError(error.msg, rest, error.pos - self._at)
                error.colno += self._column if error.lineno == 1 else 0
            raise _explained(error, rest, self._path, self._line, holds_rows=True) from error

    def _peek(self) -> str:
        """Skip spaces, and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _ROW_DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - _LONGEST_ATOM or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    raise
            else:
                _check_nesting(value, MAX_NESTING)
                self._move_to(end)
                return value

    def _move_to(self, end: int) -> None:
        last_break = self._text.rfind("\n", self._at, end)
        self._line += self._text.count("\n", self._at, end)
        self._column = self._column + end - self._at if last_break < 0 else end - last_break - 1
        self._at = end

    def _read_more(self) -> bool:
        """At least double the unconsumed text, so that a long value is parsed only a few times."""
        parts = [self._text[self._at :]]
        if len(parts[0]) > MAX_LINE_CHARACTERS:
            raise ValueError(f"a row has over {MAX_LINE_CHARACTERS:,} characters. Split it")
        wanted = max(_PIECE_SIZE, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        if parts[1:]:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _explained(error: Exception, text: str, path: Path, line: int, holds_rows: bool) -> MastercopyError:
    """Describe an error from parsing `text`, which begins on `line`."""
    if isinstance(error, json.JSONDecodeError):
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        remedy = "Fix the line: it may be cut off, or have a comment or a trailing comma"
        if holds_rows and "json" not in suffix_of(path):
            remedy += ". A table's name must end in .csv or .tsv"
        return MastercopyError(f"{where}: not valid JSON ({cause}). {remedy}.")
    if isinstance(error, RecursionError):
        return MastercopyError(f"{path}, line {line}: JSON nested too deeply, over {MAX_NESTING} levels.")
    lines = f"line {line}" + " or later" * ("\n" in text)
    return MastercopyError(f"{path}, {lines}: {error}.")


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for _, each in pairs_of(value) if isinstance(value, dict) else enumerate(value):
            _check_nesting(each, levels - 1)

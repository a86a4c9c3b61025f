"""The one way users' text files are opened: any common encoding, any line ending, gzipped or not."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError

MAX_LINE_CHARACTERS = 256 << 20
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_FOLDED_QUOTES = {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "-"}
_NOT_DATA = {
    "version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    "<!doctype html": "is a web page, not the data. Download the raw file",
    "<html": "is a web page, not the data. Download the raw file",
}


def fold_quotes(text: str) -> str:
    for curly, plain in _FOLDED_QUOTES.items():
        text = text.replace(curly, plain)
    return text


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 4 and (start[0] == start[2] == 0) != (start[1] == start[3] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines without their endings. Only LF, CRLF and CR end a line."""
    number = 0
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            text = stack.enter_context(io.TextIOWrapper(raw, _encoding(raw.peek(4)[:4]), "surrogateescape"))
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                yield number, _checked(line, path, number)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise MastercopyError(f"cannot read {path}: {error.strerror}. Check the path.") from error
        raise MastercopyError(f"{path} is damaged after line {number} ({error}). Copy it again.") from error


def aligned_lines(path: Path, strip: bool = True) -> list[str]:
    """One example a line. A blank one would shift the rest or be empty, so only those at the end are allowed."""
    lines = [line.strip() if strip or line.isspace() else line for _, line in read_lines(path)]
    while lines and not lines[-1]:
        lines.pop()
    if not lines or "" in lines:
        where = f"{path}, line {lines.index('') + 1}" if lines else path
        raise MastercopyError(f"{where} is empty. Give it a text, or remove the example.")
    return lines


def _checked(line: str, path: Path, number: int) -> str:
    if len(line) > MAX_LINE_CHARACTERS:
        raise MastercopyError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split the line.")
    if number == 1:
        for start, problem in _NOT_DATA.items():
            if line[:100].lstrip().lower().startswith(start):
                raise MastercopyError(f"{path} {problem}.")
    if "\0" in line or not is_encodable(line):
        raise MastercopyError(f"{path}, line {number}: bytes that are not UTF-8 text. Save the file as UTF-8.")
    # Files joined by `cat` keep their byte-order marks.
    return line.removesuffix("\n").removeprefix("\ufeff")


def is_encodable(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False

"""The one way users' text files are opened: any common encoding, any line ending, compressed or not."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mastercopy.errors import MastercopyError

MAX_LINE_CHARACTERS = 256 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    b"\xff\xff\xff\xff": "an Arrow file. Write it with `to_parquet` or `to_json`",
}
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
    return suffix_of(path.with_suffix("")) if path.suffix.lower() in COMPRESSED_SUFFIXES else path.suffix.lower()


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
    number, begun = 0, False
    try:
        if path.is_fifo() or path.is_char_device():
            raise MastercopyError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if unpack := next((each for magic, each in _UNPACKERS.items() if re.match(magic, raw.peek(8))), None):
                raw = stack.enter_context(unpack(raw))
            start = raw.peek(4)[:4]
            if start in _OTHER_CONTAINERS:
                raise MastercopyError(f"{path} is {_OTHER_CONTAINERS[start]}.")
            text = stack.enter_context(io.TextIOWrapper(raw, _encoding(start), "surrogateescape"))
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if not begun and (begun := not line.isspace()):
                    _refuse_what_is_not_data(line, path)
                yield number, _checked(line, path, number)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise MastercopyError(f"cannot read {path}: {error.strerror}. Check the path.") from error
        raise MastercopyError(f"{path} is damaged after line {number} ({error}). Copy it again.") from error


def _refuse_what_is_not_data(first_line: str, path: Path) -> None:
    for start, problem in _NOT_DATA.items():
        if first_line[:100].lstrip().lower().startswith(start):
            raise MastercopyError(f"{path} {problem}.")


def _checked(line: str, path: Path, number: int) -> str:
    if len(line) > MAX_LINE_CHARACTERS:
        raise MastercopyError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split the line.")
    if "\0" in line or not is_encodable(line):
        raise MastercopyError(f"{path}, line {number}: bytes that are not UTF-8 text. Save the file as UTF-8.")
    # Files joined by `cat` keep their byte-order marks.
    return line.removesuffix("\n").removeprefix("\ufeff")


def filled_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, stripped, by their number."""
    lines = {number: line.strip() for number, line in read_lines(path) if line.strip()}
    if not lines:
        raise MastercopyError(f"{path} is empty. Put one text on each line.")
    return lines


def is_encodable(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False

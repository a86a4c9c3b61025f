"""Reading users' text files, in any common encoding, with any line ending, compressed or not."""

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

from mastercopy import MastercopyError

MAX_LINE_CHARACTERS = 256 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`",
    b"\xff\xff\xff\xff": "an Arrow file. Write it with `to_parquet` or `to_json`",
}
_NOT_DATA = {
    "version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    "<!doctype html": "is a web page, not the data. Download the raw file",
    "<html": "is a web page, not the data. Download the raw file",
}


def suffix_of(path: Path) -> str:
    """Return the file's suffix in lower case, ignoring compression: `.csv` for `a.CSV.gz`."""
    return suffix_of(path.with_suffix("")) if path.suffix.lower() in COMPRESSED_SUFFIXES else path.suffix.lower()


def _detect_encoding(start: bytes) -> str:
    """Guess the encoding from a file's first four bytes: by its byte-order mark, or by where the zero bytes are."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 4 and (start[0] == start[2] == 0) != (start[1] == start[3] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_lines(path: Path, keep_endings: bool = False) -> Iterator[tuple[int, str]]:
    """Yield each line's number, from 1, and its text, usually without the ending. Only LF, CRLF and CR end a line."""
    number = 0
    seen_text = False
    try:
        if path.is_fifo() or path.is_char_device():
            raise MastercopyError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, raw.peek(8)):
                    raw = stack.enter_context(decompress(raw))
                    break
            start = raw.peek(4)[:4]
            if start in _UNSUPPORTED_FORMATS:
                raise MastercopyError(f"{path} is {_UNSUPPORTED_FORMATS[start]}.")
            newline = "" if keep_endings else None
            text = stack.enter_context(io.TextIOWrapper(raw, _detect_encoding(start), "surrogateescape", newline))
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if not seen_text and not line.isspace():
                    seen_text = True
                    _check_is_data(line, path)
                yield number, _clean_line(line if keep_endings else line.removesuffix("\n"), path, number)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise MastercopyError(f"cannot read {path}: {error.strerror}. Check the path.") from error
        raise MastercopyError(f"{path} is damaged after line {number} ({error}). Copy it again.") from error


def _check_is_data(first_line: str, path: Path) -> None:
    """Raise if the file is what a failed download leaves: a Git LFS pointer or a web page."""
    for start, problem in _NOT_DATA.items():
        if first_line[:100].lstrip().lower().startswith(start):
            raise MastercopyError(f"{path} {problem}.")


def _clean_line(line: str, path: Path, number: int) -> str:
    """Check a line's length and encoding, and return it without a byte-order mark."""
    if len(line) > MAX_LINE_CHARACTERS:
        raise MastercopyError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split the line.")
    if "\0" in line or not is_encodable(line):
        raise MastercopyError(f"{path}, line {number}: bytes that are not UTF-8 text. Save the file as UTF-8.")
    # Files joined by `cat` keep their byte-order marks.
    return line.removeprefix("\ufeff")


def read_text(path: Path) -> str:
    """Return a whole file's text, with LF between its lines."""
    return "\n".join(line for _, line in read_lines(path))


def nonblank_lines(path: Path) -> dict[int, str]:
    """Return the stripped non-blank lines, keyed by line number. Raise if there are none."""
    lines = {number: line.strip() for number, line in read_lines(path) if line.strip()}
    if not lines:
        raise MastercopyError(f"{path} is empty. Put one text on each line.")
    return lines


def is_encodable(text: str) -> bool:
    """Return whether the text can be encoded as UTF-8, which fails if it holds a lone surrogate."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False

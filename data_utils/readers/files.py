"""Reading the lines of users' text files, compressed or not."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import filetype
import pyzstd
import xz

from mastercopy import MastercopyError

MAX_LINE_CHARACTERS = 256 << 20
# The standard library's bz2 and lzma stop silently at a damaged or padded second stream.
OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": lambda path: import_module("pyarrow").input_stream(path, compression="bz2"),
    ".xz": xz.open,
    ".zst": lambda path: pyzstd.open(path, level_or_option={pyzstd.DParameter.windowLogMax: 31}),
}
SURROGATE = re.compile("[\ud800-\udfff]")
_BINARY = "binary data, not text. Unpack a zip file. An Excel workbook's name must end in .xlsx, and Arrow's in .arrow"
# Zstandard, Arrow and the XML parser report a lack of memory only in an error's text.
_NO_MEMORY = re.compile(r"(?i)(out of|enough|allocate) memory|bad_alloc|failed to (launch worker thread|map segment)")
_OTHER_ENCODING = ' (in Excel, as "CSV UTF-8"), or give --data-encoding its encoding, such as cp1252 or gb18030'


def suffix_of(path: Path) -> str:
    """Return the file's suffix in lower case, ignoring compression: `.csv` for `a.CSV.gz`."""
    return suffix_of(path.with_suffix("")) if path.suffix.lower() in OPENERS else path.suffix.lower()


def out_of_memory(path: Path) -> MastercopyError:
    remedy = "Give the job more memory, or split the file and its longest texts"
    return MastercopyError(f"memory ran out while {path} was read. {remedy}.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn out-of-memory and OS errors from reading `path` into `MastercopyError`. Re-raise all others."""
    try:
        yield
    except MastercopyError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise out_of_memory(path) from error
        if isinstance(error, OSError) and error.strerror:
            remedy = " Check the path." if error.filename else ""
            raise MastercopyError(f"cannot read {path}: {error.strerror}.{remedy}") from error
        raise


def read_lines(
    path: Path, encoding: str | None = None, keep_endings: bool = False, piece_size: int | None = None
) -> Iterator[tuple[int, str]]:
    """Yield (line number, line) pairs. A byte-order mark in the file overrides `encoding`.

    With `piece_size`, a longer line comes in several pieces.
    """
    number = 0
    try:
        with reading(path):
            for number, line in _decoded_lines(path, encoding, piece_size or MAX_LINE_CHARACTERS + 1):
                yield number, line if keep_endings else line.rstrip("\r\n")
    except MastercopyError:
        raise
    except Exception as error:  # each decompressor raises its own exception types
        where = f" after line {number}" if number else ""
        raise MastercopyError(f"{path} is damaged{where}, or not text ({error}). Copy it again.") from error


def _decoded_lines(path: Path, encoding: str | None, piece_size: int) -> Iterator[tuple[int, str]]:
    if path.is_fifo() or path.is_char_device():
        raise MastercopyError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    opener = OPENERS.get(f".{filetype.guess_extension(path)}", partial(open, mode="rb"))
    with opener(path) as raw:
        head = raw.read(8192)
    marked = json.detect_encoding(head)
    is_latin_utf16 = encoding in (None, "utf-8") and head[:4].count(0) == 2  # UTF-16 without a byte-order mark
    used = marked if marked in ("utf-8-sig", "utf-16", "utf-32") or is_latin_utf16 else encoding or "utf-8"
    start = head.decode(used, "ignore")
    if re.match(r"(?i)\s*(version https://git-lfs|<!doctype html|<html)", start):
        raise MastercopyError(f"{path} is a web page or an LFS pointer. Get the raw file, or run `git lfs pull`.")
    with io.TextIOWrapper(opener(path), used, "surrogateescape", newline="") as text:
        number = 1
        for line in iter(lambda: text.readline(piece_size), ""):
            if len(line) > MAX_LINE_CHARACTERS:
                raise MastercopyError(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters. Split it.")
            if "\0" in line or (not line.isascii() and SURROGATE.search(line)):
                problem = f"bytes that are not {used.removesuffix('-sig').upper()} text. Save the file as UTF-8"
                problem += _OTHER_ENCODING if encoding else ""
                is_binary = "\0" in start + line or filetype.archive_match(head)
                raise MastercopyError(f"{path}, line {number}: {_BINARY if is_binary else problem}.")
            yield number, line.removeprefix("\ufeff")  # files joined by `cat` keep their byte-order marks
            number += line[-1] in "\r\n"


def read_text(path: Path, encoding: str | None = None) -> str:
    return "\n".join(line for _, line in read_lines(path, encoding))


def nonblank_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in read_lines(path, encoding) if line.strip())


def lines_in_place(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, with blank lines as "" so that output N matches line N. Drop trailing blank lines."""
    last = 0
    for number, line in nonblank_lines(path, encoding):
        yield from ((blank, "") for blank in range(last + 1, number))
        yield number, line
        last = number

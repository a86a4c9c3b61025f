"""Errors that a user can act on. The programs print them as one line, without a traceback."""

import argparse
import difflib
import os
import re
from collections.abc import Iterable
from typing import NoReturn

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL = re.compile(r"\s*([a-z][a-z0-9+._:-]*:)/(/?)", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^\s/]*:\S*(?=@)")  # matches user:password in a URL


class MastercopyError(Exception):
    """Bad input or a failed operation. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(_PASSWORD.sub("...", super().__str__()))


class CheckpointError(MastercopyError):
    """A checkpoint is absent, damaged, unwritable or does not fit the model."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's file is missing or fails its checksum. Only this error lets a resume skip a checkpoint."""


class NewerFormat(CheckpointError):
    """A later release wrote the checkpoint. It is not damaged, and is never skipped, pruned or replaced."""


class Unsupported(CheckpointError):
    """The state has a layout that mastercopy does not support. The engine's own code may still save or read it."""


class Archived(MastercopyError):
    """An object is in archival storage, such as S3 Glacier, and cannot be read until it is restored."""


def printable(text: object, keep: str = "") -> str:
    """Escape control characters except those in `keep`, so that a name cannot control a terminal or forge a line.

    The escapes are JSON's, so JSON stays valid.
    """
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else rf"\u{ord(found[0]):04x}", str(text))


def some_of(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6, prefix: str = "") -> str:
    """Return " Did you mean <prefix><closest known word>?", or "" if no known word is close to `word`."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `MastercopyError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise MastercopyError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def url_scheme(path: str | os.PathLike[str] | None) -> str | None:
    """Return the scheme of a URL, such as "s3", or None for a local path."""
    found = _URL.match(os.fspath(path or ""))
    # `Path` turns "s3://" into "s3:/", so one slash counts as a URL too, unless a folder named "s3:" exists.
    return found[1][:-1].lower() if found and (found[2] or not os.path.isdir(found[1])) else None


def refuse_url(path: str | os.PathLike[str] | None, what: str = "the path") -> None:
    """Raise if `path` is a URL. The message shows only the scheme, as the rest may hold a password."""
    if scheme := url_scheme(path):
        raise CheckpointError(
            f"{what} is a URL ({scheme}://...), and must be on a mounted file system. "
            "Give a local path, and copy the files to or from there."
        )

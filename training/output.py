"""Keeping a run alive after its output pipe or terminal closes. Imports only the standard library."""

import errno
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

_READER_IS_GONE = (errno.EPIPE, errno.EIO)  # a closed pipe, and a closed terminal
_PATIENCE_SECONDS = 2.0


def discard(descriptor: int) -> None:
    """Redirect a file descriptor to /dev/null."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


class _Lenient:
    """Wraps a text stream, and discards output once the pipe or terminal has closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"  # a sample's text may be beyond the locale's
        return self._call(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Callable[..., Any], *arguments: str) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            discard(self._stream.fileno())
            return method(*arguments)


@contextmanager
def outliving_its_reader() -> Iterator[None]:
    """Keep the block running if stdout or stderr closes, as when Ctrl-C kills `tee`."""
    streams: list[Any] = [_Lenient(sys.stdout), _Lenient(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield


def discard_if_blocked() -> None:
    """Redirect stdout or stderr to /dev/null if it is blocked, as by a pager, so the last save can proceed."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if not select.select([], [descriptor], [], _PATIENCE_SECONDS)[1]:
                discard(descriptor)

"""The two loggers. Warnings go to `mastercopy`. Progress and notices go to `mastercopy.progress`, which prints them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class _Printer(logging.Handler):
    """A handler that finds its stream for each message, since a progress bar or a notebook replaces the streams."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(record.getMessage(), flush=True)
        else:
            print(f"{record.levelname}: {record.getMessage()}", file=sys.stderr, flush=True)


_PRINTER = _Printer()
_is_quiet = ContextVar("is_quiet", default=False)

warnings = logging.getLogger("mastercopy")
progress = logging.getLogger("mastercopy.progress")
progress.setLevel(progress.level or logging.INFO)
progress.addHandler(_PRINTER)
progress.addFilter(lambda _: not _is_quiet.get())
progress.propagate = False  # a handler of the root logger would show each line a second time


@contextmanager
def quiet() -> Iterator[None]:
    """Drop this thread's progress and notices inside the block. Warnings still pass."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def print_warnings() -> None:
    """Print warnings to stderr. Only our programs call this: the library's users set up their own logging."""
    warnings.addHandler(_PRINTER)
    logging.getLogger("asyncio").addFilter(_is_not_lost_connection)


def _is_not_lost_connection(record: logging.LogRecord) -> bool:
    """Drop the traceback that aiohttp logs for a request that is cut off. The request is retried, or reported."""
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionError))

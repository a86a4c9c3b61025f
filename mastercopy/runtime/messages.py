"""Two loggers: `mastercopy` for warnings, and `mastercopy.progress`, which prints progress and notices."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class _Printer(logging.Handler):
    """A log handler that looks up stdout or stderr for each message, since progress bars and notebooks replace them."""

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
    """Silence this thread's progress messages and notices inside the block. Warnings are still logged."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def print_warnings() -> None:
    """Print warnings to stderr. Only the mastercopy commands call this: library users set up their own logging."""
    warnings.addHandler(_PRINTER)
    logging.getLogger("asyncio").addFilter(_is_not_lost_connection)


def _is_not_lost_connection(record: logging.LogRecord) -> bool:
    """Filter out aiohttp's traceback for a dropped connection. The request is retried or reported elsewhere."""
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionError))

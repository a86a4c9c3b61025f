"""Cleanup hooks for a hard exit, which skips `finally` blocks. This module imports only the standard library."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SECONDS = 5.0
_hooks: list[Callable[[], object]] = []


@contextmanager
def at_sudden_exit(hook: Callable[[], object]) -> Iterator[None]:
    """Register `hook` to be called on a hard exit inside the block. Other threads may still be running then."""
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.remove(hook)


def run() -> None:
    """Call the exit hooks, newest first. Return within a few seconds, even if a hook hangs."""

    def call_all() -> None:
        for hook in _hooks[::-1]:
            with suppress(Exception):  # the next start cleans up whatever a failed hook leaves
                hook()

    thread = threading.Thread(target=call_all, daemon=True)
    thread.start()
    thread.join(_SECONDS)

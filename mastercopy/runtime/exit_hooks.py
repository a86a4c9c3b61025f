"""Cleaning up when a program must end at once, where no `finally` block runs. It imports only the standard library."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SECONDS = 5.0
_hooks: list[Callable[[], object]] = []


@contextmanager
def at_sudden_exit(hook: Callable[[], object]) -> Iterator[None]:
    """Have `run` call `hook` if the process ends inside the block. Other threads are then still at work."""
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.remove(hook)


def run() -> None:
    """Call the hooks, the latest first. Return after a few seconds, even if one hangs."""

    def call_all() -> None:
        for hook in _hooks[::-1]:
            with suppress(Exception):  # what is left is cleaned up by the next start, as after a kill
                hook()

    thread = threading.Thread(target=call_all, daemon=True)
    thread.start()
    thread.join(_SECONDS)

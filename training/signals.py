"""Handling Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 during a run.

This imports no library that is slow to load, so a program can handle signals before its slow imports.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from mastercopy.errors import MastercopyError
from mastercopy.runtime import exit_hooks
from training.output import discard_if_blocked

_STARTING = "the run during start-up, before any training. Run the same command again."
ECHO_SECONDS = 0.5  # a repeat this soon is the same Ctrl-C, forwarded by a wrapper such as `timeout`
_exiting = threading.RLock()


def handled() -> list[signal.Signals]:
    """Return the signals that stop a run. Under `nohup`, SIGHUP stays ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, *[signal.SIGHUP] * hangs_up]


def _describe(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else f"A signal ({signal.Signals(number).name})"


def exit_now(line: str | None, status: int) -> NoReturn:
    """Print `line` and end the process, from any thread.

    A checkpoint that is being written is deleted, and a bucket's lease is released.
    """
    _exiting.acquire()  # if two threads exit at once, only one prints
    discard_if_blocked()
    exit_hooks.run()
    with suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # the progress bar hid the cursor
    with suppress(OSError):
        if line:
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))
    os._exit(status)


def install_startup_handlers() -> dict[signal.Signals, Any]:
    """Make a signal print a message and exit while a program imports its libraries. Return the previous handlers."""

    def report(number: int, _: object) -> None:
        exit_now(f"{_describe(number)} ended {_STARTING}" if _is_local_rank_0() else None, 128 + number)

    return {number: signal.signal(number, report) for number in handled()}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    """Reinstall the handlers that `install_startup_handlers` returned."""
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: a handler set from C


class _State:
    def __init__(self, end: Callable[[str, int], None] = exit_now, phase: str = _STARTING) -> None:
        self.end = end
        self.is_listening = False
        self.phase: str | None = phase  # completes the message "Ctrl-C ended ..."; None while signals are deferred
        self.received = 0  # the first signal that arrived
        self.interrupted_at = math.inf  # when Ctrl-C was first pressed


_state = _State()


@contextmanager
def listening(end: Callable[[str, int], None] = exit_now, phase: str = _STARTING) -> Iterator[None]:
    """Handle signals inside the block. A signal that ends the run calls `end(message, exit_status)`.

    A listener thread reacts too, because Python runs no handler while the main thread waits in a collective.
    """
    global _state
    if _state.is_listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    _state = _State(end, phase)
    _state.is_listening = True
    numbers = handled()
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    listener = threading.Thread(target=_listen, args=(reading, numbers), daemon=True)
    listener.start()
    previous_descriptor = signal.set_wakeup_fd(writing)
    previous_handlers = {number: signal.signal(number, _handle_in_main_thread) for number in numbers}
    try:
        yield
    finally:
        restore(previous_handlers)
        signal.set_wakeup_fd(previous_descriptor)
        os.close(writing)
        listener.join()
        os.close(reading)
        _state = _State()


def _listen(descriptor: int, numbers: list[signal.Signals]) -> None:
    while data := os.read(descriptor, 1):
        if data[0] in numbers:
            _handle_in_listener(data[0])


def _handle_in_main_thread(number: int, _: object) -> None:
    """Record a signal and, unless signals are deferred, end the run before the main thread does more work."""
    _state.received = _state.received or number
    discard_if_blocked()
    if _state.phase is not None:
        _end_run(number)


def _handle_in_listener(number: int) -> None:
    """Record a signal and end the run, unless signals are deferred. A second Ctrl-C ends it even then."""
    # torchrun passes the second Ctrl-C on as SIGTERM.
    if time.monotonic() - _state.interrupted_at > ECHO_SECONDS and number in (signal.SIGINT, signal.SIGTERM):
        line = "A second Ctrl-C ended the run at once. --resume continues from its last whole checkpoint."
        exit_now(line if _is_local_rank_0() else None, 128 + signal.SIGINT)
    is_first = number == signal.SIGINT and _state.interrupted_at == math.inf
    if is_first:
        _state.interrupted_at = time.monotonic()
    _state.received = _state.received or number
    if _state.phase is not None:
        _end_run(number)
    elif is_first and _is_local_rank_0():
        discard_if_blocked()
        with suppress(OSError):
            os.write(2, b"Stopping. Press Ctrl-C again to end at once.\n")


def _is_local_rank_0() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _end_run(number: int) -> None:
    _state.end(f"{_describe(number)} ended {_state.phase}", 128 + number)


@contextmanager
def deferred() -> Iterator[None]:
    """Defer signals until `begin_phase`: they then request a stop, and do not end the process."""
    if _state.is_listening or threading.current_thread() is not threading.main_thread():
        _state.phase = None
        yield
        return

    # Never kill a user's own process: raise after the block, or at once on a second Ctrl-C.
    def request_stop(number: int, _: object) -> None:
        if number == signal.SIGINT and time.monotonic() - _state.interrupted_at > ECHO_SECONDS:
            raise KeyboardInterrupt
        _state.received = _state.received or number
        if number == signal.SIGINT:
            _state.interrupted_at = time.monotonic()

    previous = {number: signal.signal(number, request_stop) for number in handled()}
    try:
        yield
        if _state.received:
            raise stopped_error(_state.received)
    finally:
        restore(previous)
        _state.received, _state.interrupted_at = 0, math.inf


def stopped_error(number: int) -> BaseException:
    """Return the exception that the Python API raises when a signal stops a run."""
    problem = "a signal stopped the run. Call the function again with resume=True to continue it."
    return KeyboardInterrupt() if number == signal.SIGINT else MastercopyError(problem)


def is_listening() -> bool:
    """Return whether `listening` is active: true in a mastercopy command, false in a user's own process."""
    return _state.is_listening


def received() -> int:
    """Return the number of the first signal that has arrived, or 0."""
    return _state.received


def join_in_stopping() -> None:
    """Signal this rank's main thread because another rank got a signal. This frees a thread blocked on output."""
    if _state.is_listening and _state.phase is None and not _state.received:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


def begin_phase(description: str) -> None:
    """Make signals end the run again, with `description` completing the message "Ctrl-C ended ...".

    A signal that arrived too late for the last training step ends the run now.
    """
    _state.phase = description
    if _state.is_listening and _state.received:
        _end_run(_state.received)

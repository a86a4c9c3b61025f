"""What Ctrl-C, SIGTERM and SIGUSR1 do to a run. It imports no library, so a program can listen before it loads any."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

NUMBERS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STARTING = "during start-up, before any training. Run the same command again."
_exiting = threading.RLock()


def name(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else f"A signal ({signal.Signals(number).name})"


def exit_now(line: str | None, status: int) -> NoReturn:
    """End the process from any thread. A checkpoint that is being written is not published, as after a kill."""
    _exiting.acquire()  # of two threads, only one prints
    with suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h\n")  # the progress bar hid the cursor
        if line:
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))
    os._exit(status)


def report_until_listening() -> dict[signal.Signals, Any]:
    """Handle the signals while a program imports its libraries. Gives the earlier handlers."""

    def report(number: int, _: object) -> None:
        exit_now(f"{name(number)} ended the run {_STARTING}" if _is_first_rank() else None, 128 + number)

    return {number: signal.signal(number, report) for number in NUMBERS}


def restore(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


class _State:
    def __init__(self) -> None:
        self.phase: str | None = _STARTING  # what to say of a signal now; None while it only asks for a stop
        self.received = 0  # the signal that asked for a stop
        self.interrupts = 0
        self.end: Callable[[str, int], None] = exit_now
        self.is_listening = False


_state = _State()


@contextmanager
def listening(end: Callable[[str, int], None] = exit_now) -> Iterator[None]:
    """Handle the signals inside the block. `end` is given the line and the exit status of one that ends the run.

    A thread reacts to them, as Python runs no handler while the main thread waits in a collective.
    """
    if _state.is_listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    vars(_state).update(vars(_State()), end=end, is_listening=True)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    listener = threading.Thread(target=_listen, args=(reading,), daemon=True)
    listener.start()
    earlier_descriptor = signal.set_wakeup_fd(writing)
    earlier = {number: signal.signal(number, _handle) for number in NUMBERS}
    try:
        yield
    finally:
        restore(earlier)
        signal.set_wakeup_fd(earlier_descriptor)
        os.close(writing)
        listener.join()
        os.close(reading)
        _state.is_listening = False


def _listen(descriptor: int) -> None:
    while data := os.read(descriptor, 1):
        if data[0] in NUMBERS:
            _react(data[0])


def _note(number: int) -> None:
    _state.received = _state.received or number


def _handle(number: int, _: object) -> None:
    """This runs in the main thread, which must do no more work if the signal ends the run."""
    _note(number)
    if _state.phase is not None:
        _end(number)


def _react(number: int) -> None:
    # torchrun passes the second Ctrl-C on as SIGTERM.
    if _state.interrupts and number != signal.SIGUSR1:
        line = "A second Ctrl-C ended the run at once. --resume continues from its last whole checkpoint."
        exit_now(line if _is_first_rank() else None, 128 + signal.SIGINT)
    _state.interrupts += number == signal.SIGINT
    _note(number)
    if _state.phase is not None:
        _end(number)
    elif number == signal.SIGINT and _is_first_rank():
        with suppress(OSError):
            os.write(2, b"Stopping after this step. Press Ctrl-C again to end at once.\n")


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _end(number: int) -> None:
    _state.end(f"{name(number)} ended the run {_state.phase}", 128 + number)


@contextmanager
def deferred() -> Iterator[Callable[[], int]]:
    """Inside the block a signal only asks for a stop. Gives a function that tells which signal did, or 0."""
    with listening():
        _state.phase = None
        yield lambda: _state.received


def begin_phase(description: str) -> None:
    """From now on a signal ends the run, with this said of it. So does one that the last step came too late for."""
    _state.phase = description
    if _state.is_listening and _state.received:
        _end(_state.received)

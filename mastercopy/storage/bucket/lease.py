"""A lease on a prefix, so that one job at a time writes there.

Nothing releases a lease when its job is killed. So the holder rewrites the lease object every few seconds. A new
job watches that object: it is refused if the object changes, and takes over if not. No clocks are compared.

Lease objects are numbered, and the highest counts. Taking over creates the next number, which only one job can do.
A stalled job may wake and rewrite its old object. So after a takeover, a higher one always stays, marked as released.
"""

import json
import os
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mastercopy.errors import CheckpointError, MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.storage import locking
from mastercopy.storage.location import Url, briefly

FOLDER = ".lease"
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0


class _Seen(NamedTuple):
    number: int
    content: dict[str, Any]


class Lease:
    """One job's exclusive right to write under a prefix. Entering also tests list, write and read access.

    Only one process enters the lease. The job's other processes can check it, given the same `holder` token.
    """

    def __init__(self, prefix: Url, holder: str | None = None) -> None:
        self._prefix = prefix
        self.holder = holder or locking.job_token()
        self._fences = False  # whether an earlier holder may still be alive
        self._number = 0
        self._renewals = count()
        self._is_over = threading.Event()
        self._hook = ExitStack()
        self._renewer = threading.Thread(target=self._keep_renewing, name="mastercopy-lease", daemon=True)

    def __enter__(self) -> "Lease":
        with briefly():
            abandoned = self._wait_for_expiry()
            self._number = abandoned.number + 1 if abandoned else 1
            if abandoned:
                self._fences = bool(abandoned.content.get("fences")) or not _has_ended(abandoned.content)
            self._object(self._number).create(self._content())
            seen = self._current()
            if not self._is_own(seen):
                raise self._in_use(seen)
            for number in self._numbers():
                if number < self._number:
                    self._object(number).delete()
        self._renewer.start()
        self._hook.enter_context(at_sudden_exit(self._release))
        return self

    def __exit__(self, *_: object) -> None:
        with self._hook:
            self._release()

    def _release(self) -> None:
        self._is_over.set()
        self._renewer.join(RENEWAL_SECONDS)
        with briefly(), suppress(MastercopyError):  # a lease that cannot be released expires
            if self._renewer.is_alive() or not self._is_own(self._current()):
                return
            if self._fences:
                self._object(self._number).write(self._content(released=True))
            else:
                self._object(self._number).delete()

    def confirm(self) -> None:
        seen = self._current()
        if not self._is_own(seen):
            taken = f"another job has taken it over ({seen.content.get('holder')})" if seen else "it was deleted"
            raise CheckpointError(f"this job has lost its lease on {self._prefix}: {taken}.")

    def check_access(self) -> None:
        probe = self._prefix / FOLDER / f"probe-{ranks.rank()}"
        with briefly():
            if not self._is_own(self._current()):
                where = ranks.rank_and_host()
                raise CheckpointError(f"{where} does not see what rank 0 wrote to {self._prefix}. Give all one store.")
            probe.write(b"probe")
            probe.delete()

    def _wait_for_expiry(self) -> _Seen | None:
        """Wait for the current lease to expire, and return it (None if absent). Raise if its holder is alive."""
        seen = self._current()
        started = time.monotonic()
        while seen and not _has_ended(seen.content) and time.monotonic() - started < EXPIRY_SECONDS:
            if time.monotonic() - started > 2 * RENEWAL_SECONDS:
                silent = f"{self._prefix} is leased to a job that is silent ({seen.content.get('holder')})"
                ranks.warn_once(f"{silent}. This job takes over after {EXPIRY_SECONDS:g} s.")
            time.sleep(RENEWAL_SECONDS / 5)
            earlier, seen = seen, self._current()
            if seen and seen != earlier and not seen.content.get("released"):
                raise self._in_use(seen)
        return seen

    def _keep_renewing(self) -> None:
        while not self._is_over.wait(RENEWAL_SECONDS):
            with briefly(), suppress(MastercopyError):  # the next upload reports a lasting outage, or a lost lease
                self.confirm()
                self._object(self._number).write(self._content())

    def _content(self, released: bool = False) -> bytes:
        process = {"holder": self.holder, "kernel": _kernel(), "pid": os.getpid()}
        state = {"renewal": next(self._renewals), "fences": self._fences, "released": released}
        return json.dumps(process | state).encode()

    def _object(self, number: int) -> Url:
        return self._prefix / FOLDER / str(number)

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in (self._prefix / FOLDER).listing() if name.isdecimal())

    def _current(self) -> _Seen | None:
        numbers = self._numbers()
        data = self._object(numbers[-1]).read() if numbers else None
        if data is None:
            return None
        try:
            return _Seen(numbers[-1], dict(json.loads(data)))
        except (ValueError, TypeError):
            return _Seen(numbers[-1], {})

    def _is_own(self, seen: _Seen | None) -> bool:
        return seen is not None and seen.content.get("holder") == self.holder

    def _in_use(self, seen: _Seen | None) -> CheckpointError:
        if seen is None:
            return CheckpointError(f"{self._prefix} does not list what was just written to it. Save elsewhere.")
        problem = f"{self._prefix} is in use by another job ({seen.content.get('holder')})"
        return CheckpointError(f"{problem}. Wait for it, or save under another name.")


def _kernel() -> str | None:
    """Return an id of this boot and this container. Processes that share it can see each other's pids."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _has_ended(content: dict[str, Any]) -> bool:
    """Return whether the lease is certainly free: released, or held by a dead process on this machine."""
    if content.get("released"):
        return True
    if _kernel() is None or content.get("kernel") != _kernel():
        return False
    try:
        os.kill(content.get("pid", 0), 0)
    except (ProcessLookupError, PermissionError, TypeError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False

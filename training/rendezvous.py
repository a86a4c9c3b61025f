"""Giving each attempt of a job keys of its own in the launcher's store.

torchrun keeps its store when it restarts the ranks, so they would read the dead attempt's addresses. Its count of
restarts cannot tell the attempts apart, as each node counts only its own failures.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from mastercopy.errors import MastercopyError

_met: list[tuple[dist.Store, int, int]] = []  # kept for the later runs of this process


def store_of_this_attempt(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Meet the other ranks. Return a store that no earlier attempt has used, this rank, and the number of ranks."""
    if not _met:  # a second meeting could reach rank 0's first store just as that closes
        _met.append(next(dist.rendezvous("env://", timeout=timeout)))
    store, rank, size = _met[0]
    store.set_timeout(timeout)
    desk = dist.PrefixStore("mastercopy/attempts", store)
    if rank == 0:
        attempt = _name_the_attempt(desk, size, timeout)
    else:
        # No ticket is issued twice, so its answer comes from the rank 0 that is alive now.
        attempt = desk.get(f"ticket/{desk.add('tickets', 1)}").decode()
        desk.add(f"{attempt}/joined", 1)
    return dist.PrefixStore(attempt, store), rank, size


def _name_the_attempt(desk: dist.Store, size: int, timeout: timedelta) -> str:
    """Answer each ticket with a new name, until all the other ranks have joined under it."""
    attempt = secrets.token_hex(8)
    answered = max(0, desk.add("tickets", 0) - size)
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := desk.add(f"{attempt}/joined", 0) + 1) < size:
        issued = desk.add("tickets", 0)
        for ticket in range(answered + 1, issued + 1):
            desk.set(f"ticket/{ticket}", attempt)
        answered = issued
        if time.monotonic() > deadline:
            problem = f"only {joined} of {size} ranks started within {timeout / timedelta(minutes=1):g} minute(s)"
            raise MastercopyError(f"{problem}. Check the other nodes, or raise --timeout-minutes.")
        time.sleep(0.005)
    return attempt

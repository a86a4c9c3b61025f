"""Giving each restart of a job its own key prefix in the launcher's store.

torchrun keeps its store across restarts, so new ranks would read the dead ranks' addresses. Its count of
restarts cannot tell the attempts apart, as each node counts only its own failures.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from mastercopy.errors import MastercopyError

_met: list[tuple[dist.Store, int, int]] = []  # the rendezvous result, reused by later runs in this process


def store_of_this_attempt(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Rendezvous, and return (store, rank, world size). The store has no keys from before a restart."""
    if not _met:  # a second rendezvous could connect to rank 0's old store as it closes
        _met.append(next(dist.rendezvous("env://", timeout=timeout)))
    store, rank, size = _met[0]
    store.set_timeout(timeout)
    desk = dist.PrefixStore("mastercopy/attempts", store)
    if rank == 0:
        attempt = _name_the_attempt(desk, size, timeout)
    else:
        # Ticket numbers are never reused, so the reply comes from the current rank 0 and not a dead one.
        attempt = desk.get(f"ticket/{desk.add('tickets', 1)}").decode()
        desk.add(f"{attempt}/joined", 1)
    return dist.PrefixStore(attempt, store), rank, size


def _name_the_attempt(desk: dist.Store, size: int, timeout: timedelta) -> str:
    """On rank 0, pick a random key prefix and hand it out until every other rank has joined."""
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

"""Detecting whether all ranks called `save_model`. Under DDP, Transformers' Trainer lets rank 0 call it alone."""

import os
import time
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

from mastercopy.runtime import ranks

PATIENCE_SECONDS = 10.0
_ALL = "all"
_ALONE = "alone"
_calls_at_step: Counter[int] = Counter()


def on_all_ranks_or_rank_0(step: int, save: Callable[[], None]) -> None:
    """Run `save` on all ranks if they all call this in time. Otherwise run it on rank 0 alone, as a single process.

    A late rank waits for rank 0 to finish. Ranks meet in the c10d store, because a collective cannot be cancelled.
    """
    if ranks.world_size() == 1:
        save()
        return
    _calls_at_step[step] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store keeps its keys across restarts
    call = f"mastercopy/{attempt}/{step}/{_calls_at_step[step]}"
    store = dist.PrefixStore(call, dist.distributed_c10d._get_default_store())
    if ranks.rank() != 0:
        if _wait_for_verdict(store) == _ALL:
            save()
    elif _all_arrive(store):
        store.set("verdict", _ALL)
        save()
    else:
        try:
            with ranks.alone():
                save()
        finally:
            store.set("verdict", _ALONE)


def _wait_for_verdict(store: dist.Store) -> str:
    """Report this rank as present, and wait for rank 0 to say whether all ranks save or it saved alone."""
    try:
        store.add("present", 1)
        store.wait(["verdict"], ranks.timeout())
        return store.get("verdict").decode()
    except dist.DistNetworkError:  # rank 0, which hosted the c10d store, has exited
        return _ALONE


def _all_arrive(store: dist.Store) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while store.add("present", 0) < ranks.world_size() - 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True

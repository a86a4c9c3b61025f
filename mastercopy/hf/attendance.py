"""Finding out whether all ranks have called `save_model`. The stock Trainer lets rank 0 call it alone under DDP."""

import os
import time
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

from mastercopy import ranks

PATIENCE_SECONDS = 10.0
_ALL, _ALONE = "all", "alone"
_calls_at_step: Counter[int] = Counter()


def with_or_without_the_others(step: int, save: Callable[[], None]) -> None:
    """Run `save` on all ranks if they come in time, and else on rank 0 as if it were the only one.

    A rank that comes late waits until rank 0 is done. A collective could not be called off, so this uses the store.
    """
    if ranks.world_size() == 1:
        save()
        return
    _calls_at_step[step] += 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives a restart
    call = f"mastercopy/{attempt}/{step}/{_calls_at_step[step]}"
    store = dist.PrefixStore(call, dist.distributed_c10d._get_default_store())
    if ranks.rank() != 0:
        if _verdict(store) == _ALL:
            save()
    elif _all_come(store):
        store.set("verdict", _ALL)
        save()
    else:
        try:
            with ranks.alone():
                save()
        finally:
            store.set("verdict", _ALONE)


def _verdict(store: dist.Store) -> str:
    try:
        store.add("present", 1)
        store.wait(["verdict"], ranks.timeout())
        return store.get("verdict").decode()
    except dist.DistNetworkError:  # rank 0 kept the store, and has ended
        return _ALONE


def _all_come(store: dist.Store) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while store.add("present", 0) < ranks.world_size() - 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True

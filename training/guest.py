"""Running a command inside a user's Python process, and restoring its global state afterwards."""

import csv
import gc
import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo import config as dynamo

from mastercopy.runtime import device, ranks
from mpu.groups import forget_groups
from training.process import leave_process_group

_one_at_a_time = threading.RLock()  # the random generators and the default dtype belong to the whole process
_left_standing: set[object] = set()  # process groups that we created and could not destroy after an error
_COMPILER_LIMITS = ("recompile_limit", "fail_on_recompile_limit_hit")


@contextmanager
def as_guest() -> Iterator[None]:
    """Run the block with PyTorch's default dtype and grad modes, then restore the process's global state."""
    with _one_at_a_time, ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(csv.field_size_limit, csv.field_size_limit())
        undo.enter_context(device.keeping_settings())
        undo.enter_context(ranks.keeping_timeout())
        undo.enter_context(dynamo.patch({name: getattr(dynamo, name) for name in _COMPILER_LIMITS}))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.current_device().type, enabled=False))
        torch.set_default_dtype(torch.float32)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def in_process_group() -> Iterator[None]:
    """On exit, free the block's model, and destroy the process group unless the caller created it.

    After an error on several ranks the group is kept: destroying it could hang while other ranks wait in it.
    """
    is_ours = not dist.is_initialized() or dist.group.WORLD in _left_standing
    _left_standing.clear()
    is_safe = ranks.launched_size() == 1
    try:
        yield
        ranks.all_sum(0)
        is_safe = True
    finally:
        forget_groups()
        gc.collect()  # reference cycles in the engine keep the model alive
        device.release_cached_memory()
        if is_ours and is_safe:
            leave_process_group()
        elif is_ours:
            _left_standing.add(dist.group.WORLD)

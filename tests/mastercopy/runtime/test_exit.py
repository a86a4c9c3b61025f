"""A program may exit right after a call, without ending its process group."""

import os
import subprocess
import sys

import pytest

# Each pair of ranks gives gloo's threads the lowest priority, so that the main thread gets ahead of them.
_PROGRAM = """
import gc, os, sys
import torch.distributed as dist
from mastercopy.runtime import ranks

gc.freeze()
for attempt in range(6):
    children = []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting-{attempt}", rank=rank, world_size=2)
        ranks.all_sum(0)
        cores = sorted(os.sched_getaffinity(0))
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, {cores[rank % len(cores)]})
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        ranks.gather("last words")
        sys.exit(0)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
"""


@pytest.mark.long  # beside other work, the threads starve for many seconds
@pytest.mark.skipif(sys.platform != "linux", reason="it sets the priority of threads")
def test_gloos_threads_do_not_abort_the_exit():
    subprocess.run([sys.executable, "-c", _PROGRAM], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

"""A process's life as one rank: joining the others, stopping on a signal, and reporting an error once."""

import ctypes
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

import mpu
from arguments import Settings
from mastercopy import ranks
from mastercopy.errors import MastercopyError, printable

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def join_ranks(args: Settings) -> None:
    """Set up the device, the process groups and the random streams. One process alone is a world of one."""
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(args.local_rank or 0)))
    if torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count() and args.distributed_backend == "nccl":
            raise MastercopyError(
                f"there are more processes than the {torch.cuda.device_count()} GPU(s). Launch fewer."
            )
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    else:
        tune_for_cpu()
        if args.compile and not shutil.which(os.environ.get("CXX", "g++")):
            raise MastercopyError("--compile needs a C++ compiler on a CPU. Install g++, or name another in CXX.")
        if "distributed_backend" in args.explicit and args.distributed_backend == "nccl":
            ranks.say("Notice: --distributed-backend nccl needs a GPU, and there is none: using gloo.")
    _meet(args.distributed_backend if torch.cuda.is_available() else "gloo")
    mpu.initialize_model_parallel(args.model_parallel_size)
    seed_everything(args.seed)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mpu.model_parallel_cuda_manual_seed(seed)


def _meet(backend: str, timeout: timedelta | None = None) -> None:
    if dist.is_initialized():
        return
    one_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.launched_size())) == ranks.launched_size()
    if (
        sys.platform == "linux"
        and one_node
        and os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    ):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or gloo looks the host's name up
    if ranks.launched_size() == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=timeout)


def tune_for_cpu() -> None:
    if "OMP_NUM_THREADS" not in os.environ and (on_this_node := int(os.environ.get("LOCAL_SIZE", "1"))) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // on_this_node))  # DeepSpeed's launcher leaves it to us
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then asks for huge pages
    # glibc returns each large tensor to the kernel when it is freed, and faulting it in again costs more than using it.
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def peak_memory() -> int:
    """The most bytes that this process has held: in tensors on its GPU, or without one, resident."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


@contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """Inside the block, SIGTERM and SIGUSR1 only set the event."""
    received = threading.Event()
    numbers = (signal.SIGTERM, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: received.set()) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def as_a_program() -> Iterator[None]:
    """Turn a user's error into one line from one rank and exit status 1 on each, and leave the process group."""
    joins_here = not dist.is_initialized()
    try:
        yield
    except MastercopyError as error:
        _print_once(f"error: {printable(error)}")
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    if joins_here and dist.is_initialized():
        ranks.total(0)
        mpu.destroy_model_parallel()
        dist.destroy_process_group()


def _print_once(line: str) -> None:
    """A launcher kills the other ranks as soon as one exits, so none leaves before the line is out."""
    store: Any = None
    key = f"mastercopy/{xxhash.xxh3_64_hexdigest(line.encode(errors='replace'))}"
    place = 1
    if ranks.launched_size() > 1:
        with suppress(RuntimeError, ValueError):
            _meet("gloo", timedelta(seconds=60))
            store = dist.distributed_c10d._get_default_store()
            place = store.add(key, 1)
    if place == 1:
        print(line, file=sys.stderr, flush=True)
    if store is not None:
        with suppress(RuntimeError):
            store.add(f"{key}/done", 1)
            deadline = time.monotonic() + 3
            while store.add(f"{key}/done", 0) < ranks.launched_size() and time.monotonic() < deadline:
                time.sleep(0.02)

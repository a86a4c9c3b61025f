"""A process's life as one rank: joining the others, stopping on a signal, and reporting an error once."""

import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist
import xxhash

import mpu
from arguments import Settings
from fp16.apex import allow_apex
from mastercopy import device, ranks
from mastercopy.errors import MastercopyError, print_warnings, printable
from mastercopy.live.zero import import_deepspeed
from training import hardware


def join_ranks(args: Settings) -> None:
    """Set up the device, the process groups and the random streams. One process alone is a world of one."""
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(args.local_rank or 0)))
    allow_apex(not args.no_apex)
    if args.deterministic:
        device.make_deterministic()
    if device.has_gpu():
        hardware.take_gpu(local_rank)
    else:
        hardware.tune_for_cpu()
        if "distributed_backend" in args.explicit and args.distributed_backend == "nccl":
            ranks.say("Notice: --distributed-backend nccl needs a GPU, and there is none: using gloo.")
    if args.compile and (compiler := hardware.missing_compiler()):
        raise MastercopyError(f"--compile needs {compiler}.")
    backend = args.distributed_backend if device.has_gpu() else "gloo"
    timeout = timedelta(minutes=args.timeout_minutes)
    if not dist.is_initialized() or "timeout_minutes" in args.explicit:  # or a script's own timeout stands
        ranks.set_timeout(timeout)
    if not dist.is_initialized():
        _meet(backend, timeout)
        if backend == "nccl":
            hardware.refuse_shared_gpus()
    if args.deepspeed:
        import_deepspeed()  # a version that is refused fails now, and not after the data has been read
    if args.cpu_optimizer:
        hardware.share_cores()
    mpu.initialize_model_parallel(args.model_parallel_size)
    seed_everything(args.seed)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mpu.model_parallel_cuda_manual_seed(seed)


def _meet(backend: str, timeout: timedelta) -> None:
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
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        dist.init_process_group(backend, timeout=timeout)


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
    print_warnings()
    try:
        yield
    except MastercopyError as error:
        _print_once(f"error: {printable(error)}")
        raise SystemExit(1) from None
    except RuntimeError as error:
        if "Timed out waiting" not in str(error):  # gloo's words, for which it has no class of error
            raise
        minutes = ranks.timeout() / timedelta(minutes=1)
        _print_once(
            f"error: another rank did not answer for {minutes:g} minute(s). "
            "If it was only busy, as with a slow disk or a large corpus, raise --timeout-minutes."
        )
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

"""A process's life as one rank: joining the others, stopping on a signal, and reporting an error once."""

import os
import random
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist

import mpu
from arguments import Settings
from fp16.apex import allow_apex
from mastercopy import device, ranks
from mastercopy.errors import MastercopyError, print_warnings, printable
from mastercopy.live.zero import import_deepspeed
from training import hardware, signals
from training.watchdog import LOST_RANK, Watchdog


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
            ranks.log("Notice: --distributed-backend nccl needs a GPU, and there is none: using gloo.")
    if args.compile and (compiler := hardware.missing_compiler()):
        raise MastercopyError(f"--compile needs {compiler}.")
    backend = args.distributed_backend if device.has_gpu() else "gloo"
    timeout = timedelta(minutes=args.timeout_minutes)
    if not dist.is_initialized() or "timeout_minutes" in args.explicit:  # or a script's own timeout stands
        ranks.set_timeout(timeout)
    meets_here = not dist.is_initialized()
    _meet(backend, timeout)
    _start_watchdog()
    if meets_here and backend == "nccl":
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


class _Program:
    """What `as_a_program` shares with `join_ranks`, which a user's script calls too."""

    wants_watchdog = False
    watchdog: Watchdog | None = None


def _start_watchdog() -> None:
    if _Program.wants_watchdog and _Program.watchdog is None and dist.get_world_size() > 1:
        _Program.watchdog = Watchdog()


@contextmanager
def as_a_program(trains: bool = False, watched: bool = True) -> Iterator[None]:
    """Turn a failure on any rank into one line from one rank and a non-zero exit on all. Leave the process group.

    A program that is not `watched` has its own means to end ranks that wait for a failed one.
    """
    joins_here = not dist.is_initialized()
    print_warnings()
    _Program.wants_watchdog = watched
    try:
        with signals.listening(_end_by_signal) if trains else nullcontext():
            with _reporting_failures():
                yield
                if dist.is_initialized():
                    ranks.all_sum(0)
            if _Program.watchdog:
                _Program.watchdog.finish()
    finally:
        _Program.wants_watchdog = False
        _Program.watchdog = None
    if joins_here and dist.is_initialized():
        mpu.destroy_model_parallel()
        dist.destroy_process_group()


def _end_by_signal(line: str, status: int) -> None:
    if _Program.watchdog is None:
        signals.exit_now(line, status)
    _Program.watchdog.abort(line, status)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _fail(None, 128 + signal.SIGINT)
    except SystemExit as error:
        if _Program.watchdog is None:
            raise
        if isinstance(error.code, int) and error.code > 0:
            _fail(None, error.code)
        _fail(f"error: {printable(ranks.describe_crash(error))}", 1)
    except Exception as error:
        problem = _explained(error)
        if problem is None and ranks.launched_size() == 1:
            raise
        if os.environ.get("MASTERCOPY_TRACEBACK"):
            traceback.print_exc()
        _fail(f"error: {printable(problem or _located(error))}", 1)


def _explained(error: Exception) -> str | None:
    """What to say of an error that a user can mend."""
    if isinstance(error, MastercopyError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        return (
            f"{ranks.describe_crash(error).rstrip('.')}. It is out of memory: lower --batch-size, "
            "or add --checkpoint-activations or --zero-stage."
        )
    # These are gloo's words, for which it has no classes of error.
    if isinstance(error, RuntimeError) and "Timed out waiting" in str(error):
        return (
            f"another rank did not answer for {ranks.timeout() / timedelta(minutes=1):g} minute(s). "
            "If it was only busy, as with a slow disk or a large corpus, raise --timeout-minutes."
        )
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
        return LOST_RANK
    return None


def _located(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{'/'.join(Path(place.filename).parts[-2:])}, line {place.lineno}"
    return f"{ranks.describe_crash(error)} ({where}). Set MASTERCOPY_TRACEBACK=1 for the traceback."


def _fail(line: str | None, status: int) -> NoReturn:
    if line and ranks.launched_size() > 1 and _Program.watchdog is None:  # the others must hear of it
        with suppress(RuntimeError, ValueError):
            _meet("nccl" if device.has_gpu() else "gloo", timedelta(seconds=60))
            _Program.wants_watchdog = True
            _start_watchdog()
    if _Program.watchdog:
        _Program.watchdog.fail(line, status)
    elif line:
        print(line, file=sys.stderr, flush=True)
    raise SystemExit(status) from None

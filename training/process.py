"""Running one rank of a job: joining the process group, and ending all ranks on an error."""

import os
import re
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import mpu
from arguments import Fact, Settings, report_lack
from engines.random_state import seed_everything
from mastercopy.errors import MastercopyError, printable
from mastercopy.live.zero import import_deepspeed
from mastercopy.runtime import device, ranks
from mastercopy.runtime.exit_hooks import at_sudden_exit
from mastercopy.runtime.messages import print_warnings
from ops.cpu.tuning import tune_for_cpu
from ops.dispatch import configure_kernels
from training import hardware, signals
from training.output import outliving_its_reader
from training.rendezvous import store_of_this_attempt
from training.watchdog import LOST_RANK, Watchdog, describe_timeout


def init_distributed(args: Settings) -> None:
    """Set up the device, the process groups, the kernels and the random streams."""
    tune_process()
    join_ranks(args)
    configure_process(args)


def tune_process() -> None:
    """Tune the CPU, which cannot be undone, and allow more open files. Do not call this in a user's own process."""
    if not device.has_gpu():
        tune_for_cpu()
    # Each gloo group has a socket to every other rank, so a few hundred ranks exceed the usual limit of 1,024.
    # gloo's lazy connections would need fewer, but they can hang, and cannot receive from any rank.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses its own unlimited hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def configure_process(args: Settings) -> None:
    """Choose the kernels and seed the RNGs. Separate from `join_ranks`, as a checkpoint may supply these flags."""
    configure_kernels(use_reference=args.reference_kernels, allow_apex=not args.no_apex)
    if args.deterministic:
        device.make_deterministic()
    if not device.has_gpu():
        report_lack(args, Fact.GPU)
    if args.tf32 and device.is_ampere_or_later():
        device.allow_tf32(True)
    elif args.tf32:
        report_lack(args, Fact.AMPERE)
    if args.compile and (compiler := hardware.missing_compiler()):
        raise MastercopyError(f"--compile needs {compiler}.")
    if args.compile:
        _keep_compiling()
    seed_everything(args.seed)


def select_device(args: Settings) -> None:
    """Select this rank's GPU. If the GPU is unusable, raise instead of falling back to the CPU."""
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(args.local_rank or 0)))
    if device.has_gpu():
        hardware.select_local_gpu(local_rank)
    else:
        hardware.refuse_unusable_gpu()


def join_ranks(args: Settings) -> None:
    """Set up the device and the process groups, even for a single process. Runs no GPU collective."""
    select_device(args)
    if not device.has_gpu() and "distributed_backend" in args.explicit and args.distributed_backend == "nccl":
        ranks.log("Notice: --distributed-backend nccl needs a GPU, and there is none: using gloo.")
    backend = args.distributed_backend if device.has_gpu() else "gloo"
    timeout = timedelta(minutes=args.timeout_minutes)
    if not dist.is_initialized() or "timeout_minutes" in args.explicit:  # otherwise keep the script's timeout
        ranks.set_timeout(timeout)
    is_new_group = not dist.is_initialized()
    _init_process_group(backend, timeout)
    _start_watchdog()
    if is_new_group and backend == "nccl":
        hardware.refuse_shared_gpus()
    if args.deepspeed:
        import_deepspeed()  # fail early on an unsupported version, before the data is read
    if args.cpu_optimizer:
        hardware.share_cores()
    mpu.initialize_model_parallel(args.model_parallel_size)


def _keep_compiling() -> None:
    """Stop `torch.compile` from falling back to eager mode, which draws different dropout masks on a GPU.

    A fallback between a forward pass and its recomputation would give wrong gradients.
    """
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 128)  # each grad mode, dtype or size 1 recompiles
    config.fail_on_recompile_limit_hit = True


def _init_process_group(backend: str, timeout: timedelta) -> None:
    if dist.is_initialized():
        return
    one_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.launched_size())) == ranks.launched_size()
    is_loopback = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    if sys.platform == "linux" and one_node and is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # otherwise gloo resolves the host name
    if ranks.launched_size() == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        store, rank, size = store_of_this_attempt(timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


class _Program:
    """Watchdog state shared by `run_as_program` and `join_ranks`. A user's script gets no watchdog."""

    wants_watchdog = False
    watchdog: Watchdog | None = None


def _start_watchdog() -> None:
    if _Program.wants_watchdog and _Program.watchdog is None and dist.get_world_size() > 1:
        _Program.watchdog = Watchdog()


@contextmanager
def run_as_program(trains: bool = False, watched: bool = True) -> Iterator[None]:
    """If any rank fails, print one error line and exit non-zero on all ranks. A crash also prints its traceback.

    The process group is destroyed afterwards. With `trains`, signals are handled too.
    With `watched=False` no watchdog starts, and the caller must end ranks that wait for a failed one.
    """
    owns_group = not dist.is_initialized()
    print_warnings()
    _Program.wants_watchdog = watched
    try:
        with ExitStack() as stack:
            if trains:
                stack.enter_context(outliving_its_reader())
                stack.enter_context(signals.listening(_end_by_signal))
            with _reporting_failures():
                yield
                if dist.is_initialized():
                    ranks.all_sum(0)
            if _Program.watchdog:
                _Program.watchdog.finish()
    finally:
        _Program.wants_watchdog = False
        _Program.watchdog = None
    if owns_group:
        leave_process_group()


def leave_process_group() -> None:
    if dist.is_initialized():
        mpu.destroy_model_parallel()
        ranks.close_channels()
        dist.destroy_process_group()


def _end_by_signal(line: str, status: int) -> None:
    if _Program.watchdog is None:
        signals.exit_now(line, status)
    _Program.watchdog.abort(line, status)


@contextmanager
def _reporting_failures() -> Iterator[None]:
    try:
        with at_sudden_exit(_print_crash_under_way):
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
        problem = _user_message(error)
        if problem is None and ranks.launched_size() == 1 and not isinstance(error, OSError):
            raise
        _print_traceback(error)
        _fail(f"error: {printable(problem or ranks.describe_crash(error))}", 1)


def _print_traceback(error: BaseException | None) -> None:
    """Print an error's traceback, unless the error is one that the user can fix."""
    if isinstance(error, Exception) and _user_message(error) is None:
        print(printable("".join(traceback.format_exception(error)), keep="\n"), end="", file=sys.stderr, flush=True)


def _print_crash_under_way() -> None:
    """Print the exception that the main thread is still unwinding, if other ranks end the job first."""
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    _print_traceback(found[1] if isinstance(found, tuple) else found)  # Python 3.11 gives a tuple


def _user_message(error: Exception) -> str | None:
    """Return the message for an error that a user can fix, or None for any other."""
    if isinstance(error, MastercopyError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        return (
            f"{ranks.describe_crash(error).rstrip('.')}. It is out of memory: lower --batch-size, "
            "add --checkpoint-activations, or shard the model over more GPUs, as --fsdp does."
        )
    if ranks.launched_size() == 1:
        return None
    # gloo has no exception classes of its own, so match its messages.
    if isinstance(error, RuntimeError) and re.search("Timed out waiting|wait timeout after", str(error)):
        return describe_timeout()
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
        return LOST_RANK
    return None


def _fail(line: str | None, status: int) -> NoReturn:
    if line and ranks.launched_size() > 1 and _Program.watchdog is None:  # the other ranks must be told
        with suppress(RuntimeError, ValueError, MastercopyError):
            _init_process_group("nccl" if device.has_gpu() else "gloo", timedelta(seconds=60))
            _Program.wants_watchdog = True
            _start_watchdog()
    if _Program.watchdog:
        _Program.watchdog.fail(line, status)
    elif line:
        print(line, file=sys.stderr, flush=True)
    raise SystemExit(status) from None

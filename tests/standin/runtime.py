"""The stand-in's counterpart of `torch.cuda`: one stream, one generator, and as many GPUs as are visible."""

import contextlib
import os
import sys
import threading
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.standin import counts

NAME = "standin"
DEADLOCK_STATUS = 3

generator = torch.Generator()
stream = threading.RLock()  # held while a collective is under way
memory = types.SimpleNamespace(allocated=0, peak=0)
_selected = 0


def wait_for_device(cause):
    """Block as a read of a GPU does, until the collectives queued before it have ended."""
    place = counts.caller()
    counts.waits[f"{place} {cause}"] += 1
    if not stream.acquire(timeout=float(os.environ.get("STANDIN_PATIENCE", "120"))):
        print(f"DEADLOCK: {place} reads the device behind a collective that does not end.", file=sys.stderr, flush=True)
        os._exit(DEADLOCK_STATUS)
    stream.release()


@contextlib.contextmanager
def drawing_on_device():
    """Inside the block, the CPU's kernels draw from the device's generator."""
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def capability(device=None):
    return divmod(int(os.environ.get("STANDIN_SM", "90")), 10)


def _visible():
    """An empty CUDA_VISIBLE_DEVICES hides only the real GPUs."""
    return (os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1,2,3,4,5,6,7").split(",")


def _set_device(device):
    global _selected
    index = device if isinstance(device, int) else torch.device(device).index or 0
    if index >= len(_visible()):
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    _selected = index


def _properties(device=None):
    # Slurm hides the other tasks' GPUs in a cgroup, and then each task's own is number 0.
    task = os.environ.get("SLURM_LOCALID", "") if "SLURM_GPUS_PER_TASK" in os.environ else ""
    uuid = f"{NAME}-{task}-{_visible()[_selected]}"
    major, minor = capability()
    return types.SimpleNamespace(name="stand-in GPU", uuid=uuid, total_memory=80 << 30, major=major, minor=minor)


def _reset_peak(device=None):
    memory.peak = memory.allocated


def _constant(value):
    return lambda *_, **__: value


class _Stream(contextlib.nullcontext):
    """Also an event. All work is done by the time that it is queued, so there is nothing to order."""

    def __init__(self, *_, **__):
        super().__init__()

    wait_stream = wait_event = wait = record = _constant(None)
    query = _constant(True)
    elapsed_time = _constant(1.0)

    def record_event(self, event=None):
        return event or _Stream()

    def synchronize(self):
        wait_for_device("synchronize")


FUNCTIONS = {
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], _constant(True)),
    **dict.fromkeys(["is_current_stream_capturing", "_is_in_bad_fork"], _constant(False)),
    **dict.fromkeys(["init", "_lazy_init", "empty_cache"], _constant(None)),
    # Dynamo files its handlers by these objects, so no two may be the same.
    **{name: type(name, (_Stream,), {}) for name in ("Stream", "Event", "device")},
    **{name: lambda *_: _Stream() for name in ("stream", "current_stream", "default_stream")},
    **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: memory.allocated),
    **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda *_: memory.peak),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], generator.manual_seed),
    "reset_peak_memory_stats": _reset_peak,
    "memory_stats": lambda *_: {},
    "device_count": lambda: len(_visible()),
    "set_device": _set_device,
    "current_device": _constant(0),  # a backend written in Python has one index, whichever GPU is selected
    "get_device_properties": _properties,
    "get_device_name": lambda *_: _properties().name,
    "get_device_capability": capability,
    "get_amp_supported_dtype": _constant([torch.float16, torch.bfloat16]),
    "synchronize": lambda *_, **__: wait_for_device("synchronize"),
    "default_generators": (generator,),
    "initial_seed": generator.initial_seed,
    "get_rng_state": lambda *_: generator.get_state(),
    "set_rng_state": lambda state, *_: generator.set_state(state),
    "get_rng_state_all": lambda: [generator.get_state()],
    "set_rng_state_all": lambda states: generator.set_state(states[0]),
}

_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(FUNCTIONS, _initialized=True)
_setup_privateuseone_for_python_backend(NAME, _module)
DEVICE = torch.device(NAME, 0)

"""Assigning a rank its share of the machine: a GPU and CPU cores."""

import ctypes
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import torch

from mastercopy import MastercopyError
from mastercopy.runtime import device, ranks

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor id, and a PCI class prefix
_NVML_VERSION_MISMATCH = 18  # NVML's error after a driver upgrade without a reboot


def select_local_gpu(local_rank: int) -> None:
    """Select this rank's GPU. The index wraps, since Slurm's `--gpus-per-task 1` shows each rank one GPU."""
    index = local_rank % device.gpu_count()
    device.select_gpu(index)
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed selects the GPU again, by this variable


def refuse_unusable_gpu() -> None:
    """Raise if the machine has a GPU that the user did not hide. Call this only when PyTorch finds no GPU."""
    if not device.gpus_are_hidden() and (_driver_has_gpu() or _has_gpu_without_driver()):
        raise device.unusable_gpu_error()


def _driver_has_gpu() -> bool:
    """Return whether NVML finds a GPU. NVML works with any driver version, and counts only this job's GPUs."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if status := nvml.nvmlInit_v2():
        return status == _NVML_VERSION_MISMATCH
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return count.value > 0


def _has_gpu_without_driver() -> bool:
    """Return whether the PCI bus has an NVIDIA GPU that neither NVIDIA's driver nor a VM has claimed."""
    for slot in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((slot / name).read_text().strip() for name in ("vendor", "class"))
            is_taken = (slot / "driver").resolve().name in ("nvidia", "vfio-pci")
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER) and not is_taken:
                return True
    return False


def refuse_shared_gpus() -> None:
    """Raise if two ranks share a GPU, which NCCL would report only at its first collective.

    Every rank must call this.
    """
    first_users: dict[str, int] = {}
    for rank, gpu in enumerate(ranks.gather(device.gpu_identity())):
        if first_users.setdefault(gpu, rank) != rank:
            raise MastercopyError(
                f"there are more processes than GPUs: ranks {first_users[gpu]} and {rank} would share {gpu}. "
                "Launch fewer, or add --distributed-backend gloo."
            )


def missing_compiler() -> str | None:
    """Name the compiler that `torch.compile` is missing, with a remedy. Return None if none is missing."""
    if device.has_gpu():  # Triton builds its launchers in C
        compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
        found = any(map(shutil.which, compilers))
        return None if found else "a C compiler on a GPU. Install gcc, or name another in CC"
    found = bool(shutil.which(os.environ.get("CXX", "g++")))
    return None if found else "a C++ compiler on a CPU. Install g++, or name another in CXX"


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_cores() -> None:
    """Divide a node's cores among its ranks, for an optimizer that runs on the host. Every rank must call this.

    An OMP_NUM_THREADS that the user set is kept. The value 1 that torchrun sets for several ranks is overridden.
    """
    host = socket.gethostname()
    own = usable_cores()
    all_ranks = ranks.gather((host, sorted(own)))
    neighbours = sum(other_host == host and not own.isdisjoint(cores) for other_host, cores in all_ranks)
    chosen = os.environ.get("OMP_NUM_THREADS")
    set_by_torchrun = chosen == "1" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1
    if set_by_torchrun or (chosen is None and neighbours > 1):
        torch.set_num_threads(max(1, len(own) // neighbours))
    ranks.log(f"The optimizer runs on the host, with {torch.get_num_threads()} thread(s) for each rank.")

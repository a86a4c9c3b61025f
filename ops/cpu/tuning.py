"""Setting up a process to compute on a CPU: its threads, its kernel caches and its allocator."""

import ctypes
import os
from contextlib import suppress

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's numbers for these options
_CACHED_CPU_KERNELS = 64  # decoding reuses about 45 kernels


def tune_for_cpu() -> None:
    """Set up threads, kernel caches and malloc for CPU work. Irreversible; call it before the first matmul."""
    local_ranks = int(os.environ.get("LOCAL_SIZE", "1"))  # DeepSpeed's launcher sets no thread count
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then asks for huge pages
    # oneDNN and ideep, PyTorch's layer over it, each keep the kernels of 1,024 shapes, at a megabyte or more apiece.
    # A packed batch has a new number of rows in nearly every step, so it fills both caches and gains little from them.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_CACHED_CPU_KERNELS))
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(_CACHED_CPU_KERNELS))
    # By default glibc returns freed large tensors to the OS, and the page faults on reuse cost more than the compute.
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)

"""Memory-mapping a file without keeping it open. Python's `mmap` holds a descriptor for as long as the map lives."""

import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mastercopy import MastercopyError

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_LIBC.mmap.restype = ctypes.c_void_p
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_MAP_FAILED = ctypes.c_void_p(-1).value


def map_array(path: Path, dtype: DTypeLike) -> np.ndarray:
    """Return a file as a read-only array. The file is unmapped when the last view of the array is gone."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return np.empty(0, dtype)
        address = _LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            if code == errno.ENOMEM:
                problem = f"cannot map {path}: this process has used up its memory maps, or its address space"
                raise MastercopyError(f"{problem}. Use fewer files, or raise vm.max_map_count or `ulimit -v`.")
            raise OSError(code, os.strerror(code), str(path))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _LIBC.munmap, address, size).atexit = False  # a thread may still read during the exit
    return np.frombuffer(memoryview(memory).toreadonly(), dtype)

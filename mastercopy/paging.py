"""Releasing the pages of a memory-mapped file, which otherwise stay resident once read. No data is lost."""

import ctypes
import mmap
import sys
import weakref

from torch import Tensor

_MADV_PAGEOUT = 21
_MIN_BYTES = 1 << 20


def page_out(address: int, size: int) -> None:
    """Ask Linux to reclaim the pages of a memory range. Do nothing for a small range, or on other systems."""
    if sys.platform == "linux" and size >= _MIN_BYTES:
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def borrowed(mapped: Tensor) -> Tensor:
    """Return a view of a memory-mapped tensor, whose pages are reclaimed when the view is garbage-collected."""
    view = mapped.detach()
    weakref.finalize(view, page_out, view.data_ptr(), view.nbytes)
    return view

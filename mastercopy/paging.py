"""Pages of a mapped file stay resident once they are read. These let Linux take them back, which loses nothing."""

import ctypes
import mmap
import sys
import weakref

from torch import Tensor

_MADV_PAGEOUT = 21
_WORTH_IT_BYTES = 1 << 20


def page_out(address: int, size: int) -> None:
    if sys.platform == "linux" and size >= _WORTH_IT_BYTES:
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def borrowed(mapped: Tensor) -> Tensor:
    """The same values, paged out when the caller has done with them."""
    view = mapped.detach()
    weakref.finalize(view, page_out, view.data_ptr(), view.nbytes)
    return view

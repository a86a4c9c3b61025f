"""`python peak_heap.py FILE PROGRAM [FLAGS]` runs a program, and writes its peak of allocated bytes to FILE.

The resident set would also count freed memory that the allocator keeps, which varies by hundreds of MiB between runs.
"""

import ctypes
import runpy
import sys
import threading
from pathlib import Path

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS]


_, output, *sys.argv = sys.argv
sys.path[0] = str(Path(sys.argv[0]).parent)
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = _Mallinfo
ended = threading.Event()
samples: list[int] = []


def sample() -> None:
    while not ended.wait(0.005):
        heap = mallinfo()
        samples.append(heap.uordblks + heap.hblkhd)  # bytes in use on the heap, plus mmapped blocks


threading.Thread(target=sample, daemon=True).start()
runpy.run_path(sys.argv[0], run_name="__main__")
ended.set()
Path(output).write_text(str(max(samples)))

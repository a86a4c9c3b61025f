"""What a GPU would have done for this process."""

import atexit
import json
import os
import sys
from collections import Counter
from pathlib import Path

launches = Counter()  # by operator; a `foreach` operator or a collective is one
waits = Counter()  # of the host for the device, by the line that caused them
host_rounds = Counter()  # collectives on host tensors among two or more ranks, by line
attention = Counter()  # forward calls, by backend and shape
unpinned_copies = Counter()  # queued from pageable memory, for which CUDA may wait; by line
traffic = None  # while it is a list, each launch adds (operator, shape, bytes) for what it reads and writes

_PLUMBING = tuple(
    f"{os.sep}{part}" for part in ("torch/", "standin/", "counting.py", "ranks.py", "contextlib.py", "warnings.py")
)


def caller():
    """The nearest line that is neither PyTorch's nor plumbing."""
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in _PLUMBING):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


def touch(operator, tensors):
    if traffic is not None:
        traffic.extend((operator, tuple(tensor.shape), tensor.nbytes) for tensor in tensors)


def totals():
    counters = {"launches": launches, "waits": waits, "host_rounds": host_rounds, "unpinned_copies": unpinned_copies}
    details = {name: dict(counter.most_common()) for name, counter in (counters | {"attention": attention}).items()}
    return {name: counter.total() for name, counter in counters.items()} | {"details": details}


@atexit.register
def _write():
    if _FILE is None or os.environ.get("RANK", "0") != "0":
        return
    # A launcher has no rank and launches nothing. It must not write over what its rank 0 wrote.
    if launches or _modified() == _MODIFIED_AT_START:
        _FILE.write_text(json.dumps(totals(), indent=1) + "\n")


def _modified():
    return _FILE.stat().st_mtime_ns if _FILE and _FILE.exists() else None


_FILE = Path(os.environ["STANDIN_COUNTS"]).absolute() if os.environ.get("STANDIN_COUNTS") else None
_MODIFIED_AT_START = _modified()

"""Logging, small collectives and error handling across ranks.

Messages travel as JSON over gloo, so they need no pickle and never wait on a GPU stream.
"""

import atexit
import json
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError, Unsupported, printable
from mastercopy.runtime import messages

T = TypeVar("T")
MAIN = "main"
BACKGROUND = "background"
UPLOAD = "upload"
STOPPING = "stopping"
_SHORT_BYTES = 248
_REPORTING_SECONDS = 2.0
_ANSWERING_SECONDS = 0.5

_ERRORS = (DamagedCheckpoint, Unsupported, CheckpointError, MastercopyError)  # subclasses first

_timeout: timedelta | None = None
_channels: dict[object, dict[str, Any]] = {}  # default process group -> {channel name: gloo group}
_reporters: dict[str, threading.Thread] = {}  # for each channel, the last thread that reported a crash
_is_alone = ContextVar("is_alone", default=False)
_is_unlaunched = ContextVar("is_unlaunched", default=False)


def rank() -> int:
    """Return this process's global rank, even before the process group is initialised."""
    if _is_unlaunched.get():
        return 0
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def rank_and_host() -> str:
    """Return "rank N on HOST", for error messages."""
    return f"rank {rank()} on {socket.gethostname()}"


def world_size() -> int:
    """Return the number of ranks that take part in collectives: 1 without a process group, or inside `alone`."""
    return dist.get_world_size() if dist.is_initialized() and not _is_alone.get() else 1


def member() -> int:
    """Return this process's rank among the `world_size` that take part in collectives."""
    return rank() if world_size() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Make this module's collectives local inside the block, so that this rank waits for no other."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@contextmanager
def as_only_process() -> Iterator[None]:
    """Act as rank 0 of a single-process job inside the block, even under a launcher."""
    token = _is_unlaunched.set(True)
    try:
        with alone():
            yield
    finally:
        _is_unlaunched.reset(token)


def launched_size() -> int:
    """Return the number of launched processes, even before the process group is initialised."""
    if _is_unlaunched.get():
        return 1
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def log(message: str) -> None:
    """Log progress or a notice on rank 0, with control characters escaped."""
    if rank() == 0:
        messages.progress.info(printable(message))


def warn(message: str) -> None:
    """Log a warning on rank 0, with control characters escaped."""
    if rank() == 0:
        messages.warnings.warning(printable(message))


@cache
def warn_once(message: str) -> None:
    warn(message)


def timeout() -> timedelta:
    """Return the timeout of the process groups that mastercopy creates.

    Unless `set_timeout` was called, this is the default process group's timeout, but at least 30 minutes.
    """
    if _timeout is not None:
        return _timeout
    world: Any = dist.group.WORLD
    with suppress(AttributeError, RuntimeError):  # MPI's groups have no options
        return max(dist.default_pg_timeout, world._get_backend(world._device_types[0]).options._timeout)
    return dist.default_pg_timeout


def set_timeout(duration: timedelta) -> None:
    """Set the timeout of the process groups that mastercopy creates. Call this before the first collective."""
    global _timeout
    _timeout = duration


@contextmanager
def keeping_timeout() -> Iterator[None]:
    """Undo `set_timeout` after the block."""
    global _timeout
    before = _timeout
    try:
        yield
    finally:
        _timeout = before


def group(channel: str) -> Any:
    """Return the gloo process group named `channel`. The first call creates the groups, so all ranks must make it."""
    world = dist.group.WORLD
    if world not in _channels:
        # Collectives match by order, so a second thread needs a group of its own.
        _channels[world] = {name: dist.new_group(backend="gloo", timeout=timeout()) for name in (MAIN, BACKGROUND)}
    return _channels[world][channel]


def open_channel(channel: str) -> None:
    """Create an extra gloo process group named `channel`. Every rank must call this, in its main thread."""
    if world_size() > 1:
        group(MAIN)
        channels = _channels[dist.group.WORLD]
        if channel not in channels:
            channels[channel] = dist.new_group(backend="gloo", timeout=timeout())


@atexit.register
def close_channels() -> None:
    """Destroy the gloo groups. A gloo thread that frees tensors during Python's shutdown would abort the process."""
    for channel in _channels.get(dist.group.WORLD, {}).values():
        dist.destroy_process_group(channel)
    _channels.clear()


def gather(value: T, channel: str = MAIN) -> list[T]:
    """Return every rank's JSON value, in rank order, on all ranks."""
    if world_size() == 1:
        return [json.loads(json.dumps(value))]
    payload = json.dumps(value).encode()
    # A short value travels with its length, in one collective.
    parts = _all_gather(len(payload).to_bytes(8) + payload[:_SHORT_BYTES].ljust(_SHORT_BYTES), channel)
    longest = max(int.from_bytes(part[:8]) for part in parts)
    if longest <= _SHORT_BYTES:
        return [json.loads(part[8:]) for part in parts]
    return [json.loads(part) for part in _all_gather(payload.ljust(longest), channel)]


def _all_gather(data: bytes, channel: str) -> list[bytes]:
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(everyone, mine, group=group(channel))
    return [part.numpy().tobytes() for part in everyone]


def exchange(values: Sequence[T], channel: str = MAIN) -> list[T]:
    """Send each rank its JSON value of `values`, and return the value from each. No rank sees what others get."""
    payloads = [json.dumps(value).encode() for value in values]
    if world_size() == 1:
        return [json.loads(payloads[0])]
    sizes = torch.tensor([len(each) for each in payloads], device="cpu")
    arriving = torch.empty_like(sizes)
    dist.all_to_all_single(arriving, sizes, group=group(channel))
    sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8)
    received = sent.new_empty(int(arriving.sum()))
    dist.all_to_all_single(received, sent, arriving.tolist(), sizes.tolist(), group=group(channel))
    return [json.loads(part.numpy().tobytes()) for part in received.split(arriving.tolist())]


def collect(value: T, channel: str = MAIN) -> list[T]:
    """Return every rank's JSON value on rank 0, and [] on the others."""
    nothing: list[Any] = [None] * (world_size() - 1)
    received = exchange([value, *nothing], channel)
    return [] if member() else received


def from_rank_0(data: bytes) -> bytes:
    """Return rank 0's `data` on every rank."""
    size = int(broadcast(torch.tensor(len(data), device="cpu")))
    if world_size() == 1 or not size:
        return data if size else b""
    buffer = torch.frombuffer(bytearray(size if rank() else data), dtype=torch.uint8)
    dist.broadcast(buffer, 0, group=group(MAIN))
    return buffer.numpy().tobytes()


def digest(value: Any) -> str:
    """Return a hash of a JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value).encode())


def distinct(value: T) -> list[T]:
    """Return the distinct JSON values among all ranks, starting with rank 0's. Each value is sent only once."""
    if world_size() == 1:
        return [value]
    digests = gather(digest(value))
    senders = sorted(digests.index(each) for each in set(digests))
    if len(senders) == 1:
        return [value]
    values = gather(value if rank() in senders else None)
    return [cast(T, values[sender]) for sender in senders]


def union(names: Iterable[str]) -> list[str]:
    """Return the union of all ranks' names, in the same order on every rank."""
    return list(dict.fromkeys(name for of_rank in distinct(list(names)) for name in of_rank))


def broadcast(tensor: Tensor, sender: int = 0) -> Tensor:
    """Return a copy of the sender's CPU tensor. Every rank must pass a tensor of the same shape and dtype."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if world_size() > 1:
        dist.broadcast(copy.view(-1).view(torch.uint8), sender, group=group(MAIN))
    return copy


def gather_on_rank_0(tensor: Tensor) -> list[Tensor]:
    """Return every rank's CPU tensor on rank 0, and [] on the others. All must have the same shape and dtype."""
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(0 if rank() else world_size())]
    as_bytes = [each.reshape(-1).view(torch.uint8) for each in (tensor.contiguous(), *copies)]
    dist.gather(as_bytes[0], as_bytes[1:] or None, 0, group=group(MAIN))
    return copies


def all_sum(*values: float, channel: str = MAIN) -> list[float]:
    """Return the sum of each value over all ranks."""
    sums = torch.tensor(values, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(sums, group=group(channel))
    return sums.tolist()


@contextmanager
def all_or_fail(channel: str = MAIN) -> Iterator[None]:
    """Raise on every rank if the block raises on any.

    On a `MastercopyError` or `OSError`, this rank waits for the others to leave the block. So raising either before a
    collective inside the block would hang.
    """
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    if failure is not None and not isinstance(failure, MastercopyError | OSError):
        _report_crash(_describe(failure), channel)
        raise failure
    reports = gather(None if failure is None else _describe(failure), channel)
    for report in filter(None, reports):
        raise _ERRORS[report["kind"]](report["text"]) from failure


def _report_crash(report: dict[str, Any], channel: str) -> None:
    """Send a crash report to the other ranks. Wait only briefly, as they may be stuck in a different collective."""
    if world_size() == 1:
        return
    earlier = _reporters.get(channel)

    def send() -> None:
        if earlier:
            earlier.join()
        with suppress(RuntimeError):
            gather(report, channel)

    _reporters[channel] = threading.Thread(target=send, daemon=True)
    _reporters[channel].start()
    _reporters[channel].join(_REPORTING_SECONDS)


def describe_crash(error: BaseException) -> str:
    """Describe an unexpected error in one line that names this rank."""
    first_line = str(error).strip().partition("\n")[0]
    return f"rank {rank()} failed with {type(error).__name__}: {first_line}".removesuffix(": ")


def _describe(error: Exception) -> dict[str, Any]:
    """Return an error as JSON: its text, and the index in `_ERRORS` of the class that the ranks will raise."""
    text = str(error) if isinstance(error, MastercopyError | OSError) else describe_crash(error)
    kinds = (index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
    return {"text": text, "kind": next(kinds, _ERRORS.index(MastercopyError))}


def run_on_rank_0(function: Callable[[], T], channel: str = MAIN) -> T:
    """Run `function` on rank 0, and return its JSON result or raise its error on every rank."""
    result: Any = None
    with all_or_fail(channel):
        if rank() == 0:
            result = function()
    return gather(result, channel)[0]


def run_patiently(function: Callable[[], T], channel: str) -> T:
    """Run `function` on every rank, however long it takes, and raise on all if it raises on any.

    The ranks exchange heartbeats meanwhile, so a frozen rank still triggers the process group's timeout.
    """
    if world_size() == 1:
        return function()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"mastercopy-{channel}", daemon=True).start()
    while all_sum(not wait([outcome], _ANSWERING_SECONDS).done, channel=channel)[0]:
        pass
    with all_or_fail(channel):
        return outcome.result()

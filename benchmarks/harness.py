"""Running a benchmark. Contenders run in separate processes and take turns, so that drift affects all alike."""

import ctypes
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.ratios import Ratio
from mastercopy.runtime import ranks
from mastercopy.runtime.device import has_gpu, peak_memory, synchronize
from ops.cpu.tuning import tune_for_cpu
from training.hardware import refuse_unusable_gpu


@dataclass(frozen=True)
class Turn:
    seconds: float
    amount: float = 1  # the work done, in the comparison's unit
    flops: float | None = None
    memory: int | None = None  # bytes; if None, the harness fills in the process's peak
    result: Sequence[float] = ()  # outputs to compare, which should match across contenders
    note: str = ""


Measured = Mapping[str, Sequence[Turn]]


@dataclass(frozen=True)
class Contender:
    name: str
    turns: Callable[[], Iterator[Turn]]  # sets up and warms up before it yields the first turn
    ranks: int = 1
    threads: int | None = None
    is_baseline: bool = False  # ratios use the fastest baseline, or the first contender if none is marked
    is_tuned: bool = True  # whether its process gets mastercopy's allocator and caches on a CPU


@dataclass(frozen=True)
class Comparison:
    title: str
    unit: str | None  # the unit of work for rates; None reports seconds instead
    contenders: Sequence[Contender]
    turns: int = 3
    parts: int = 1  # a turn is the sum of this many, between which the other contenders run
    most_turns: int = 0  # up to this many are taken, until every ratio is known to within `PRECISION`

    def values(self, turns: Sequence[Turn]) -> list[float]:
        """Return each turn's rate, or its seconds if there is no unit."""
        return [turn.amount / turn.seconds if self.unit else turn.seconds for turn in turns]

    def baseline(self, measured: Measured) -> str:
        names = [each.name for each in self.contenders if each.is_baseline] or [self.contenders[0].name]
        return max(names, key=lambda name: median(turn.amount / turn.seconds for turn in measured[name]))

    def ratio(self, name: str, measured: Measured) -> Ratio:
        return Ratio.of(self.values(measured[name]), self.values(measured[self.baseline(measured)]))

    def is_settled(self, measured: Measured) -> bool:
        """Return whether enough turns have been taken. Only the ratios of those that are no baseline count."""
        count = len(measured[self.contenders[0].name])
        if not self.turns <= count < self.most_turns:
            return count >= self.turns
        judged = [each.name for each in self.contenders if not each.is_baseline and measured[each.name][0].amount]
        return all(self.ratio(name, measured).is_precise for name in judged)


def timed(work: Callable[[], object]) -> float:
    """Return the seconds that `work` takes, waiting for the device and for all ranks before and after it."""

    def now() -> float:
        synchronize()
        ranks.all_sum(0)  # a barrier on the host
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def with_extra_memory(work: Callable[[], object], amount: float = 1, note: str = "") -> Turn:
    """Time `work`, and record how far it raises the peak RSS above the starting level."""

    def peak_rss() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)  # otherwise `work` could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_rss()
    return Turn(timed(work), amount, memory=max(0, peak_rss() - before), note=note)


def _serve(contender: Contender, environment: dict[str, Any], folder: Path, pipe: Connection) -> None:
    """Run one rank of a contender in a child process, taking a turn whenever the parent asks for one."""
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    torch.set_num_threads(environment["OMP_NUM_THREADS"])
    if not has_gpu():
        refuse_unusable_gpu()
    if contender.is_tuned and not has_gpu():
        tune_for_cpu()
    turns = contender.turns()
    while pipe.recv():
        turn = next(turns)
        pipe.send(turn if turn.memory is not None else replace(turn, memory=peak_memory()))


@contextmanager
def _launch(contender: Contender, folder: Path) -> Iterator[Callable[[], Turn]]:
    """Start a contender's processes, and yield a function that has them take one measurement."""
    context = multiprocessing.get_context("spawn")
    processes = []
    pipes: list[Any] = []
    threads = contender.threads or max(1, torch.get_num_threads() // contender.ranks)
    # The parent holds the rendezvous store, as torchrun does.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": contender.ranks}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}

    def take_turn() -> Turn:
        for pipe in pipes:
            pipe.send(True)
        replies: dict[object, Turn] = {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in replies]:
                ready = wait(waiting)
                replies |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
        except (EOFError, ConnectionError):
            sys.exit(f"error: {contender.name!r} died. Without a message above, it ran out of memory.")
        return replace(replies[pipes[0]], memory=max(turn.memory or 0 for turn in replies.values()))

    try:
        for rank in range(contender.ranks):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": threads}
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(contender, environment, folder, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        yield take_turn
    finally:
        for process in processes:
            process.kill()
            process.join()


def compare(comparison: Comparison, folder: Path) -> dict[str, list[Turn]]:
    """Run the contenders alternately, in `folder`. Return the measurements by contender name."""
    turns: dict[str, list[Turn]] = {contender.name: [] for contender in comparison.contenders}
    with ExitStack() as stack:
        running: dict[str, Callable[[], Turn]] = {}
        while not comparison.is_settled(turns):
            parts: dict[str, list[Turn]] = {name: [] for name in turns}
            for contender in [*comparison.contenders] * comparison.parts:
                if comparison.turns == comparison.parts == 1:
                    stack.close()  # end the contenders that are done, to free their memory
                if contender.name not in running:
                    running[contender.name] = stack.enter_context(_launch(contender, folder))
                parts[contender.name].append(running[contender.name]())
            for name, own in parts.items():
                turns[name].append(_sum(own))
    return turns


def _sum(parts: Sequence[Turn]) -> Turn:
    flops = sum(each.flops or 0 for each in parts) or None
    seconds, amount = sum(each.seconds for each in parts), sum(each.amount for each in parts)
    return replace(parts[-1], seconds=seconds, amount=amount, flops=flops)

"""Contenders, each in processes of its own, which take turns so that a machine's drift meets them all alike."""

import ctypes
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mastercopy import ranks
from mastercopy.device import peak_memory, synchronize


@dataclass(frozen=True)
class Turn:
    seconds: float
    amount: float = 1  # of the comparison's unit
    flops: float | None = None
    memory: int | None = None  # the process's peak, unless the turn measured what it added
    result: Sequence[float] = ()  # must be the same for every contender
    note: str = ""


@dataclass(frozen=True)
class Contender:
    name: str
    turns: Callable[[], Iterator[Turn]]  # sets up and warms up before the first
    ranks: int = 1
    threads: int | None = None


@dataclass(frozen=True)
class Comparison:
    title: str
    unit: str | None  # None shows seconds, and not a rate
    contenders: Sequence[Contender]  # ratios are to the first
    turns: int = 3


def timed(work: Callable[[], object]) -> float:
    def now() -> float:
        synchronize()
        ranks.all_sum(0)  # a barrier on the host
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def with_extra_memory(work: Callable[[], object], amount: float = 1, note: str = "") -> Turn:
    """A turn whose memory is how far `work` raises the resident set above where it began."""

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)  # memory that was freed but kept would hide what is taken
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    return Turn(timed(work), amount, memory=max(0, high_water() - before), note=note)


def _serve(contender: Contender, environment: dict[str, str], folder: Path, line: Connection) -> None:
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    turns = contender.turns()
    while line.recv():
        turn = next(turns)
        line.send(turn if turn.memory is not None else replace(turn, memory=peak_memory()))


@contextmanager
def _started(contender: Contender, folder: Path) -> Iterator[Callable[[], Turn]]:
    context, processes = multiprocessing.get_context("spawn"), []
    lines: list[Any] = []
    threads = contender.threads or max(1, torch.get_num_threads() // contender.ranks)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # held here, as by torchrun
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": contender.ranks}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}

    def take_turn() -> Turn:
        for line in lines:
            line.send(True)
        replies: dict[object, Turn] = {}
        try:
            while waiting := [line for line in lines if line not in replies]:
                ready = wait(waiting)
                replies |= {line: line.recv() for line in waiting if line in ready}
        except (EOFError, ConnectionError):
            sys.exit(f"error: {contender.name!r} died. Without a message above, it ran out of memory.")
        return replace(replies[lines[0]], memory=max(turn.memory or 0 for turn in replies.values()))

    try:
        for rank in range(contender.ranks):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": threads}
            ours, theirs = context.Pipe()
            variables = {name: str(value) for name, value in environment.items()}
            processes.append(context.Process(target=_serve, args=(contender, variables, folder, theirs)))
            processes[-1].start()
            theirs.close()
            lines.append(ours)
        yield take_turn
    finally:
        for process in processes:
            process.kill()
            process.join()


def compare(comparison: Comparison, folder: Path) -> dict[str, list[Turn]]:
    turns: dict[str, list[Turn]] = {contender.name: [] for contender in comparison.contenders}
    with ExitStack() as stack:
        players: dict[str, Callable[[], Turn]] = {}
        for _ in range(comparison.turns):
            for contender in comparison.contenders:
                if comparison.turns == 1:
                    stack.close()  # those who have had their turn give their memory back
                if contender.name not in players:
                    players[contender.name] = stack.enter_context(_started(contender, folder))
                turns[contender.name].append(players[contender.name]())
    return turns

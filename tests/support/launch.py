"""Real ranks, in real processes, over gloo."""

import gc
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from commands.launching import reserve_port
from mastercopy.runtime.device import gpu_count
from tests import standin
from tests.support.fork_servers import HIDDEN_GPUS, STANDIN

ROOT = Path(__file__).parents[2]
# The fork server does not inherit sys.path. Dependencies may come by this variable too, and tests change folder.
_paths = [ROOT, *(Path(each).resolve() for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each)]
os.environ["PYTHONPATH"] = os.pathsep.join(str(each) for each in dict.fromkeys(_paths) if each != standin.STARTUP)
QUICK_START = ROOT / "tests/support/startup"
_CONTEXT = multiprocessing.get_context("forkserver")
HAS_REAL_GPU = gpu_count() > 0 and not standin.is_installed()
_device = "cpu"
_port_holders = []


@contextmanager
def on_gpus(real=HAS_REAL_GPU):
    """Ranks that are started inside the block run on the GPUs or, where there are none, on the stand-in."""
    global _device
    _device = "gpu" if real else "standin"
    server = STANDIN.connect_to_new_process
    try:
        with ExitStack() as stack:
            if not real:
                stack.enter_context(mock.patch.object(forkserver, "connect_to_new_process", server))
                stack.enter_context(mock.patch.dict(os.environ, HIDDEN_GPUS))
            yield
    finally:
        _device = "cpu"


def free_port():
    """A port that stays reserved until the tests end, since other workers open ports all the time."""
    _port_holders.append(reserve_port())
    return _port_holders[-1].getsockname()[1]


@dataclass
class Outcome:
    statuses: list
    outputs: list
    values: list

    @property
    def output(self):
        return "".join(self.outputs)

    def succeeded(self):
        assert self.statuses == [0] * len(self.statuses), self.output
        return self

    def refused(self, *words):
        """Every rank exits with 1, and one line says why."""
        assert self.statuses == [1] * len(self.statuses), self.output
        assert "Traceback" not in self.output, self.output
        (line,) = [line for line in self.output.splitlines() if line.startswith("error: ")]
        for word in words:
            assert str(word) in line
        return line


def _rank(function, args, environment, cwd, scratch):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under `nohup`
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    stem = Path(scratch, environment["RANK"])
    log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    os.fsync = os.fstat  # it still needs an open file. No test cuts the power, and a save would wait 20 times
    gc.freeze = gc.unfreeze = lambda: None  # what the fork server has frozen stays so, and its pages shared
    # As under torchrun. A rank's own workers would otherwise start a fork server, and import everything again.
    multiprocessing.set_start_method(None, force=True)
    value = function(*args)
    sys.stdout.flush()
    torch.save(value, stem.with_suffix(".pt"))


class Job:
    def __init__(self, function, ranks, args, scratch):
        self._scratch = Path(scratch)
        # As under torchrun, the launcher holds the store: no rank waits for another to open it.
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port), "WORLD_SIZE": str(ranks)}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        shared |= {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        shared |= HIDDEN_GPUS if _device == "cpu" else {}
        self.processes = []
        for rank in range(ranks):
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.processes.append(
                _CONTEXT.Process(target=_rank, args=(function, args, environment, Path.cwd(), scratch))
            )
            self.processes[-1].start()

    def _outputs(self):
        logs = [self._scratch / f"{rank}.log" for rank in range(len(self.processes))]
        return [log.read_text() if log.exists() else "" for log in logs]

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            alive = any(process.is_alive() for process in self.processes)
            assert (alive or condition()) and time.monotonic() < deadline, "".join(self._outputs())  # noqa: PT018
            time.sleep(0.002)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in "".join(self._outputs()))

    def finish(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            assert not process.is_alive(), "".join(self._outputs())
        files = [self._scratch / f"{rank}.pt" for rank in range(len(self.processes))]
        values = [torch.load(file, weights_only=True) if file.exists() else None for file in files]
        return Outcome([process.exitcode for process in self.processes], self._outputs(), values)


@contextmanager
def started(function, ranks, *args):
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(function, ranks, args, scratch)
        try:
            yield job
        finally:
            for process in job.processes:
                process.kill()
                process.join()


def launch(function, ranks, *args, **limit):
    with started(function, ranks, *args) as job:
        return job.finish(**limit)


def at_terminal(command, stdout=None, **variables):
    """What a command shows on a terminal, on the CPU."""
    terminal, its_end = pty.openpty()
    environment = os.environ | HIDDEN_GPUS | {"TERM": "xterm", "OMP_NUM_THREADS": "1"} | variables
    shown = b""
    with subprocess.Popen(command, stdin=its_end, stdout=stdout or its_end, stderr=its_end, env=environment) as process:
        os.close(its_end)
        with suppress(OSError):  # how Linux says that no process holds the other end
            while data := os.read(terminal, 4096):
                shown += data
    os.close(terminal)
    assert process.returncode == 0, shown
    return shown.decode()


def _joined(function, *args):
    dist.init_process_group("gloo")
    value = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return value


def on_ranks(function, ranks, *args, **limit):
    """What `function(*args)` returns on each rank of a process group."""
    return launch(_joined, ranks, function, *args, **limit).succeeded().values

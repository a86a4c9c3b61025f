"""Checks of the collectives, and of the file system that holds the checkpoints."""

import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import mastercopy
from commands.selftest.check import Check, Finding, require
from mastercopy import CheckpointError
from mastercopy.runs.folder import RunFolder
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, gpu_count
from mastercopy.storage.locking import FolderLock

_PROBE_VALUES = 16 << 20


class Workspace:
    """A scratch folder inside `--save`, or else inside the temporary folder. Every rank must construct this."""

    def __init__(self, save: Path | None) -> None:
        self.is_under_save = save is not None
        parent = save.absolute() if save else Path(ranks.run_on_rank_0(tempfile.gettempdir))
        self.path = parent / f"mastercopy-selftest-{ranks.run_on_rank_0(partial(secrets.token_hex, 4))}"
        self._new_parents = [folder for folder in self.path.parents if not os.path.exists(folder)]
        self.is_shared = False  # whether every rank is known to see the folder and write to it

    def remove(self, on_this_rank: bool = False) -> None:
        """Delete the folder and the parents created for it. Only rank 0 does so, unless `on_this_rank` is set."""
        if on_this_rank or ranks.rank() == 0:
            shutil.rmtree(self.path, ignore_errors=True)
            with suppress(OSError):  # a parent may have gained other files since
                for folder in self._new_parents:
                    folder.rmdir()


def checks(workspace: Workspace) -> Iterator[Check]:
    """Yield the checks of the collectives and the file system. Run each check before requesting the next."""
    yield Check("ranks", "all-reduce, all-gather, broadcast", _check_collectives)
    if ranks.world_size() < gpu_count():
        remedy = f"{ranks.world_size()} of {gpu_count()} have a rank. Launch one for each with torchrun"
        yield Check("ranks", "the other GPUs", Finding, remedy)
    where = "--save" if workspace.is_under_save else "the temporary folder"
    yield Check("files", f"all ranks share {where}", partial(_check_sharing, workspace))
    why_not = None if workspace.is_shared else "--save cannot be used"
    if not workspace.is_under_save:
        why_not = "give --save DIR to check a file system"
    yield Check("files", "a second job is locked out", partial(_check_locking, workspace.path), why_not)
    yield Check("files", "write, replace and read back", partial(_check_replacing, workspace.path), why_not)


def _check_collectives() -> Finding:
    count = ranks.world_size()
    pattern = torch.arange(1 << 18, dtype=torch.float64)
    own = (pattern + ranks.rank()).to(current_device())
    total, first = own.clone(), own.clone()
    gathered = [own.new_empty(16) for _ in range(count)]
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    dist.all_gather(gathered, own[:16].clone())
    require(torch.equal(total.cpu(), count * pattern + sum(range(count))), "all-reduce gave a wrong sum")
    require(torch.equal(first.cpu(), pattern), "broadcast changed the values")
    require([float(part[0]) for part in gathered] == list(range(count)), "all-gather mixed the ranks up")
    return Finding()


def _check_sharing(workspace: Workspace) -> Finding:
    with RunFolder(workspace.path).locked():
        workspace.is_shared = True
    return Finding()


def _check_locking(folder: Path) -> Finding:
    """Check that a folder's lock keeps a second job out. The last rank tries, as it may be on another node."""
    got_in = False
    with RunFolder(folder).locked():
        if ranks.rank() == ranks.world_size() - 1:
            with suppress(CheckpointError), FolderLock(folder / ".lock"):
                got_in = True
        got_in = any(ranks.gather(got_in))
    require(not got_in, "its locks do not hold, so two jobs could share a folder. Mount it with flock")
    return Finding()


def _check_replacing(folder: Path) -> Finding:
    """Check that a checkpoint saved over another reads back as the new one, and measure the speed of saving.

    The optimizer adds a second file, so that a second rank writes too.
    """
    model = nn.ParameterList([torch.arange(_PROBE_VALUES, dtype=torch.float32)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    model[0].grad = torch.ones(_PROBE_VALUES)
    optimizer.step()
    mastercopy.save(folder / "probe", model, optimizer, extra="old")
    expected = model[0].data.neg_().clone()
    started = time.perf_counter()
    mastercopy.save(folder / "probe", model, optimizer, extra="new")
    seconds = time.perf_counter() - started
    model[0].data.zero_()
    extra = mastercopy.load(folder / "probe", model, optimizer)
    require(extra == "new" and torch.equal(model[0], expected), "it still shows a checkpoint that was replaced")
    return Finding(f"{2 * expected.nbytes / seconds / 2**20:,.0f} MiB/s, with checksums and fsync")

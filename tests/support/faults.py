"""Killing a run while it saves, and checking what the next one finds."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch.distributed as dist

from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.checkpoint.saving import CheckpointWriter
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.locating import locate
from mastercopy.runs.tags import BEST
from mastercopy.storage.atomic_folder import FolderDraft
from tests.support.programs import finetune, pretrain

PRETRAIN = "--train-iters 3 --save-interval 1 --keep-last 1 --resume --batch-size 2 --eval-interval 0"
FINETUNE = "--epochs 3 --global-batch-size 22 --batch-size 22 --resume --save-epoch 100"


def every_validation_is_better():
    """So that `best` is written again after each epoch."""
    from tasks.choices.task import ChoiceTask
    from training.loop import Trainer

    trainers, build, evaluate = [], Trainer.__init__, ChoiceTask.evaluate
    Trainer.__init__ = lambda trainer, *args: trainers.append(trainer) or build(trainer, *args)
    ChoiceTask.evaluate = lambda *args: evaluate(*args)._replace(metrics={"accuracy": trainers[0].progress.iteration})


def _around_saves(around):
    """Have each save into a folder run inside `around(tag, iteration)`, from its first change to its last."""
    plan, opened = CheckpointWriter.check_and_plan, FolderDraft.opened

    def planning(writer):
        writer.draft.iteration = writer.record["iteration"]
        plan(writer)

    @contextmanager
    def opening(draft):
        with around(draft.place.name, draft.iteration), opened(draft):
            yield

    CheckpointWriter.check_and_plan, FolderDraft.opened = planning, opening


def during_save(tag, iteration, action):
    """Call `action` in the thread that writes that checkpoint, just before it begins."""

    def around(*save):
        if save == (tag, iteration):
            action()
        return nullcontext()

    _around_saves(around)


def kill_at_call(tag, number, victim):
    """SIGKILL a rank just before its `number`th change to the file system in the second save of a run."""
    every_validation_is_better()
    calls = []

    def arm():
        for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
            setattr(os, name, counting(getattr(os, name)))

    def counting(function):
        def patched(*args, **keywords):
            calls.append(function)
            if len(calls) == number and dist.get_rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **keywords)

        return patched

    during_save(tag, 2, arm)


def kill_after(tag, share, victims):
    """SIGKILL ranks at a share of the time that the run's first save took, into its second."""
    every_validation_is_better()
    durations = []

    @contextmanager
    def timed(*save):
        started = time.perf_counter()
        yield
        durations.append(time.perf_counter() - started)
        if save == (tag, 2) and dist.get_rank() in victims:
            os.kill(os.getpid(), signal.SIGKILL)  # this save was the quicker: it ends here at the latest

    def arm():
        if dist.get_rank() in victims:
            threading.Timer(share * durations[0], os.kill, (os.getpid(), signal.SIGKILL)).start()

    _around_saves(timed)
    during_save(tag, 2, arm)


def run(tag, flags, ranks, prepare):
    return (
        finetune(f"{FINETUNE} {flags}", ranks, prepare)
        if tag == BEST
        else pretrain(f"{PRETRAIN} {flags}", ranks, prepare)
    )


def assert_resumes_from_a_whole_checkpoint(tag, name, flags, ranks):
    """Gives the iteration resumed from."""
    folder = RunFolder(Path("ck", name))
    found = [NativeCheckpoint(folder.folder(each)).record["iteration"] for each in folder.tags()]
    assert NativeCheckpoint(locate(folder.path, prefer_best=tag == BEST)).record["iteration"] in (1, 2, 3)
    outcome = run(tag, f"{flags} --experiment-name {name}", ranks, every_validation_is_better).succeeded()
    assert f"after iteration {max(found)}." in outcome.output
    assert "resuming skips" not in outcome.output
    assert [path.name for path in folder.path.glob(".*") if path.is_dir()] == []
    return max(found)

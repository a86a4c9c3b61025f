"""However a command is stopped, it leaves no partial file for good."""

import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
from torch import nn

import commands
import mastercopy
from mastercopy.storage import partials
from mastercopy.storage.disk import ChecksummedFile
from tests.support.launch import launch
from tests.support.programs import finetune, pretrain_flags


def hidden():
    return sorted(str(path) for path in Path().rglob(".*") if "partial" in path.name or "saving" in path.name)


def _stopped_while_writing(words, number):
    def stop(*_):
        os.kill(os.getpid(), number)
        time.sleep(60)

    with mock.patch.object(ChecksummedFile, "finish", stop), mock.patch("os.fsync", stop):
        commands.main(words.split())


COMMANDS = [
    "export ck/glm out --format safetensors",
    "import ck/glm out",
    "predict ck/glm cb/val.jsonl --output out.csv",
    f"pretrain {pretrain_flags('--train-iters 1 --cache-dir cache --experiment-name new')}",
]


def test_a_signal_leaves_nothing_and_the_next_try_deletes_what_a_kill_left():
    finetune("--epochs 1").succeeded()
    for words, number in zip(COMMANDS, (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM), strict=True):
        outcome = launch(_stopped_while_writing, 1, words, number)
        assert (outcome.statuses, hidden()) == ([128 + number], []), outcome.output
        for _ in range(2):
            launch(_stopped_while_writing, 1, words, signal.SIGKILL)
            assert len(hidden()) == 2  # one partial, and its lock
        launch(commands.main, 1, words.split()).succeeded()
        assert hidden() == []
        shutil.rmtree("out", ignore_errors=True)


@pytest.mark.parametrize("name", [".out.partial-0000aaaaaaaa", ".step-100.partial"])
def test_another_machines_partial_goes_only_once_it_is_idle(name):
    lock = Path(name.replace(".partial", ".saving") if name.endswith("partial") else f"{name}.lock")
    for path in (lock, Path(name, "tensors"), Path(".mine.partial", "notes")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with partials.unique(Path("live")) as live:
        live.touch()
        mastercopy.save("step-200", nn.Linear(2, 2))
        assert Path(name).exists()
        with mock.patch.object(partials, "_IDLE_SECONDS", -1):
            mastercopy.save("step-300", nn.Linear(2, 2))
        assert hidden() == sorted([str(live), f"{live}.lock", ".mine.partial"])

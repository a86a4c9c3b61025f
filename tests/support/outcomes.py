"""Running many tiny commands in one process, and recording all that each of them does."""

import gc
import io
import json
import os
import re
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import xxhash
from torch.nn.modules.module import register_module_forward_pre_hook

import commands
from mastercopy.runtime import ranks
from tests.support.launch import on_ranks

# These repeat the flags, or hold times and random names. Only their existence counts.
_ECHOES = (".", "config.json", "events")
_TIMES = re.compile(r'"(\w+_per_second|peak_memory_bytes)": [^,}]+|[\d,]+ tokens/s.*|(?<=events).*')


def _files():
    found = {}
    for path in (path for path in Path().rglob("*") if path.is_file()):
        text = "" if path.name.startswith(_ECHOES) else path.read_text("latin-1")
        if path.name == "manifest.json":
            text = str(json.loads(text)["record"]["model"])
        found[_TIMES.sub("", str(path))] = xxhash.xxh3_64_hexdigest(_TIMES.sub("", text).encode())
    return found


def _outcome(command):
    """Run a command, or several joined by &&, in an empty folder. Return its notices, error and effects."""
    activations = xxhash.xxh3_64()

    def watch(module, inputs):
        activations.update(type(module).__name__.encode())
        for tensor in filter(torch.is_tensor, inputs):
            activations.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())

    torch.use_deterministic_algorithms(False)
    ranks.set_timeout(timedelta(minutes=30))
    printed = io.TextIOWrapper(io.BytesIO(), write_through=True)
    shutil.rmtree("scratch", ignore_errors=True)  # also what a case that timed out has left
    Path("scratch").mkdir()
    with (
        chdir("scratch"),
        redirect_stdout(printed),
        redirect_stderr(printed),
        register_module_forward_pre_hook(watch),
        mock.patch("torch.compile", side_effect=lambda function, **_: function) as compiler,
        mock.patch("training.run_log.WandbLog") as wandb,
    ):
        try:
            for each in command.split("&&"):
                commands.main(shlex.split(each))
        except SystemExit as error:
            print(error.code)
        files = _files()
    lines = _TIMES.sub("", printed.buffer.getvalue().decode()).splitlines()
    effects = {
        "files": files,
        "output": [line for line in lines if not line.startswith("Notice: ")],
        "activations": activations.hexdigest(),
        "libraries": [torch.are_deterministic_algorithms_enabled(), compiler.called, wandb.called],
        "timeout": str(ranks.timeout()),
    }
    notices = [line for line in lines if line.startswith("Notice: ")]
    return notices, next((line for line in lines if line.startswith("error: ")), None), effects


def _outcomes(command_lines):
    gc.disable()
    os.fsync = lambda descriptor: None
    return [_outcome(command) for command in command_lines]


def outcomes(command_lines):
    """Return the outcome of each command. They run in a subfolder, so their inputs are in `..`."""
    return on_ranks(_outcomes, 1, command_lines, timeout=900)[0]  # each may ask a hub's mirror for absent files

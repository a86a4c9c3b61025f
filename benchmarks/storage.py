"""Benchmarks of saving, loading and converting checkpoints."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import commands
import mastercopy
from arguments import PRETRAIN, parse
from benchmarks.harness import Comparison, Contender, Turn, timed, with_extra_memory
from benchmarks.subjects import VOCABULARY, Setup, pretraining
from mastercopy.live.state import LiveState
from mastercopy.runtime import ranks
from mastercopy.runtime.device import gpu_count
from model.spec import resolve_model_spec
from train_utils import build_engine
from training.process import init_distributed
from utils import run_folder, save_checkpoint

_RUN = "--fp16 --initial-loss-scale 1 --batch-size 1 --seq-length 8 --save saved"
ZERO_2 = f"--zero-stage 2 {_RUN}"


def _discard(folder: Path) -> None:
    """Delete a folder and sync, so that no disk work spills into the next contender's turn."""
    ranks.run_on_rank_0(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.sync()


def _our_save(setup: Setup, flags: str = "") -> Iterator[Turn]:
    with pretraining(setup, f"{ZERO_2} {flags}") as trainer:
        trainer.step()
        folder = Path(str(run_folder(trainer.args).path), "timed")
        while True:
            turn = with_extra_memory(partial(trainer.checkpointer.save, folder.name))
            trainer.checkpointer.wait()
            ranks.run_on_rank_0(lambda: Path("size").write_text(str(sum(f.stat().st_size for f in folder.iterdir()))))
            _discard(folder)
            yield turn


def _deepspeeds_save(setup: Setup) -> Iterator[Turn]:
    with pretraining(setup, ZERO_2) as trainer:
        trainer.step()
        engine: Any = trainer.engine.model
        command = [sys.executable, "theirs/zero_to_fp32.py", "theirs", "theirs/fp32", "--safe_serialization"]

        def convert() -> None:
            subprocess.run(command, check=True, capture_output=True)

        while True:
            saving = with_extra_memory(partial(engine.save_checkpoint, "theirs"))
            converting = timed(partial(ranks.run_on_rank_0, convert))
            _discard(Path("theirs"))
            note = f"the save alone: {saving.seconds:.1f} s, and this memory"
            yield replace(saving, seconds=saving.seconds + converting, note=note)


def _plain_write() -> Iterator[Turn]:
    block = os.urandom(64 << 20)

    def write() -> None:
        with Path("plain/file").open("wb") as file:
            for start in range(0, size := int(Path("size").read_text()), len(block)):
                file.write(block[: size - start])
            file.flush()
            os.fsync(file.fileno())

    while True:
        Path("plain").mkdir()
        turn = with_extra_memory(write)
        _discard(Path("plain"))
        yield turn


def save(setup: Setup) -> Iterator[Comparison]:
    count = 1 if gpu_count() == 1 else 2
    contenders = [
        Contender("mastercopy", partial(_our_save, setup), count),
        Contender("mastercopy --async-save, the pause", partial(_our_save, setup, "--async-save"), count),
        Contender("DeepSpeed's save, then zero_to_fp32", partial(_deepspeeds_save, setup), count),
        Contender("A plain write and fsync of our bytes", _plain_write, is_baseline=True),
    ]
    yield Comparison(f"Saving with the optimizer, ZeRO-2 on {count} ranks; extra memory", None, contenders, 9)


def _checking(setup: Setup, layout: str, whole_save: bool) -> Iterator[Turn]:
    with pretraining(setup, f"{_RUN} {layout}") as trainer:
        trainer.step()
        folder = Path(str(run_folder(trainer.args).path), "timed")

        def check() -> None:
            state = LiveState(trainer.engine.model, trainer.engine.optimizer)
            state.check(state.tensors, with_optimizer=True)

        while True:
            turn = Turn(timed(partial(trainer.checkpointer.save, folder.name) if whole_save else check))
            _discard(folder)
            yield turn


def checks(setup: Setup) -> Iterator[Comparison]:
    count = 1 if gpu_count() == 1 else 2
    layouts = {"DDP": "", "ZeRO-2": "--zero-stage 2", "ZeRO-3": "--zero-stage 3"}
    layouts["tensor parallelism"] = f"--model-parallel-size {count}"
    for name, layout in layouts.items():
        parts = {"A save with the optimizer": True, "Its checks alone": False}
        contenders = [Contender(part, partial(_checking, setup, layout, whole), count) for part, whole in parts.items()]
        yield Comparison(f"Checking a save, {name} on {count} ranks", None, contenders, 6)


def _weights_alone(setup: Setup, action: str) -> Iterator[Turn]:
    args = parse(PRETRAIN, [*setup.flags, "--block-lm", "--train-data", "-", "--train-iters", "0", "--save", "saved"])
    init_distributed(args)
    model = build_engine(args, resolve_model_spec(args), trains=False).model
    for parameter in model.parameters():
        parameter.data.fill_(0.1)
    save = partial(save_checkpoint, 1, model, None, None, args)
    work = save if action == "save" else partial(mastercopy.load, "saved/glm", model)
    note = f"{sum(map(torch.numel, model.parameters())) / 1e6:,.0f}M parameters"
    while True:
        yield with_extra_memory(work, note=note)


def _tool(line: str, discarded: str) -> Iterator[Turn]:
    while True:
        turn = with_extra_memory(partial(commands.main, line.split()))
        for folder in discarded.split():
            _discard(Path(folder))
        yield turn


def _plain_copy() -> Iterator[Turn]:
    def copy() -> None:
        shutil.copytree("saved", "copy")
        os.sync()

    while True:
        turn = with_extra_memory(copy)
        _discard(Path("copy"))
        yield turn


def sizes(setup: Setup) -> Iterator[Comparison]:
    for each in (setup, replace(setup, layers=2 * setup.layers, width=setup.width * 8 // 3 // 64 * 64)):
        model_flags = f"--num-attention-heads {each.width // 64} --tokenizer-type GPT2BPETokenizer"
        export = partial(_tool, "export saved/glm out --format safetensors", "out")
        contenders = [
            Contender("save", partial(_weights_alone, each, "save")),
            Contender("A plain copy and sync of that", _plain_copy),
            Contender("load", partial(_weights_alone, each, "load")),
            Contender("export --format safetensors", export),
            Contender("export --format glm", partial(_tool, "export saved/glm old --format glm", "saved")),
            Contender("import of the glm export", partial(_tool, f"import old new {model_flags}", "old new")),
        ]
        largest = 4 * VOCABULARY * each.width >> 20
        yield Comparison(f"Weights alone, the largest {largest} MiB; extra memory", None, contenders, 1)

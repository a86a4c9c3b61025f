"""Benchmarks of a pretrained Llama: finetuning it in full and with LoRA, and the checkpoints of a LoRA run."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from arguments import FINETUNE, parse
from benchmarks import peers, rte
from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.steps import beside_peer
from benchmarks.subjects import Setup, finetuning
from mastercopy.checkpoint.frozen_files import SharedFiles
from mastercopy.live.wrappers import unwrap
from utils import run_folder

_BATCH, _RANK = 8, 8


def _flags(setup: Setup, rank: int, more: str = "") -> list[str]:
    flags = f"--task RTE --batch-size {_BATCH} --seq-length 256 --epochs 100 --lr 1e-5 --lora-rank {rank} {more}"
    precision = ["--bf16"] if setup.precision == "bf16" else []
    return [*flags.split(), *precision, "--load-pretrained", setup.llama, "--data-dir", str(setup.superglue / "RTE")]


def _theirs(setup: Setup, rank: int, compiled: bool) -> Iterator[Turn]:
    step, padding = peers.llama_step(setup, rank, compiled)
    yield from rte.their_turns(parse(FINETUNE, _flags(setup, rank)), step, padding, setup)


def llama(setup: Setup) -> Iterator[Comparison]:
    for rank, peer, how in ((0, "Transformers", "in full"), (_RANK, "PEFT", f"with LoRA of rank {_RANK}")):
        ours = partial(rte.our_turns, setup, partial(_flags, rank=rank))
        contenders = beside_peer(setup, f"{peer}, grouped by length", partial(_theirs, setup, rank), ours)
        title = f"{Path(setup.llama).name} on RTE {how}, batch {_BATCH}, {setup.precision}"
        yield Comparison(title, "examples", contenders, 11)


def _saves(setup: Setup, layers: str, is_first: bool) -> Iterator[Turn]:
    """Save after each step. For `is_first`, forget the earlier saves, so that each is a run's first."""
    flags = _flags(setup, _RANK, f"--cloze-eval --batch-size 1 --save saved --lora-modules {layers}")
    with finetuning(flags) as (trainer, _):
        trained = sum(each.numel() for each in unwrap(trainer.engine.model).parameters() if each.requires_grad)
        trainer.step()
        trainer.save()
        while True:
            trainer.step()
            if is_first:
                trainer.checkpointer = replace(trainer.checkpointer, _shared=SharedFiles())
            os.sync()
            seconds = timed(trainer.save)
            folder = Path(str(run_folder(trainer.args).path), str(trainer.progress.iteration))
            new = sum(status.st_blocks * 512 for status in map(Path.stat, folder.iterdir()) if status.st_nlink == 1)
            if is_first:
                shutil.rmtree(folder)
            os.sync()
            # A trained value takes 12 bytes: its master and Adam's two moments.
            yield Turn(seconds, note=f"{new / 2**20:.1f} MiB of new disk, {new / (12 * trained):.3f} times the trained")


def frozen(setup: Setup) -> Iterator[Comparison]:
    for layers in ("all", "q_proj,v_proj"):
        contenders = [
            Contender("The first checkpoint", partial(_saves, setup, layers, True)),
            Contender("A later one", partial(_saves, setup, layers, False)),
        ]
        yield Comparison(f"Saving {Path(setup.llama).name}, LoRA of rank {_RANK} on {layers}", None, contenders, 9)

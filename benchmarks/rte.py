"""Benchmarks on RTE: finetuning a GLM or a pretrained Llama, and saving a LoRA run."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from arguments import FINETUNE, Settings, parse
from benchmarks import peers
from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.steps import beside_peer
from benchmarks.subjects import ENGLISH, Setup, finetuning
from mastercopy.checkpoint.frozen_files import SharedFiles
from mastercopy.live.wrappers import unwrap
from mastercopy.runs.record import Progress
from model.spec import resolve_model_spec
from tasks.choices.task import ChoiceTask
from tasks.registry import find_task
from tasks.task import TRAIN
from training.resume import start_from_flags
from utils import run_folder

_BATCH, _TYPICAL_BATCHES = 16, 3
_LLAMA_BATCH, _LORA_RANK = 8, 8
_ROWS = 2490
# RTE's training example lengths at every 5th percentile, in GPT-2 tokens with cloze pattern 0.
_LENGTHS = (23, 35, 39, 43, 46, 49, 51, 54, 56, 59, 62, 65, 68, 72, 79, 90, 109, 126, 140, 162, 256)
_ADDED_TOKENS = 4  # [CLS], [MASK], EOS and the token that starts GLM's answer span


def _has_files(setup: Setup) -> bool:
    return (setup.superglue / "RTE").is_dir()


def _flags(setup: Setup) -> list[str]:
    training = f"--batch-size {_BATCH} --seq-length 256 --epochs 100 {setup.training_flags}".split()
    return [*(setup.task_flags("RTE") if _has_files(setup) else _write_imitation(setup)), *training]


def _write_imitation(setup: Setup) -> list[str]:
    """Write a synthetic task whose rows have RTE's lengths under the byte tokenizer, and return its flags."""
    lengths = np.interp(np.linspace(0, 1, _ROWS), np.linspace(0, 1, len(_LENGTHS)), _LENGTHS).round().astype(int)
    letters = "".join(letter for letter in ENGLISH if letter.isascii() and letter.isalpha())
    rows = [{"text": letters[n : n + length - _ADDED_TOKENS], "label": "yn"[n % 2]} for n, length in enumerate(lengths)]
    for name in ("train.jsonl", "val.jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("task.json").write_text(json.dumps({"pattern": "{text}[MASK]", "labels": {"y": "y", "n": "n"}}))
    return [*setup.offline_flags, "--block-lm", "--cloze-eval", "--task", "task.json", "--data-dir", "."]


def _turns(step: Callable[[int], float], sizes: Sequence[int], batch_size: int, setup: Setup) -> Iterator[Turn]:
    """Yield timings of a whole epoch or, if `setup.steps` is 1, of each of three batches at even quantiles of size.

    `step` trains on a batch, and returns its FLOPs or 0. Examples are counted by share of the epoch's tokens.
    """
    batches = list(range(len(sizes)))
    if setup.steps == 1:
        batches.sort(key=sizes.__getitem__, reverse=True)
        batches = [batches[(2 * index + 1) * len(sizes) // (2 * _TYPICAL_BATCHES)] for index in range(_TYPICAL_BATCHES)]
    flops = {index: step(index) for index in batches}  # a warm-up, which also counts the FLOPs
    for part in cycle([[index] for index in batches] if setup.steps == 1 else [batches]):
        examples = batch_size * len(sizes) * sum(sizes[index] for index in part) / sum(sizes)
        yield Turn(timed(partial(sum, map(step, part))), examples, sum(flops[index] for index in part))


def _comparison(title: str, setup: Setup) -> Comparison:
    return Comparison(f"{title}, {setup.precision}", "examples", (), parts=_TYPICAL_BATCHES if setup.steps == 1 else 1)


def _our_turns(setup: Setup, make_flags: Callable[[Setup], list[str]], more: str) -> Iterator[Turn]:
    with finetuning([*make_flags(setup), *more.split()]) as (trainer, job):
        size = trainer.args.batch_size
        starts = range(0, job.task.load(TRAIN) - size + 1, size)

        def step(index: int) -> float:
            trainer.progress.samples = starts[index]
            return trainer.step().flops

        sizes = [int(trainer.batches.at(Progress(samples=start)).counts.tokens) for start in starts]
        yield from _turns(step, sizes, size, setup)


def _their_turns(args: Settings, train: peers.Step, padding: int, setup: Setup) -> Iterator[Turn]:
    """Time a baseline library on the same tokens as mastercopy, in batches grouped by length."""
    from transformers.trainer_pt_utils import get_length_grouped_indices

    task = find_task(args.task)(args, resolve_model_spec(args, start_from_flags(args).sources))
    assert isinstance(task, ChoiceTask)
    task.load(TRAIN)
    texts = [torch.from_numpy(task.encoding.sample(text).tokens) for (text,) in task.texts[TRAIN]]
    size = args.batch_size
    torch.manual_seed(0)
    order = get_length_grouped_indices(list(map(len, texts)), size)
    starts = range(0, len(texts) - size + 1, size)
    batches = [peers.padded([texts[index] for index in order[start : start + size]], padding) for start in starts]

    def step(index: int) -> float:
        train(batches[index])
        return 0

    yield from _turns(step, [batch["input_ids"].numel() for batch in batches], size, setup)


def _theirs(setup: Setup, compiled: bool) -> Iterator[Turn]:
    train = peers.training_step(setup, "GPT2ForSequenceClassification", compiled)
    yield from _their_turns(parse(FINETUNE, _flags(setup)), train, peers.PADDING, setup)


def finetune(setup: Setup) -> Iterator[Comparison]:
    ours = partial(_our_turns, setup, _flags)
    data = "RTE" if _has_files(setup) else "rows of RTE's lengths"
    comparison = _comparison(f"Finetuning on {data}, batch {_BATCH}", setup)
    return beside_peer(setup, comparison, "Transformers, grouped by length", partial(_theirs, setup), ours)


def _llama_flags(setup: Setup, rank: int, more: str = "") -> list[str]:
    flags = f"--task RTE --batch-size {_LLAMA_BATCH} --seq-length 256 --epochs 100 --lr 1e-5 --lora-rank {rank} {more}"
    precision = ["--bf16"] if setup.precision == "bf16" else []
    return [*flags.split(), *precision, "--load-pretrained", setup.llama, "--data-dir", str(setup.superglue / "RTE")]


def _their_llama(setup: Setup, rank: int, compiled: bool) -> Iterator[Turn]:
    step, padding = peers.llama_step(setup, rank, compiled)
    yield from _their_turns(parse(FINETUNE, _llama_flags(setup, rank)), step, padding, setup)


def llama(setup: Setup) -> Iterator[Comparison]:
    for rank, peer, how in ((0, "Transformers", "in full"), (_LORA_RANK, "PEFT", f"with LoRA of rank {_LORA_RANK}")):
        ours = partial(_our_turns, setup, partial(_llama_flags, rank=rank))
        comparison = _comparison(f"{Path(setup.llama).name} on RTE {how}, batch {_LLAMA_BATCH}", setup)
        yield from beside_peer(
            setup, comparison, f"{peer}, grouped by length", partial(_their_llama, setup, rank), ours
        )


def _saves(setup: Setup, layers: str, is_first: bool) -> Iterator[Turn]:
    """Time a save after each step. With `is_first`, no save may reuse an earlier save's frozen weights."""
    flags = _llama_flags(setup, _LORA_RANK, f"--cloze-eval --batch-size 1 --save saved --lora-modules {layers}")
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
            # A trained parameter takes 12 bytes: its fp32 master and Adam's two moments.
            yield Turn(seconds, note=f"{new / 2**20:.1f} MiB of new disk, {new / (12 * trained):.3f} times the trained")


def frozen(setup: Setup) -> Iterator[Comparison]:
    for layers in ("all", "q_proj,v_proj"):
        contenders = [
            Contender("The first checkpoint", partial(_saves, setup, layers, True)),
            Contender("A later one", partial(_saves, setup, layers, False)),
        ]
        yield Comparison(f"Saving {Path(setup.llama).name}, LoRA of rank {_LORA_RANK} on {layers}", None, contenders, 9)

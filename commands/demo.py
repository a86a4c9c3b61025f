"""`mastercopy demo`: the main job in miniature, on text that every Python installation has."""

import argparse
import json
import random
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

from commands.launching import Ranks, usable_cores
from mastercopy.errors import MastercopyError

_PRETRAIN = """--block-lm --tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 96 --num-attention-heads 4
--seq-length 64 --max-position-embeddings 64 --batch-size 16 --train-iters 400 --lr 3e-3 --warmup 0.1 --split 95,5,0
--eval-interval 200 --eval-iters 5 --log-interval 100 --fp16 --experiment-name pretrained"""
_FINETUNE = """--task CB --cloze-eval --pattern-id 1 --max-position-embeddings 128 --seq-length 128 --batch-size 8
--epochs 6 --lr 1e-3 --warmup 0.1 --save-epoch 100 --eval-valid --fp16 --experiment-name finetuned"""

# A toy CommitmentBank, labelled by rule: the verb decides.
_VERBS = {
    "entailment": ("proves that", "confirms that"),
    "contradiction": ("denies that", "disputes that"),
    "neutral": ("asks whether", "wonders if"),
}
_SPEAKERS = ("The manual", "The test", "This page", "The log")
_CLAIMS = [
    f"the {thing} is {state}"
    for thing in ("list", "file", "loop", "name", "class")
    for state in ("empty", "closed", "defined", "shared")
]


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mastercopy demo", description=__doc__)
    parser.add_argument("folder", nargs="?", default="mastercopy-demo", type=Path, help="where to work (%(default)s)")
    folder, started = parser.parse_args(argv).folder, time.monotonic()
    data, checkpoints = folder / "data", folder / "checkpoints"
    _write_data(data)
    shared = ["--save", str(checkpoints), "--summary-dir", str(folder), "--overwrite"]

    print("1. Pretrain a small GLM in fp16 on Python's reference manual")
    corpus = ["--train-data", str(data / "manual.jsonl"), "--cache-dir", str(folder / "cache")]
    _run("pretrain", [*_PRETRAIN.split(), *corpus, *shared], ranks=1)

    print("\n2. Finetune it in fp16 on two ranks, with twice the positions")
    start = ["--load-pretrained", str(checkpoints / "pretrained"), "--data-dir", str(data)]
    _run("finetune", [*_FINETUNE.split(), *start, *shared], ranks=2)

    print("\n3. What the checkpoint holds")
    _show(checkpoints / "finetuned" / "best")
    print(f"\nDone in {time.monotonic() - started:.0f} s.")


def _write_data(folder: Path) -> None:
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    prose = dict.fromkeys(text for text in paragraphs if len(text) > 80 and text[0].isupper() and text.endswith("."))
    rows = [
        {"premise": f"{speaker} {verb} {claim}.", "hypothesis": claim, "label": label}
        for speaker, claim, label in product(_SPEAKERS, _CLAIMS, _VERBS)
        for verb in _VERBS[label]
    ]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    _write_lines(folder / "manual.jsonl", ({"text": text} for text in prose))
    _write_lines(folder / "train.jsonl", rows[60:])
    _write_lines(folder / "val.jsonl", rows[:60])


def _write_lines(path: Path, rows: Iterable[Mapping[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _run(command: str, flags: list[str], ranks: int) -> None:
    launcher = f"torchrun --nproc_per_node {ranks} -m " if ranks > 1 else ""
    flags = [*flags, "--distributed-backend", "gloo"]  # two ranks can then share a single GPU
    print(f"$ {launcher}mastercopy {command} {shlex.join(flags)}\n", flush=True)
    job = Ranks(f"{command}_gpt2.py", flags, ranks, {"OMP_NUM_THREADS": str(max(1, min(4, usable_cores() // ranks)))})
    while (status := job.status()) is None:
        time.sleep(0.1)
    if status:
        raise MastercopyError(f"`mastercopy {command}` failed with status {status}.")


def _show(folder: Path) -> None:
    from mastercopy.sources.native import NativeCheckpoint

    checkpoint = NativeCheckpoint(folder)
    print(f"{folder}/")
    for path in sorted(folder.iterdir()):
        print(f"  {path.name:24}{path.stat().st_size:>12,} bytes")
    tensors = [checkpoint.read(name) for name in checkpoint.tensors]
    values, finer = sum(t.numel() for t in tensors), sum(int((t.half().float() != t).sum()) for t in tensors)
    print(f"All checksums match. It has {len(tensors)} tensors with {values:,} fp32 values, and Adam's moments.")
    print(f"{finer / values:.1%} of the values cannot be written in fp16: they are the masters, not rounded weights.")

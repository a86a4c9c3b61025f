"""`mastercopy demo`: the main job in miniature, on text that every Python installation has."""

import io
import json
import random
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics

from commands.launching import Ranks
from mastercopy.errors import MastercopyError, Parser, printable, refuse_url
from mastercopy.runtime.exit_hooks import at_sudden_exit

_PRETRAIN = """--block-lm --tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 96 --num-attention-heads 4
--seq-length 64 --max-position-embeddings 64 --batch-size 16 --train-iters 400 --lr 3e-3 --warmup 0.1 --split 95,5,0
--eval-interval 200 --eval-iters 5 --log-interval 100 --fp16 --experiment-name pretrained"""
_FINETUNE = """--cloze-eval --max-position-embeddings 128 --seq-length 128 --batch-size 8 --epochs 3 --lr 1e-3
--warmup 0.1 --eval-epoch 3 --save-epoch 100 --eval-valid --fp16 --experiment-name finetuned"""

# The demo's task is to classify a line as Python or English. Two templates generate its rows.
_TASK = {"pattern": "{line} >[MASK]", "labels": {"python": "p", "english": "e"}}
_TEMPLATES = {
    "python": "if {0}.is_{1}() and not self._{2}.is_{3}(): return {0}[len({2}) - 1]",
    "english": "When the {0} is {1} and the {2} is not {3}, its last item is returned.",
}
_NEW_WORDS = ("stack", "full", "table", "open")


def main(argv: Sequence[str]) -> None:
    parser = Parser("mastercopy demo", description=__doc__)
    parser.add_argument("folder", nargs="?", default="mastercopy-demo", help="where to work (%(default)s)")
    options = parser.parse_args(argv)
    started = time.monotonic()
    refuse_url(options.folder, "the folder")
    folder = Path(options.folder)
    data, checkpoints = folder / "data", folder / "checkpoints"
    _write_data(data)
    shared = ["--save", str(checkpoints), "--summary-dir", str(folder), "--overwrite"]

    print("1. Pretrain a small GLM in fp16 on Python's reference manual")
    corpus = ["--train-data", str(data / "manual.jsonl"), "--cache-dir", str(folder / "cache")]
    _run("pretrain", [*_PRETRAIN.split(), *corpus, *shared], ranks=1)

    print("\n2. Finetune it in fp16 on two ranks, with twice the positions, to tell Python from English")
    start = ["--load-pretrained", str(checkpoints / "pretrained")]
    task = ["--task", str(data / "language.json"), "--data-dir", str(data)]
    _run("finetune", [*_FINETUNE.split(), *start, *task, *shared], ranks=2)

    print("\n3. What the checkpoint holds")
    _describe_checkpoint(checkpoints / "finetuned" / "best")

    print(f"\nThat took {time.monotonic() - started:.0f} s.")

    print("\n4. Label two new lines")
    _write_jsonl(data / "new.jsonl", ({"line": each.format(*_NEW_WORDS)} for each in _TEMPLATES.values()))
    _predict([str(checkpoints / "finetuned"), str(data / "new.jsonl")])


def _write_data(folder: Path) -> None:
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    prose = dict.fromkeys(text for text in paragraphs if len(text) > 80 and text[0].isupper() and text.endswith("."))
    # With only a few different words, the model would learn those and fail on new ones.
    words = sorted({word for text in prose for word in text.split() if word.isalpha() and len(word) < 8})
    rng = random.Random(0)
    rows = [
        {"line": template.format(*rng.sample(words, 4)), "label": label}
        for _ in range(256)
        for label, template in _TEMPLATES.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    _write_jsonl(folder / "manual.jsonl", ({"text": text} for text in prose))
    (folder / "language.json").write_text(json.dumps(_TASK))
    _write_jsonl(folder / "train.jsonl", rows[60:])
    _write_jsonl(folder / "val.jsonl", rows[:60])


def _write_jsonl(path: Path, rows: Iterable[Mapping[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _run(command: str, flags: list[str], ranks: int) -> None:
    launcher = f"torchrun --nproc_per_node {ranks} -m " if ranks > 1 else ""
    flags = [*flags, "--distributed-backend", "gloo"]  # two ranks can then share a single GPU
    print(f"$ {launcher}mastercopy {command} {printable(shlex.join(flags))}\n", flush=True)
    job = Ranks([command, *flags], ranks, {"OMP_NUM_THREADS": "1"})
    with at_sudden_exit(job.stop):
        status = job.wait()
    if status:
        raise MastercopyError(f"`mastercopy {command}` failed with status {status}.")


def _predict(arguments: list[str]) -> None:
    from commands import predict

    print(f"$ mastercopy predict {printable(shlex.join(arguments))}\n", flush=True)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as rows:  # hold the rows, to print them last
        predict.main(arguments)
    rows.seek(0)
    print(rows.read(), end="")


def _describe_checkpoint(folder: Path) -> None:
    from mastercopy.checkpoint.reading import NativeCheckpoint

    checkpoint = NativeCheckpoint(folder)
    print(f"{printable(folder)}/")
    for path in sorted(folder.iterdir()):
        print(f"  {path.name:24}{path.stat().st_size:>12,} bytes")
    tensors = [checkpoint.read(name) for name in checkpoint.tensors]
    values = sum(tensor.numel() for tensor in tensors)
    finer = sum(int((tensor.half().float() != tensor).sum()) for tensor in tensors)  # values that fp16 would round
    print(f"All checksums match. It has {len(tensors)} tensors with {values:,} fp32 values, and Adam's moments.")
    print(f"{finer / values:.1%} of the values cannot be written in fp16: they are the masters, not rounded weights.")

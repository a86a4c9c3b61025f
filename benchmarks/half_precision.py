"""Pretraining speed of GPT-2 small in fp32, fp16 and bf16: python benchmarks/half_precision.py"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

PROGRAM = Path(__file__).resolve().parent.parent / "pretrain_gpt2.py"
FLAGS = """--num-layers 12 --hidden-size 768 --num-attention-heads 12 --max-position-embeddings 1024
--tokenizer-type GPT2BPETokenizer --batch-size 4 --seq-length 256 --train-data corpus.txt --split 1,0,0
--cache-dir cache --log-interval 1"""
PRECISIONS = {"fp32": "", "fp16": "--fp16 --initial-loss-scale 1024", "bf16": "--bf16"}
WARM_UP_STEPS = 2


def speeds(flags: str, steps: int, folder: Path) -> list[float]:
    """Tokens a second in each step of a real run, from data loading to the optimizer."""
    command = [
        sys.executable,
        str(PROGRAM),
        *FLAGS.split(),
        *flags.split(),
        "--train-iters",
        str(WARM_UP_STEPS + steps),
    ]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in (folder / "runs/glm/metrics.jsonl").read_text().splitlines()]
    if any(line["skipped"] for line in lines):
        sys.exit("A step overflowed and skipped the optimizer, which would flatter fp16.")
    return [line["tokens_per_second"] for line in lines[WARM_UP_STEPS:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each precision takes")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a turn")
    options = parser.parse_args()
    measured: dict[str, list[float]] = {name: [] for name in PRECISIONS}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "corpus.txt").write_text("\n".join(topics.values()), encoding="utf-8")
        for _ in range(options.rounds):
            for name, flags in PRECISIONS.items():
                measured[name] += speeds(flags, options.steps, Path(scratch))
    for name, values in measured.items():
        median, fp32 = statistics.median(values), statistics.median(measured["fp32"])
        print(f"{name}  {median:7.0f} tokens/s  ({min(values):.0f} to {max(values):.0f})  {median / fp32:.2f}x fp32")


if __name__ == "__main__":
    main()

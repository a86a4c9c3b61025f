"""The model that every contender runs, and our programs stopped short of their loop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from arguments import FINETUNE, PRETRAIN, parse
from tasks.finetuning import Finetuning
from tasks.pretraining import Pretraining
from tasks.registry import find_task
from training.blueprint import settle
from training.loop import Trainer
from training.origin import starting
from training.process import join_ranks

ENGLISH = "\n".join(topics.values()) + "\n"
VOCABULARY, POSITIONS = 50304, 1024


@dataclass(frozen=True)
class Setup:
    superglue: Path
    layers: int = 12
    width: int = 768
    compiled: bool = True  # whether `torch.compile` takes part
    baseline: Path | None = None  # another checkout to compare with

    @property
    def flags(self) -> list[str]:
        return [*self._shape, "--tokenizer-type", "GPT2BPETokenizer"]

    @property
    def offline_flags(self) -> list[str]:
        """The same model, with as many word rows, but with a tokenizer that needs no download."""
        return [*self._shape, "--tokenizer-type", "ByteTokenizer", "--make-vocab-size-divisible-by", str(VOCABULARY)]

    @property
    def _shape(self) -> list[str]:
        sizes = f"--num-layers {self.layers} --hidden-size {self.width} --num-attention-heads {self.width // 64}"
        return f"{sizes} --max-position-embeddings {POSITIONS}".split()

    def task_flags(self, task: str) -> list[str]:
        return [*self.flags, "--block-lm", "--cloze-eval", "--task", task, "--data-dir", str(self.superglue / task)]


def _own_name() -> list[str]:
    return ["--experiment-name", os.environ["MASTER_PORT"]]


@contextmanager
def pretraining(setup: Setup, flags: str) -> Iterator[Trainer]:
    corpus = Path(f"english-{os.getpid()}.txt")
    corpus.write_text(ENGLISH, encoding="utf-8")
    data = f"--train-data {corpus} --cache-dir cache --train-iters 10000 {flags}"
    args = parse(PRETRAIN, [*setup.offline_flags, *data.split(), *_own_name()])
    join_ranks(args)
    with starting(args) as origin:
        blueprint = settle(args, origin)
        with Trainer(blueprint, origin, Pretraining(blueprint.args, blueprint.needed_tokenizer)) as trainer:
            yield trainer


@contextmanager
def finetuning(setup: Setup, task: str, flags: str) -> Iterator[tuple[Trainer, Finetuning]]:
    args = parse(FINETUNE, [*setup.task_flags(task), *flags.split(), *_own_name()])
    join_ranks(args)
    with starting(args) as origin:
        blueprint = settle(args, origin)
        with redirect_stderr(None):  # random weights are meant
            job = Finetuning(blueprint.args, find_task(task), blueprint.needed_tokenizer, origin)
        with Trainer(blueprint, origin, job) as trainer:
            yield trainer, job

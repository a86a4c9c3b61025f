"""The model that every contender runs, and our trainer set up for it, ready to be stepped by hand."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from arguments import FINETUNE, PRETRAIN, parse
from model.spec import resolve_model_spec
from tasks.registry import find_task
from training.build import build_trainer
from training.finetuning import Finetuning
from training.loop import Trainer
from training.pretraining import Pretraining
from training.process import init_distributed
from training.resume import decide_start

ENGLISH = "\n".join(topics.values()) + "\n"
VOCABULARY, POSITIONS = 50304, 1024


@dataclass(frozen=True)
class Setup:
    """The size of the benchmarked model, and where its data is."""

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
        """The flags of the same model, with as many word rows but a tokenizer that needs no download."""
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
    init_distributed(args)
    spec = resolve_model_spec(args)
    with decide_start(args) as start, build_trainer(args, spec, Pretraining(args, spec), start) as trainer:
        yield trainer


@contextmanager
def finetuning(setup: Setup, task: str, flags: str) -> Iterator[tuple[Trainer, Finetuning]]:
    args = parse(FINETUNE, [*setup.task_flags(task), *flags.split(), *_own_name()])
    init_distributed(args)
    spec = resolve_model_spec(args)
    with redirect_stderr(None):  # random weights are meant
        job = Finetuning(args, spec, find_task(task), [])
    with decide_start(args) as start, build_trainer(args, spec, job, start) as trainer:
        yield trainer, job

"""The benchmarks' model settings, and mastercopy trainers that a benchmark can step directly."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch

from arguments import FINETUNE, PRETRAIN, Settings, parse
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
    superglue: Path
    layers: int = 12
    width: int = 768
    compiled: bool = True  # whether to include the `torch.compile` contenders
    compiles_ours: bool = False  # whether mastercopy's --compile is among them
    baseline: Path | None = None  # another checkout to compare with
    llama: str = "HuggingFaceTB/SmolLM2-135M"  # the pretrained model of the benchmarks that need one
    chat_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chats: Path | None = None  # the conversations of `chat` and `prepare`
    corpus: Path | None = None  # the text of `muon`
    encoder: str = "distilbert/distilbert-base-uncased"
    tables: Path = Path("data")  # holds banking77/ and stsb/
    row_counts: Sequence[int] = (100_000, 1_000_000)  # of the files that `prepare` and `rows` read
    # The defaults below suit a CPU.
    precision: str = "fp32"  # or "bf16"
    batch_size: int = 4  # this and `seq_length` apply to pretraining
    seq_length: int = 256
    dropout: float = 0.1
    steps: int = 1  # training steps in one timed measurement

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def training_flags(self) -> str:
        precision = "--bf16" if self.precision == "bf16" else ""
        return f"{precision} --hidden-dropout {self.dropout} --attention-dropout {self.dropout}"

    @property
    def flags(self) -> list[str]:
        return [*self._shape, "--tokenizer-type", "GPT2BPETokenizer"]

    @property
    def offline_flags(self) -> list[str]:
        """Flags for the benchmark model with the byte tokenizer (no download) and a GPT-2-sized embedding."""
        return [*self._shape, "--tokenizer-type", "ByteTokenizer", "--make-vocab-size-divisible-by", str(VOCABULARY)]

    @property
    def _shape(self) -> list[str]:
        sizes = f"--num-layers {self.layers} --hidden-size {self.width} --num-attention-heads {self.width // 64}"
        return f"{sizes} --max-position-embeddings {POSITIONS}".split()

    def task_flags(self, task: str) -> list[str]:
        return [*self.flags, "--block-lm", "--cloze-eval", "--task", task, "--data-dir", str(self.superglue / task)]


def _join_ranks(program: str, flags: list[str]) -> Settings:
    no_save = [] if "--save" in flags else ["--no-save"]
    args = parse(program, [*flags, *no_save, "--experiment-name", os.environ["MASTER_PORT"]])
    init_distributed(args)
    return args


@contextmanager
def pretraining(setup: Setup, flags: str) -> Iterator[Trainer]:
    corpus = Path(f"english-{os.getpid()}.txt")
    corpus.write_text(ENGLISH, encoding="utf-8")
    data = f"--train-data {corpus} --cache-dir cache --train-iters 10000 --log-interval 10000 {flags}"
    args = _join_ranks(PRETRAIN, [*setup.offline_flags, *data.split()])
    with decide_start(args) as start:
        spec = resolve_model_spec(start.args)
        with build_trainer(spec, Pretraining(start.args, spec), start) as trainer:
            yield trainer


@contextmanager
def finetuning(flags: list[str]) -> Iterator[tuple[Trainer, Finetuning]]:
    args = _join_ranks(FINETUNE, flags)
    with decide_start(args) as start:
        spec = resolve_model_spec(args, start.sources)
        with redirect_stderr(None):  # hides the warning about random weights
            job = Finetuning(args, spec, find_task(args.task), start.sources)
        with build_trainer(job.task.model_spec, job, start) as trainer:
            yield trainer, job

"""Benchmarks of finetuning on conversations: training beside TRL's `SFTTrainer`, and preparing a large file."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from arguments import FINETUNE, parse
from benchmarks import peers
from benchmarks.harness import Comparison, Contender, Turn, timed, with_extra_memory
from benchmarks.subjects import Setup, finetuning
from data_utils.chat.conversations import Message
from data_utils.chat.samples import read_conversations
from mastercopy.runtime.device import has_gpu, synchronize
from model.spec import resolve_model_spec
from tasks.chat.task import Chat
from tasks.task import TRAIN
from training.resume import start_from_flags

_STEP, _LORA_RANK = 16, 16
_NEIGHBOURS = 4  # conversations of about one length, so that a peer that groups by length pads next to nothing
_GROUPED = "4 grouped by length"
_THEIR_SETTINGS: dict[str, dict[str, Any]] = {
    _GROUPED: {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
    "4 without padding": {"per_device_train_batch_size": 4, "padding_free": True},
    "1 at a time": {"per_device_train_batch_size": 1},
}


def _conversations(setup: Setup) -> list[list[Message]]:
    assert setup.chats is not None
    return [each.messages for each in read_conversations([setup.chats], "utf-8")]


def _typical(setup: Setup) -> list[list[Message]]:
    """Return the conversations of one turn, from evenly spaced quantiles of length."""
    by_length = sorted(_conversations(setup), key=lambda messages: sum(len(each["content"]) for each in messages))
    groups = _STEP * setup.steps // _NEIGHBOURS
    starts = [(2 * group + 1) * (len(by_length) - _NEIGHBOURS) // (2 * groups) for group in range(groups)]
    return [messages for start in starts for messages in by_length[start : start + _NEIGHBOURS]]


def _flags(setup: Setup, data: Path) -> list[str]:
    return ["--task", "chat", "--load-pretrained", setup.chat_model, "--train-data", str(data), "--cache-dir", "cache"]


def _ours(setup: Setup, more: str) -> Iterator[Turn]:
    chosen = _typical(setup)
    Path("typical.json").write_text(json.dumps([{"messages": messages} for messages in chosen]))
    precision = "--bf16" if setup.precision == "bf16" else ""
    flags = f"--lora-rank {_LORA_RANK} --global-batch-size {_STEP} --no-validation --epochs 1000 {precision} {more}"
    with finetuning([*_flags(setup, Path("typical.json")), *flags.split()]) as (trainer, _):

        def epoch() -> None:
            for _ in range(setup.steps):
                trainer.step()

        epoch()
        while True:
            yield Turn(timed(epoch), len(chosen))


def _theirs(setup: Setup, settings: dict[str, Any], compiled: bool) -> Iterator[Turn]:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or the Trainer would wrap its one process in DDP
        del os.environ[name]

    peers.use_our_products()
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        """Times an epoch, without the setting up that each call of `train` repeats."""

        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            synchronize()
            self.started = time.perf_counter()

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            synchronize()
            self.seconds = time.perf_counter() - self.started

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    chosen = _typical(setup)
    config = trl.SFTConfig(
        **settings,
        gradient_accumulation_steps=_STEP // settings["per_device_train_batch_size"],
        num_train_epochs=1,
        assistant_only_loss=True,
        max_length=None,
        model_init_kwargs={"dtype": setup.dtype},  # frozen weights need no masters
        bf16=setup.precision == "bf16",
        activation_checkpointing=False,
        use_cpu=not has_gpu(),
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    adapters = peft.LoraConfig(
        r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    rows = datasets.Dataset.from_list([{"messages": messages} for messages in chosen])
    clock = Clock()
    trainer = trl.SFTTrainer(setup.chat_model, config, train_dataset=rows, peft_config=adapters, callbacks=[clock])
    for block in trainer.model.get_base_model().model.layers if compiled else ():  # all share one compiled graph
        block.compile(dynamic=True)
    trainer.train()
    while True:
        trainer.train()
        yield Turn(clock.seconds, len(chosen))


def chat(setup: Setup) -> Iterator[Comparison]:
    contenders = [Contender("mastercopy", partial(_ours, setup, ""))]
    # On a CPU, TRL's batches without padding are slower than its grouped ones.
    unpadded = "4 without padding" if has_gpu() else "1 at a time"
    for name, compiled in dict.fromkeys([(_GROUPED, False), (_GROUPED, setup.compiled), (unpadded, setup.compiled)]):
        theirs = partial(_theirs, setup, _THEIR_SETTINGS[name], compiled)
        contenders.append(Contender(f"TRL, {name}{', compiled' * compiled}", theirs, is_baseline=True))
    title = f"{Path(setup.chat_model).name} with LoRA of rank {_LORA_RANK}, batch {_STEP}, {setup.precision}"
    yield Comparison(title, "conversations", contenders, 7)


def _prepare(setup: Setup, count: int) -> Iterator[Turn]:
    """Time reading, tokenising and dividing `count` distinct conversations in a JSON array."""
    path = Path(f"{count}.json")
    with path.open("w") as file:
        for number, messages in enumerate(islice(cycle(_conversations(setup)), count)):
            numbered = [{"role": "system", "content": f"This is conversation {number}."}, *messages]
            file.write(("," if number else "[") + json.dumps({"messages": numbered}))
        file.write("]")
    args = parse(FINETUNE, _flags(setup, path))
    spec = resolve_model_spec(args, start_from_flags(args).sources)
    while True:
        yield with_extra_memory(partial(Chat(args, spec).load, TRAIN))
        shutil.rmtree("cache", ignore_errors=True)


def prepare(setup: Setup) -> Iterator[Comparison]:
    contenders = [Contender(f"{count:,}", partial(_prepare, setup, count)) for count in setup.row_counts]
    yield Comparison("Preparing conversations, with the memory that it adds", None, contenders, 1)

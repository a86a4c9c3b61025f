"""`--task chat`: finetuning on conversations, with the loss on the assistant's tokens alone."""

from collections.abc import Sequence
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from arguments import FINETUNE, Settings
from arguments.settings import DECODING_FLAGS
from data_utils.chat.samples import NO_REPLY, READ, SHORTENED, TOO_LONG, Samples, cached_samples
from data_utils.chat.template import ChatTemplate
from engines.microbatch import Microbatch, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.given_files import GivenFiles
from tasks.language_modelling import perplexity
from tasks.metrics import Metric
from tasks.task import DEV, TEST, TRAIN, Evaluation, Task, default_batch

_GLOBAL_BATCH = 16
_LONGEST_SHOWN = 400  # characters of each trained or untrained stretch, in the sample that a run begins with


class Chat(Task):
    scored_by = (Metric.LOSS, Metric.PERPLEXITY)

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        assert self.tokenizer.own_vocabulary is not None  # `chat_tokenizer` has seen to it
        self._day = date.fromisoformat(args.chat_date) if args.chat_date else date.today()
        self.template = ChatTemplate(self.tokenizer.own_vocabulary, self._day)
        if args.program == FINETUNE:
            self.own_flags = ["train_data", "valid_data", "test_data", "cache_dir", "chat_template"]
            self.own_flags += ["chat_date"] * self.template.is_dated
        else:
            self.own_flags = ["tgt_seq_length", *DECODING_FLAGS]
        self._given = GivenFiles(args, "file of conversations")
        self.holds_out = self._given.holds_out
        self.samples: dict[str, Samples] = {}

    @staticmethod
    def defaults(args: Settings, has_lora: bool) -> dict[str, Any]:
        defaults = {"epochs": 2, "lr": 2e-4 if has_lora else 2e-5, "warmup": 0.05, "log_interval": 10}
        return defaults | default_batch(args, _GLOBAL_BATCH)

    def files(self, split: str) -> list[Path]:
        return self._given.paths(split)

    def load(self, split: str) -> int:
        if self.holds_out and split != TEST:
            self.samples[split] = self._divided[split]
        else:
            self.samples[split] = self._read(split)
        if split == TRAIN:
            self._show(self.samples[TRAIN])
        elif TRAIN in self.samples and not (split == DEV and self.holds_out):
            self._warn_of_overlap(split)
        return len(self.samples[split])

    @cached_property
    def _divided(self) -> dict[str, Samples]:
        whole = self._read(TRAIN)
        is_held_out = whole.held_out()
        if is_held_out.all():
            problem = f"{self.files(TRAIN)[0]} has only one distinct conversation, so none can be held out"
            raise MastercopyError(f"{problem}. Give --valid-data, or add --no-validation.")
        ranks.log(f"Held out {int(is_held_out.sum()):,} of the samples for validation. --valid-data names others.")
        return {TRAIN: whole.only(~is_held_out), DEV: whole.only(is_held_out)}

    def _read(self, split: str) -> Samples:
        args, paths, limit = self.args, self.files(split), self.spec.seq_length
        samples = cached_samples(paths, self.tokenizer, self.template, limit, args.data_encoding, args.cache_folder)
        sizes = f"{len(samples):,} samples of {len(samples.file.tokens):,} tokens"
        ranks.log(f"{self._given.name(split)}: {samples.events[READ][0]:,} conversations make {sizes}.")
        described = {
            SHORTENED: f"lost turns that do not fit into {limit:,} tokens",
            TOO_LONG: f"are dropped, as no reply fits into {limit:,} tokens",
            NO_REPLY: "are dropped, as they have no reply to train on",
        }
        for event, (count, first) in samples.events.items():
            if event != READ:
                what = described.get(event, f"lose their {event}, which the chat template does not show")
                ranks.log(f"Notice: {count:,} conversation(s) {what}. The first is {first}.")
        return samples

    def _show(self, samples: Samples) -> None:
        shown = ""
        for is_trained, run in groupby(zip(*samples.tokens(0), strict=True), lambda pair: pair[1]):
            text = self.tokenizer.decode([int(token) for token, _ in run])
            half = _LONGEST_SHOWN // 2
            text = f"{text[:half]} ... {text[-half:]}" if len(text) > _LONGEST_SHOWN else text
            shown += f"[[{text}]]" if is_trained else text
        ranks.log("The first sample, with its trained tokens in [[double brackets]]:")
        for line in shown.split("\n"):
            ranks.log(f"  | {line.expandtabs()}")

    def _warn_of_overlap(self, split: str) -> None:
        trained, held_out = (self.samples[each] for each in (TRAIN, split))
        if count := len(np.intersect1d(trained.keys[trained.chosen], held_out.keys)):
            where = self._given.name(split)
            ranks.warn(f"{count:,} conversation(s) of {where} are in the training data too, which flatters its loss.")

    def flag_values(self) -> dict[str, Any]:
        return {"chat_date": self._day.isoformat()} if self.template.is_dated else {}

    def fingerprints(self, split: str) -> dict[str, str]:
        samples = self.samples[split]
        return {f"the {split} samples (their template, length or split)": f"{samples.file.fingerprint} {len(samples)}"}

    def training_length(self, example: int) -> int:
        return self.samples[TRAIN].length(example)

    def trainable_examples(self, split: str) -> int:
        return len(self.samples[split])

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        return token_microbatch([self.samples[split].sample(index) for index in examples])

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        loss = self.mean_loss(model, split)
        return Evaluation({Metric.LOSS.key: loss, Metric.PERPLEXITY.key: perplexity(loss)}, {})

"""`--task blank`: filling the gaps of a text."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from torch import nn

from arguments import Settings
from data_utils.batching import Sample
from data_utils.files import filled_lines
from data_utils.infilling import fill_in
from data_utils.tokenizer import Tokenizer
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from tasks.generation.decoder import Decoder, Request
from tasks.generation.prompts import completed, mask_places
from tasks.generation.search import Strategy
from tasks.seq2seq.task import WritingTask, as_lines
from tasks.task import DEV, TEST, TRAIN, Evaluation
from training.evaluation import map_batches
from training.job import Pass, token_pass


class Blank(WritingTask):
    metric_names = ()
    own_flags = (*WritingTask.own_flags, "blank_maskratio")

    def __init__(self, args: Settings, tokenizer: Tokenizer) -> None:
        super().__init__(args, tokenizer)
        if not args.block_lm:
            raise MastercopyError("--task blank needs a GLM. Add --block-lm.")
        self._texts: dict[str, list[str]] = {}

    def files(self, split: str) -> list[Path]:
        names = {TRAIN: "train.txt", DEV: "valid.txt", TEST: f"blank/test.maskratio{self.args.blank_maskratio:g}.blank"}
        return [self.data_dir / names[split]]

    def load(self, split: str) -> int:
        (path,) = self.files(split)
        lines = filled_lines(path)
        texts = [line.replace("_UNK", "[UNK]").replace("<blank>", "[MASK]") for line in lines.values()]
        self._texts[split] = texts = [self._hide(t, [0, n])[0] for n, t in enumerate(texts)] if split == DEV else texts
        long = [
            n
            for n, tokens in zip(lines, self.tokenizer.encode_batch([f" {t}" for t in texts]), strict=True)
            if len(tokens) > self.source_length
        ]
        if long and split != TRAIN:
            raise MastercopyError(
                f"{path}, line {long[0]}: longer than --src-seq-length {self.source_length}. Raise it."
            )
        short = sum(self.args.blank_maskratio * len(text.split()) < 1 for text in texts) if split == TRAIN else 0
        if short == len(texts):
            raise MastercopyError(f"no line of {path} has enough words to hide one. Raise --blank-maskratio.")
        ranks.log(f"{path}: {len(texts):,} texts, {len(long):,} shortened, {short:,} too short to hide a word in.")
        return len(texts)

    def _hide(self, text: str, seed: Sequence[int]) -> tuple[str, list[str]]:
        """The text with masks for random words, and what each mask stands for. Neighbours share a mask."""
        words = text.split()
        hidden = np.random.default_rng(seed).permutation(len(words)) < int(self.args.blank_maskratio * len(words))
        runs = [
            (is_hidden, " ".join(word for _, word in run))
            for is_hidden, run in groupby(zip(hidden, words, strict=True), lambda pair: pair[0])
        ]
        return " ".join("[MASK]" if is_hidden else run for is_hidden, run in runs), [
            run for is_hidden, run in runs if is_hidden
        ]

    def sample(self, index: int, epoch: int) -> Sample | None:
        masked, hidden = self._hide(self._texts[TRAIN][index], [self.args.seed, epoch, index])
        part_a, *spans = self.tokenizer.encode_batch([f" {text}" for text in (masked, *hidden)])
        part_a = part_a[: self.source_length]
        fitting = np.searchsorted(np.cumsum([len(span) + 1 for span in spans]), self.target_length, "right")
        blanks = list(zip(mask_places(part_a, self.tokenizer), spans[:fitting], strict=False))
        return fill_in(self.padded(part_a), blanks, self.tokenizer) if blanks else None

    def training_pass(self, examples: Sequence[int], epoch: int) -> Pass:
        return token_pass(
            list(filter(None, (self.sample(index, epoch) for index in examples))), self.args.label_smoothing
        )

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        texts, tokenizer = self._texts[split], self.tokenizer
        encoded = tokenizer.encode_batch([f" {text}" for text in texts])
        requests = [
            Request(n, self.padded(t), mask_places(t, tokenizer), self.target_length) for n, t in enumerate(encoded)
        ]
        written = map_batches(
            model, requests, self.eval_batch_size, Decoder(model, tokenizer, self.args, Strategy()).write
        )
        filled = [
            completed(text, fills, tokenizer)["text"] if fills else text
            for text, fills in zip(texts, written, strict=True)
        ]
        files = {f"{split}.jsonl.hyps": as_lines(text.replace("[UNK]", "_UNK") for text in filled)}
        originals = self.data_dir / ("test.txt" if split == TEST else "valid.txt")
        if originals.exists():
            files[f"{split}.jsonl.refs"] = as_lines(filled_lines(originals).values())
        return Evaluation({}, files)

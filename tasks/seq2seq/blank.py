"""`--task blank`: filling the gaps of a text."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from torch import nn

from arguments import Settings
from data_utils.batching import Sample
from data_utils.infilling import infilling_sample, mask_indices, padded
from engines.microbatch import Microbatch, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.framing import Prompt
from model.spec import ModelSpec
from tasks.evaluation import map_batches
from tasks.generation.decoder import Decoder, Request
from tasks.generation.prompts import completed
from tasks.generation.search import Strategy
from tasks.seq2seq.lengths import Longest, lengths_for
from tasks.seq2seq.pairs import read_numbered
from tasks.seq2seq.task import GenerationTask, Written, as_lines, texts_of
from tasks.task import DEV, TEST, TRAIN, Evaluation


class Blank(GenerationTask):
    """Text infilling: random words are masked for training, and the test file has `<blank>` for each gap."""

    scored_by = ()
    own_flags = (*GenerationTask.own_flags, "blank_maskratio")

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        if not self.framing.fills_blanks:
            raise MastercopyError("--task blank needs a GLM. Add --block-lm.")
        self._texts: dict[str, list[str]] = {}
        self._lines: dict[str, list[int]] = {}
        self._longest = 0

    def files(self, split: str) -> list[Path]:
        names = {TRAIN: "train.txt", DEV: "valid.txt", TEST: f"blank/test.maskratio{self.args.blank_maskratio:g}.blank"}
        return [self.data_dir / names[split]]

    def load(self, split: str) -> int:
        (path,) = self.files(split)
        lines = read_numbered(path, self.args.data_encoding)
        texts = list(map(_with_commands, lines.values()))
        self._texts[split] = texts
        texts = self._sources(split)
        encoded = self.tokenizer.encode_batch([f" {text}" for text in texts])
        self._lines[split] = list(lines)
        self._longest = max(self._longest, *map(len, encoded))
        limit = self.source_length
        long = [number for number, tokens in zip(lines, encoded, strict=True) if len(tokens) > limit]
        if long and split != TRAIN:
            raise MastercopyError(f"{path}, line {long[0]}: longer than --src-seq-length {limit}. Raise it.")
        short = sum(self.args.blank_maskratio * len(text.split()) < 1 for text in texts) if split == TRAIN else 0
        if short == len(texts):
            raise MastercopyError(f"no line of {path} has enough words to hide one. Raise --blank-maskratio.")
        ranks.log(f"{path}: {len(texts):,} texts, {len(long):,} shortened, {short:,} too short to hide a word in.")
        return len(texts)

    def _sources(self, split: str) -> list[str]:
        """Return a split's texts as the model reads them. The validation texts get the same gaps in every run."""
        texts = self._texts[split]
        return [self._hide(text, [0, number])[0] for number, text in enumerate(texts)] if split == DEV else texts

    def is_labelled(self, split: str) -> bool:
        return split != TEST

    def fit_lengths(self) -> None:
        # A target may be as long as the whole text. A GLM's source length does not depend on the data.
        _, self.target_length = lengths_for(self.args, self.spec, Longest(*[self._longest] * 3))

    def _hide(self, text: str, seed: Sequence[int]) -> tuple[str, list[str]]:
        """Mask random words, with one [MASK] per run of words. Return the masked text and the hidden spans."""
        words = text.split()
        hidden = np.random.default_rng(seed).permutation(len(words)) < int(self.args.blank_maskratio * len(words))
        groups = groupby(range(len(words)), hidden.__getitem__)
        spans = [(is_hidden, " ".join(words[index] for index in indices)) for is_hidden, indices in groups]
        masked = " ".join("[MASK]" if is_hidden else span for is_hidden, span in spans)
        return masked, [span for is_hidden, span in spans if is_hidden]

    def _prompt(self, tokens: list[int]) -> Prompt:
        return Prompt(padded(tokens, self.padded_length, self.tokenizer), mask_indices(tokens, self.tokenizer))

    def sample(self, index: int, epoch: int, split: str = TRAIN) -> Sample | None:
        seed = [self.args.seed, epoch, index] if split == TRAIN else [0, index]
        masked, hidden = self._hide(self._texts[split][index], seed)
        part_a, *spans = self.tokenizer.encode_batch([f" {text}" for text in (masked, *hidden)])
        prompt = self._prompt(part_a[: self.source_length])
        fitting = np.searchsorted(np.cumsum([len(span) + 1 for span in spans]), self.target_length, "right")
        blanks = list(zip(prompt.blanks, spans[:fitting], strict=False))
        return infilling_sample(prompt.tokens, blanks, self.tokenizer) if blanks else None

    def trainable_examples(self, split: str) -> int:
        return len(self._texts[split])

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        samples = [self.sample(index, epoch, split) for index in examples]
        return token_microbatch(list(filter(None, samples)), self.args.label_smoothing)

    def requests(self, sources: Sequence[str], first_number: int) -> list[Request]:
        encoded = self.tokenizer.encode_batch([f" {_with_commands(source.strip())}" for source in sources])
        for source, tokens in zip(sources, encoded, strict=True):
            if len(tokens) > self.source_length:
                problem = f"the text {source[:40]!r}... is longer than --src-seq-length {self.source_length}"
                raise MastercopyError(f"{problem}. Raise it.")
        return [Request(n, self._prompt(tokens), self.target_length) for n, tokens in enumerate(encoded, first_number)]

    def write(self, model: nn.Module, sources: Sequence[str], requests: Sequence[Request]) -> list[Written]:
        decoder = Decoder(model, self.framing, self.args, Strategy())
        outputs = map_batches(model, requests, self.eval_batch_size, decoder.generate)
        written = []
        for text, request, spans in zip(map(_with_commands, sources), requests, outputs, strict=True):
            filled = completed(text, spans, self.framing)["text"] if spans else text
            written.append(Written(filled.replace("[UNK]", "_UNK"), request.cuts(spans)))
        return written

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        sources = self._sources(split)
        texts = texts_of(self.write(model, sources, self.requests(sources, 0)), self.target_length)
        files = {f"{split}.jsonl.hyps": as_lines(texts, self._lines[split])}
        originals = self.data_dir / ("test.txt" if split == TEST else "valid.txt")
        if originals.exists():
            references = read_numbered(originals, self.args.data_encoding)
            numbers = self._lines[split] if len(references) == len(texts) else references
            files[f"{split}.jsonl.refs"] = as_lines(references.values(), numbers)
        return Evaluation({}, files)


def _with_commands(line: str) -> str:
    return line.replace("_UNK", "[UNK]").replace("<blank>", "[MASK]")

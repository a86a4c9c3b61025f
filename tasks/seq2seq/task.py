"""Summarisation, and any other task with a source and a target."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from arguments import Settings, report_no_effect
from data_utils.batching import Ids, Sample, ids
from data_utils.finding import split_files
from data_utils.infilling import infilling_sample
from data_utils.quotes import fold_quotes
from engines.microbatch import Microbatch, token_microbatch
from mastercopy import MastercopyError, ranks
from model.spec import ModelSpec
from tasks.evaluation import map_batches, score_on_rank_0
from tasks.generation.decoder import Decoder, Request, strategy_of
from tasks.seq2seq import pairs, rouge
from tasks.task import DEV, STEMS, TEST, TRAIN, Evaluation, Task

NAMES = ("customization", "cnn_dm", "cnn_dm_original", "gigaword", "xsum")
_DECODING_FLAGS = ("num_beams", "length_penalty", "min_tgt_length", "no_repeat_ngram_size", "select_topk")
_TEXTS_AT_ONCE = 1024


class GenerationTask(Task):
    """The base of the tasks that generate text. It works out the lengths of the source and the target."""

    own_flags: Sequence[str] = ("data_dir", "src_seq_length", "tgt_seq_length", "label_smoothing", "attend_padding")

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        spec.require_language_model(f"--task {args.task}")
        self.target_length = args.tgt_seq_length or max(2, spec.seq_length // 4)
        self.source_length = spec.src_seq_length or spec.seq_length - self.target_length
        if spec.src_seq_length and args.tgt_seq_length and "seq_length" in args.explicit:
            report_no_effect(["--seq-length"], "beside --src-seq-length and --tgt-seq-length")
        lengths = self.source_length, self.target_length
        if (max(lengths) if spec.config.block_lm else sum(lengths)) > spec.config.max_position_embeddings:
            raise MastercopyError(
                f"--src-seq-length {lengths[0]} and --tgt-seq-length {lengths[1]} do not fit the model's "
                f"{spec.config.max_position_embeddings} positions. {spec.family.remedy_for_length(spec.config)}"
            )

    def padded(self, part_a: Sequence[int] | Ids) -> Ids:
        """Pad a source to the source length under `--attend-padding`, and otherwise leave it as it is."""
        padding = self.source_length - len(part_a) if self.spec.attend_padding else 0
        return ids([*part_a, *[self.tokenizer["eos"]] * padding])

    @abstractmethod
    def requests(self, sources: Sequence[str], first_number: int) -> tuple[list[Request], int]:
        """Tokenise and frame sources as a user wrote them. Also return how many were shortened."""

    @abstractmethod
    def write(self, model: nn.Module, sources: Sequence[str], requests: Sequence[Request]) -> list[str]:
        """Generate the text for each source, from its request. Every rank must call this."""

    def score(self, targets: Sequence[str], texts: Sequence[str]) -> dict[str, float]:
        """Return the mean scores of written texts, against targets as a user wrote them."""
        return {}


def as_lines(texts: Iterable[str]) -> str:
    """Join texts into the contents of a file that has each on one line."""
    return "".join(" ".join(text.split()) + "\n" for text in texts)


class Seq2Seq(GenerationTask):
    """Generating a target from a source, scored by ROUGE."""

    metric_names = tuple(rouge.KINDS)

    def __init__(self, name: str, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        self._name = name
        self.own_flags = [*self.own_flags, *_DECODING_FLAGS]
        self.before, self.after = self._frame()
        self._room = self.source_length - len(self.before) - len(self.after)
        if self._room < 1:
            raise MastercopyError("no room is left for the source. Raise --src-seq-length, or lower --tgt-seq-length.")
        if not args.select_topk:
            self.own_flags += ["temperature", "top_k", "top_p"]
            ranks.log("Notice: the texts' tokens are sampled, as in 2021. --select-topk takes the likeliest.")
        self._sources: dict[str, list[Ids]] = {}
        self._references: dict[str, list[str]] = {}
        self._targets: list[Ids] = []
        self._articles: dict[str, str] = {}  # XSum's one file only lists them

    @cached_property
    def _rouge(self) -> rouge.Rouge:
        return rouge.Rouge()

    def _frame(self) -> tuple[list[int], list[int]]:
        """Return the tokens that go before the source, and those that go after it."""
        tokenizer = self.tokenizer
        is_custom = self._name == "customization"
        if not self.spec.config.block_lm:
            return tokenizer.start_ids, tokenizer.encode("\nOutput:" if is_custom else "\nTL;DR:", continuing=True)
        if is_custom:
            return [tokenizer["ENC"]], [tokenizer["sMASK"], tokenizer["eos"]]
        return [tokenizer["ENC"], tokenizer["sMASK"], *tokenizer.encode(" Content:")], []

    def files(self, split: str) -> list[Path]:
        if self._name == "xsum":
            return [self.data_dir / pairs.XSUM_SPLITS]
        files = [path for side in (".source", ".target") for path in split_files(self.data_dir, STEMS[split], [side])]
        if len(files) > 2:
            raise MastercopyError(f"{files[0]} is one of several files of a split. Join the sources, and the targets.")
        return files

    def _read(self, split: str) -> list[pairs.Pair]:
        if self._name == "xsum":
            return pairs.read_xsum(self.data_dir, "validation" if split == DEV else split, self.args.data_encoding)
        sources, targets = self.files(split)
        read = pairs.read_aligned(sources, targets, needs_targets=split != TEST, encoding=self.args.data_encoding)
        return [pairs.Pair(self._cleaned(source), target and self._cleaned(target)) for source, target in read]

    def _cleaned(self, text: str) -> str:
        text = text if self._name == "customization" else fold_quotes(text)
        return pairs.without_treebank_escapes(text) if self._name in ("cnn_dm", "gigaword") else text

    def _encoded(
        self, texts: Sequence[str], most: int, keep_end: bool = False, continuing: bool = False
    ) -> tuple[list[Ids], int]:
        """Tokenise texts and cut each to `most` tokens. Also return how many were cut."""
        encoded: list[Any] = []  # int32, to halve the memory of a large corpus
        cut = 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for tokens in self.tokenizer.encode_batch(texts[start : start + _TEXTS_AT_ONCE], continuing):
                encoded.append(np.array(tokens[-most:] if keep_end else tokens[:most], np.int32))
                cut += len(tokens) > most
        return encoded, cut

    def _encoded_sources(self, sources: Sequence[str]) -> tuple[list[Ids], int]:
        is_custom = self._name == "customization"
        space = " " if self.spec.config.block_lm and not is_custom else ""
        return self._encoded([space + source for source in sources], self._room, keep_end=is_custom)

    def load(self, split: str) -> int:
        rouge.require_package()
        read = self._read(split)
        if self._name == "xsum":
            self._articles[split] = ranks.digest(list(map(ranks.digest, read)))
        self._sources[split], cut = self._encoded_sources([pair.source for pair in read])
        report = f"{self.files(split)[0]}: {len(read):,} examples, {cut:,} sources shortened"
        if split == TRAIN:
            self._targets, cut = self._encoded(
                [f" {pair.target}" for pair in read], self.target_length, continuing=True
            )
            report += f", {cut:,} targets shortened"
        self._references[split] = [pair.target for pair in read if pair.target is not None]
        ranks.log(f"{report}.")
        return len(read)

    def fingerprints(self, split: str) -> dict[str, str]:
        return {f"the {split} articles": self._articles[split]} if split in self._articles else {}

    def is_labelled(self, split: str) -> bool:
        return bool(self._references[split])

    def _request(self, number: int, source: Ids) -> Request:
        tokens = [*self.before, *source.tolist(), *self.after]
        if not self.spec.config.block_lm:
            return Request(number, self.tokenizer.started(tokens[len(self.before) :]), [], self.target_length)
        return Request(number, self.padded(tokens), [len(tokens) - 2 if self.after else 1], self.target_length)

    def requests(self, sources: Sequence[str], first_number: int) -> tuple[list[Request], int]:
        encoded, cut = self._encoded_sources([self._cleaned(source.strip()) for source in sources])
        return [self._request(number, source) for number, source in enumerate(encoded, first_number)], cut

    def sample(self, index: int) -> Sample:
        request = self._request(index, self._sources[TRAIN][index])
        end = self.tokenizer["eop" if self.spec.config.block_lm else "eos"]
        target = [*self._targets[index].tolist(), end][: self.target_length]
        if self.spec.config.block_lm:
            return infilling_sample(request.tokens, [(request.masks[0], target)], self.tokenizer, close=False)
        return Sample.left_to_right([*request.tokens, *target], len(request.tokens))

    def training_length(self, example: int) -> int:
        return len(self._sources[TRAIN][example]) + len(self._targets[example])

    def microbatch(self, examples: Sequence[int], epoch: int) -> Microbatch:
        return token_microbatch([self.sample(index) for index in examples], self.args.label_smoothing)

    def write(self, model: nn.Module, sources: Sequence[str], requests: Sequence[Request]) -> list[str]:
        decoder = Decoder(model, self.tokenizer, self.args, strategy_of(self.args, not self.args.select_topk))
        outputs = map_batches(model, requests, self.eval_batch_size, decoder.generate)
        return [self.tokenizer.decode(tokens) for (tokens,) in outputs]

    def score(self, targets: Sequence[str], texts: Sequence[str]) -> dict[str, float]:
        return score_on_rank_0(lambda: self._rouge(list(map(self._cleaned, targets)), texts))

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        texts = self.write(model, [], [self._request(*each) for each in enumerate(self._sources[split])])
        files = {f"{split}.jsonl.hyps": as_lines(texts)}
        references = self._references[split]
        if not references:
            return Evaluation({}, files)
        metrics = score_on_rank_0(lambda: self._rouge(references, texts))
        return Evaluation(metrics, files | {f"{split}.jsonl.refs": as_lines(references)})

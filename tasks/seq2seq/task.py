"""Summarisation, and any other task with a source and a target."""

import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from arguments import Settings
from arguments.settings import DECODING_FLAGS
from data_utils.batching import Ids, Sample
from data_utils.readers.finding import split_files
from data_utils.tokenizer import fold_quotes
from engines.microbatch import Microbatch, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.evaluation import map_batches, score_on_rank_0
from tasks.generation.decoder import Decoder, Request, strategy_of
from tasks.seq2seq import pairs, rouge
from tasks.seq2seq.lengths import Longest, check_lengths, length_of_a_cut_source, lengths_for
from tasks.task import DEV, STEMS, TEST, TRAIN, Evaluation, Task

NAMES = ("customization", "cnn_dm", "cnn_dm_original", "gigaword", "xsum")
_TEXTS_AT_ONCE = 1024


class Written(NamedTuple):
    text: str
    truncated: bool  # whether generation hit the length limit before an end token


class GenerationTask(Task):
    own_flags: Sequence[str] = ("data_dir", "src_seq_length", "tgt_seq_length", "label_smoothing", "attend_padding")

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        spec.require_language_model(f"--task {args.task}")
        check_lengths(args, spec)
        self.source_length, self.target_length = lengths_for(args, spec)

    def flag_values(self) -> dict[str, Any]:
        if self.args.is_set("seq_length"):  # the source and target lengths are derived from --seq-length
            return {}
        return {"src_seq_length": self.source_length, "tgt_seq_length": self.target_length}

    @property
    def padded_length(self) -> int:
        """The length to which a source is padded: the source length under `--attend-padding`, and otherwise 0."""
        return self.source_length if self.spec.attend_padding else 0

    @abstractmethod
    def requests(self, sources: Sequence[str], first_number: int) -> list[Request]:
        """Turn raw source texts into generation requests, numbered from `first_number`."""

    @abstractmethod
    def write(self, model: nn.Module, sources: Sequence[str], requests: Sequence[Request]) -> list[Written]:
        """Generate the text for each source, from its request. Every rank must call this."""

    def score(self, targets: Sequence[str], texts: Sequence[str]) -> dict[str, float]:
        """Return the mean metrics of the generated `texts` against the raw reference `targets`."""
        return {}


def as_lines(texts: Iterable[str], numbers: Iterable[int]) -> str:
    """Join texts into a file's content, with each text on its given line number. Other lines are blank."""
    lines = {number: " ".join(text.splitlines()).strip() for number, text in zip(numbers, texts, strict=True)}
    return "".join(lines.get(number, "") + "\n" for number in range(1, max(lines) + 1))


def texts_of(written: Sequence[Written], limit: int) -> list[str]:
    if count := sum(each.truncated for each in written):
        ranks.log(f"Notice: {count:,} of {len(written):,} written texts are cut, at up to {limit} tokens.")
    return [each.text for each in written]


class Seq2Seq(GenerationTask):
    scored_by = tuple(rouge.KINDS)

    def __init__(self, name: str, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        self._name = name
        self.keeps_end = name == "customization"  # of a source that is too long
        self.folds_quotes = spec.fold_quotes and name != "customization"
        self.undoes_treebank = name in ("cnn_dm", "gigaword")
        self.own_flags = [*self.own_flags, *DECODING_FLAGS]
        if name != "customization":
            self.own_flags += ["fold_quotes"]
        self.frame = self.framing.source_frame(summarises=name != "customization")
        self._frame_length = len(self.frame.before) + len(self.frame.after)
        if self.room < 1:
            raise MastercopyError("no room is left for the source. Raise --src-seq-length, or lower --tgt-seq-length.")
        self._sources: dict[str, list[Ids]] = {}
        self._targets: dict[str, list[Ids]] = {}
        self._references: dict[str, list[str]] = {}
        self._lines: dict[str, list[int]] = {}
        self._articles: dict[str, str] = {}  # a hash of each XSum split's text, which its split file does not cover

    @property
    def room(self) -> int:
        return self.source_length - self._frame_length

    @cached_property
    def _rouge(self) -> rouge.Rouge:
        return rouge.Rouge()

    def files(self, split: str) -> list[Path]:
        if self._name == "xsum":
            return [self.data_dir / pairs.XSUM_SPLITS]
        files = [path for side in (".source", ".target") for path in split_files(self.data_dir, STEMS[split], [side])]
        if len(files) > 2:
            raise MastercopyError(f"{files[0]} is one of several files of a split. Join the sources, and the targets.")
        return files

    def _read(self, split: str) -> list[pairs.Pair]:
        encoding = self.args.data_encoding
        if self._name == "xsum":
            read = pairs.read_xsum(self.data_dir, "validation" if split == DEV else split, encoding)
        else:
            sources, targets = self.files(split)
            read = pairs.read_aligned(sources, targets, needs_targets=split != TEST, encoding=encoding)
        return [pairs.Pair(self._cleaned(source), target and self._cleaned(target), n) for source, target, n in read]

    def _cleaned(self, text: str) -> str:
        text = fold_quotes(text) if self.folds_quotes else text
        return pairs.without_treebank_escapes(text) if self.undoes_treebank else text

    def _encoded(self, texts: Sequence[str], keep_end: bool = False, continuing: bool = False) -> list[Ids]:
        """Tokenise texts. Keep up to one token more than the model's limit, so overlong texts stay detectable."""
        most = self.spec.config.max_position_embeddings + 1
        encoded: list[Any] = []  # int32, to halve the memory of a large corpus
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for tokens in self.tokenizer.encode_batch(texts[start : start + _TEXTS_AT_ONCE], continuing):
                encoded.append(np.array(tokens[-most:] if keep_end else tokens[:most], np.int32))
        return encoded

    def _encoded_sources(self, sources: Sequence[str]) -> list[Ids]:
        return self._encoded([self.frame.space + source for source in sources], keep_end=self.keeps_end)

    def load(self, split: str) -> int:
        rouge.require_package()
        read = self._read(split)
        if self._name == "xsum":
            self._articles[split] = ranks.digest([ranks.digest(pair[:2]) for pair in read])
        self._lines[split] = [pair.line for pair in read]
        self._references[split] = [pair.target for pair in read if pair.target is not None]
        self._sources[split] = self._encoded_sources([pair.source for pair in read])
        self._targets[split] = self._encoded([f" {target}" for target in self._references[split]], continuing=True)
        return len(read)

    def fit_lengths(self) -> None:
        frame = self._frame_length
        measured = [split for split in self._sources if split != TEST] or [TEST]
        labelled = (zip(self._sources[split], self._targets[split], strict=False) for split in measured)
        sizes = [(frame + len(source), len(target) + 1) for source, target in chain.from_iterable(labelled)]
        if sizes:
            source_sizes, target_sizes = zip(*sizes, strict=True)
            longest = Longest(max(source_sizes), max(target_sizes), max(map(sum, sizes)))
            self.source_length, self.target_length = lengths_for(self.args, self.spec, longest)
        for split, sources in self._sources.items():
            cut = sum(len(source) > self.room for source in sources)
            report = f"{self.files(split)[0]}: {len(sources):,} examples, {cut:,} sources shortened"
            if split == TRAIN:
                rooms = (self._limit(frame + self.kept_length(len(source))) for source in sources)
                report += f", {sum(map(operator.gt, map(len, self._targets[split]), rooms)):,} targets shortened"
            ranks.log(f"{report}.")

    def flag_values(self) -> dict[str, Any]:
        return super().flag_values() | {"select_topk": not self.args.samples}

    def fingerprints(self, split: str) -> dict[str, str]:
        return {f"the {split} articles": self._articles[split]} if split in self._articles else {}

    def is_labelled(self, split: str) -> bool:
        return bool(self._references[split])

    def kept_length(self, length: int) -> int:
        """Return how many tokens are kept of a source of `length` tokens."""
        if length <= self.room:
            return length
        framed = length_of_a_cut_source(self.source_length, self.target_length, self.spec)
        return max(1, framed - self._frame_length)

    def _limit(self, prompt_length: int) -> int:
        """Return the most tokens that may be generated after a prompt of this length."""
        return min(self.target_length, self.spec.room_beside(prompt_length))

    def _request(self, number: int, source: Ids) -> Request:
        length = self.kept_length(len(source))
        kept = source[len(source) - length :] if self.keeps_end else source[:length]
        prompt = self.framing.source_prompt(self.frame, kept.tolist(), self.padded_length)
        return Request(number, prompt, self._limit(self._frame_length + length), is_shortened=length < len(source))

    def requests(self, sources: Sequence[str], first_number: int) -> list[Request]:
        encoded = self._encoded_sources([self._cleaned(source.strip()) for source in sources])
        return [self._request(number, source) for number, source in enumerate(encoded, first_number)]

    def sample(self, index: int, split: str = TRAIN) -> Sample:
        request = self._request(index, self._sources[split][index])
        target = [*self._targets[split][index].tolist(), self.framing.end_tokens()[0]]
        return self.framing.sample(request.prompt, [target[: request.limit]])

    def training_length(self, example: int) -> int:
        source, target = len(self._sources[TRAIN][example]), len(self._targets[TRAIN][example])
        return min(source, self.room) + min(target, self.target_length)

    def trainable_examples(self, split: str) -> int:
        return len(self._targets[split])

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        return token_microbatch([self.sample(index, split) for index in examples], self.args.label_smoothing)

    def write(self, model: nn.Module, sources: Sequence[str], requests: Sequence[Request]) -> list[Written]:
        decoder = Decoder(model, self.framing, self.args, strategy_of(self.args))
        outputs = map_batches(model, requests, self.eval_batch_size, decoder.generate)
        results = zip(requests, outputs, strict=True)
        return [Written(self.tokenizer.decode(spans[0]), request.cuts(spans)) for request, spans in results]

    def score(self, targets: Sequence[str], texts: Sequence[str]) -> dict[str, float]:
        return score_on_rank_0(lambda: self._rouge(list(map(self._cleaned, targets)), texts))

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        requests = [self._request(*each) for each in enumerate(self._sources[split])]
        texts = texts_of(self.write(model, [], requests), self.target_length)
        files = {f"{split}.jsonl.hyps": as_lines(texts, self._lines[split])}
        references = self._references[split]
        if not references:
            return Evaluation({}, files)
        metrics = score_on_rank_0(lambda: self._rouge(references, texts))
        return Evaluation(metrics, files | {f"{split}.jsonl.refs": as_lines(references, self._lines[split])})

"""Reading, splitting and weighting the corpora of a pretraining run."""

import operator
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from arguments import Fact, Settings, report_lack
from arguments.checks import split_shares
from data_utils.blend import BlendPosition, parse_blend
from data_utils.corpus import Corpus
from data_utils.corpus_cache import TokenisedFile
from data_utils.megatron_corpus import open_indexed
from data_utils.megatron_index import indexed_prefixes
from data_utils.readers.finding import corpus_files, refuse_held_out
from data_utils.readers.records import holds_rows
from data_utils.readers.saved_datasets import saved_split, saved_splits
from data_utils.text_corpus import TextReader
from data_utils.vocabularies import BERT, BPE, CHINESE
from mastercopy import MastercopyError
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.task import STEMS

TRAINING_DATA = "--train-data (or its --split)"  # the key of the training data's fingerprint in a checkpoint
_MAX_UNKNOWN_SHARE = 0.02


class Part(NamedTuple):
    """One corpus and its sampling weight. A run without weights has a single part."""

    name: str
    corpus: Corpus
    weight: Fraction


class Blend:
    """A weighted mix of corpora for one split, and the order in which they are sampled."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.position = BlendPosition([part.corpus.fingerprint for part in parts], [str(p.weight) for p in parts])
        self.shares = self.position.order.shares

    def go_on_from(self, record: RunRecord) -> bool:
        """Resume each corpus at the checkpoint's position. Return whether the corpora, weights aside, are the same."""
        fingerprint = (record.data or {}).get(TRAINING_DATA)
        if not (fingerprint and record.progress):
            return True
        weights = parse_blend(recorded_corpus(record), "--train-data") or {}
        earlier = BlendPosition(**record.blend) if record.blend else self._unrecorded_position(fingerprint, weights)
        self.position = self.position.following(earlier, record.progress.samples)
        known = {*earlier.corpora, *earlier.before}
        is_known = [each in known for each in self.position.corpora]
        were_left_out = [weights.get(part.name) == 0 for part in self.parts]
        return earlier.fingerprint == fingerprint and all(map(operator.or_, is_known, were_left_out))

    def _unrecorded_position(self, fingerprint: str, weights: dict[str, Fraction]) -> BlendPosition:
        """Rebuild the data position for a release 0.1.0 checkpoint, which recorded only a fingerprint and flags."""
        if fingerprint == self.position.fingerprint:
            return self.position
        by_name = dict(zip((part.name for part in self.parts), self.position.corpora, strict=True))
        used = {by_name.get(name, name): str(weight) for name, weight in weights.items() if weight}
        return BlendPosition(list(used), list(used.values())) if len(used) > 1 else BlendPosition([fingerprint], ["1"])

    def describe(self) -> str:
        documents = sum(len(part.corpus) for part in self.parts)
        return f"{documents:,} documents, {sum(part.corpus.size for part in self.parts):,} tokens"


def recorded_corpus(record: RunRecord) -> list[str]:
    """Return the recorded value of `--train-data`, or else of `--data-path`."""
    return record.flags["train_data"] or record.flags.get("data_path", [])


def read_splits(args: Settings, spec: ModelSpec, is_new: bool = True) -> list[Blend | None]:
    """Return the training, validation and test blends. Every rank must call this."""
    reader = _Reader(args, spec)
    flag, words = ("--data-path", args.data_path) if args.data_path else ("--train-data", args.train_data)
    lists = [(flag, words), ("--valid-data", args.valid_data), ("--test-data", args.test_data)]
    lists = [
        (flag, tuple(str(saved_split(Path(word), stems)) if saved_splits(Path(word)) else word for word in words))
        for (flag, words), stems in zip(lists, STEMS.values(), strict=True)
    ]

    def find() -> None:
        if is_new and ranks.rank() == 0:  # a continued run keeps the files that it began with
            for word in lists[0][1]:
                refuse_held_out(Path(word))
        for each in lists:
            reader.find(*each)

    ranks.run_patiently(find, ranks.MAIN)
    reader.tokenise()
    reader.check_ranks_agree()
    with ranks.all_or_fail():
        whole, *held_out = [reader.parts(*each) for each in lists]
        train_share, *other_shares = split_shares(args.split)
        shares = [train_share, *(0 if own else share for own, share in zip(held_out, other_shares, strict=True))]
        splits = [[], *held_out]
        for part in whole:
            name = part.name if len(whole) > 1 else "the corpus"
            if is_new and ranks.rank() == 0 and spec.tokenizer.spec.type == BERT:
                _check_is_spelt(args, name, part.corpus.share_of(spec.tokenizer["unk"]))
            ordered = part.corpus.shuffled(args.seed) if args.shuffle else part.corpus
            divide = ordered.split_by_tokens if args.split_by == "tokens" else ordered.split_by_documents
            for split, corpus in zip(splits, divide(shares, name), strict=True):
                split += [part._replace(corpus=corpus)] if corpus else []
    reader.report_unused_flags()
    return [Blend(parts) if parts else None for parts in splits]


def _check_is_spelt(args: Settings, name: str, unknown_share: float) -> None:
    """Raise if too many of a corpus's tokens are [UNK]. Only warn if the user chose the vocabulary."""
    if unknown_share <= _MAX_UNKNOWN_SHARE:
        return
    problem = f"{unknown_share:.0%} of the tokens of {name} are [UNK], as the vocabulary lacks its characters"
    if not (args.starting_model or args.tokenizer_model_type or args.is_set("tokenizer_type")):
        raise MastercopyError(f"{problem}. Give --tokenizer-type {BPE}, which loses no text, or {CHINESE}.")
    ranks.warn(f"{problem}.")


class _Reader:
    """Reads the corpora of all flags: call `find` for each flag, then `tokenise`, and then `parts` for each."""

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        self._args = args
        self._spec = spec
        self._prefixes: dict[str, list[str]] = {}  # by corpus name; a text corpus has none
        self._indexed: dict[str, TokenisedFile] = {}  # by prefix
        self._text_paths: dict[str, list[Path]] = {}
        self._text_tokens: dict[str, list[TokenisedFile]] = {}
        self._reads_key = False

    def find(self, flag: str, words: Sequence[str]) -> None:
        """Open one flag's indexed corpora, and list the files of its text corpora."""
        weights = parse_blend(words, flag) or dict.fromkeys(words, Fraction(1))
        if unused := [name for name, weight in weights.items() if not weight]:
            ranks.log(f"Notice: {', '.join(unused)} has the weight 0, and is not read.")
        for name, weight in weights.items():
            if weight and name not in self._prefixes:
                self._find_corpus(name)

    def _find_corpus(self, name: str) -> None:
        args = self._args
        judges_vocabulary = os.environ.get("LOCAL_RANK", "0") == "0" and not args.ignore_vocabulary  # once a node
        self._prefixes[name] = indexed_prefixes(name)
        for prefix in self._prefixes[name]:
            if prefix not in self._indexed:
                self._indexed[prefix] = open_indexed(prefix, self._spec.tokenizer, judges_vocabulary)
        if not self._prefixes[name]:
            paths = self._text_paths[name] = corpus_files(name)
            if args.text_key and not self._reads_key:
                self._reads_key = any(holds_rows(path, args.data_encoding) for path in paths)

    def tokenise(self) -> None:
        """Tokenise the text corpora of all flags together, so that the ranks have the most files to share."""
        args, spec = self._args, self._spec
        text_key = next(iter(args.text_key), None)
        reader = TextReader(spec.tokenizer, args.cache_folder, text_key, args.data_encoding, spec.fold_quotes)
        self._text_tokens = reader.read(self._text_paths)

    def check_ranks_agree(self) -> None:
        """Raise if the ranks found different tokens, as they do if a node has a stale copy. Their paths may differ."""
        files = {prefix: [file] for prefix, file in self._indexed.items()} | self._text_tokens
        by_rank = ranks.distinct([each[0].fingerprint for each in files.values()])
        if len(by_rank) > 1:
            differing = (name for name, *found in zip(files, *by_rank, strict=False) if len(set(found)) > 1)
            problem = f"the corpus {next(differing, 'as a whole')} is not the same on all ranks"
            raise MastercopyError(f"{problem}. Copy it to every node again, or put it on a shared disk.")

    def parts(self, flag: str, words: Sequence[str]) -> list[Part]:
        """Return one flag's corpora. Unweighted ones are concatenated, or for `--data-path` weighted by size."""
        if weights := parse_blend(words, flag):
            return [Part(name, _joined(self._files([name])), weight) for name, weight in weights.items() if weight]
        files = self._files(words)
        if flag != "--data-path" or len(files) == 1:
            return [Part("", _joined(files), Fraction(1))] if files else []
        corpora = {name: Corpus(own) for name, own in files.items()}
        return [Part(name, corpus, Fraction(corpus.size)) for name, corpus in corpora.items()]

    def _files(self, names: Sequence[str]) -> dict[str, list[TokenisedFile]]:
        """Return the files of each indexed prefix and of each text corpus."""
        files: dict[str, list[TokenisedFile]] = {}
        for index, name in enumerate(names):
            # A shell glob names both .bin and .idx, so each prefix counts once. A text named twice counts twice.
            for prefix in self._prefixes[name]:
                files.setdefault(prefix, [self._indexed[prefix]])
            if not self._prefixes[name]:
                files[f"{name} ({index})" if name in files else name] = self._text_tokens[name]
        return files

    def report_unused_flags(self) -> None:
        args = self._args
        if not self._indexed:
            report_lack(args, Fact.INDEXED_CORPUS)
        if not self._text_paths:
            report_lack(args, Fact.TEXT)
        elif args.text_key and not self._reads_key:
            report_lack(args, Fact.ROWS)


def _joined(files: dict[str, list[TokenisedFile]]) -> Corpus:
    return Corpus([file for own in files.values() for file in own])

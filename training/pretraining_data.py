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
from data_utils.corpus_cache import TokenisedFile, tokenised
from data_utils.megatron_corpus import open_indexed
from data_utils.megatron_index import indexed_prefixes
from data_utils.readers.finding import corpus_files, refuse_held_out
from data_utils.readers.records import holds_rows
from data_utils.readers.saved_datasets import saved_split, saved_splits
from data_utils.vocabularies import BERT, BPE, CHINESE
from mastercopy import MastercopyError
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.runtime.messages import quiet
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
    with ranks.all_or_fail():  # one rank per node checks the cache before the other ranks memory-map it
        if is_new and ranks.rank() == 0:  # a continued run keeps the files that it began with
            for word in lists[0][1]:
                refuse_held_out(Path(word))
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        read = [reader.parts(*each, verify=True) for each in lists] if is_first else None
    with ranks.all_or_fail():
        whole, *held_out = read or [reader.parts(*each, verify=False) for each in lists]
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
    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        self._args = args
        self._tokenizer = spec.tokenizer
        self._folds_quotes = spec.fold_quotes
        self._has_text = False
        self._has_ids = False
        self._reads_key = False

    def parts(self, flag: str, words: Sequence[str], verify: bool) -> list[Part]:
        """Read one flag's corpora. Unweighted ones are concatenated, or for `--data-path` weighted by size."""
        weights = parse_blend(words, flag)
        if weights is None:
            files = self._files(words, verify)
            if flag != "--data-path" or len(files) == 1:
                return [Part("", Corpus(list(files.values())), Fraction(1))] if files else []
            corpora = {name: Corpus([file]) for name, file in files.items()}
            return [Part(name, corpus, Fraction(corpus.size)) for name, corpus in corpora.items()]
        if unused := [name for name, weight in weights.items() if not weight]:
            ranks.log(f"Notice: {', '.join(unused)} has the weight 0, and is not read.")
        used = {name: weight for name, weight in weights.items() if weight}
        return [Part(name, Corpus(list(self._files([name], verify).values())), used[name]) for name in used]

    def _files(self, names: Sequence[str], verify: bool) -> dict[str, TokenisedFile]:
        args = self._args
        cache = args.cache_folder
        files: dict[str, TokenisedFile] = {}
        for index, name in enumerate(names):
            prefixes = indexed_prefixes(name)
            self._has_ids |= bool(prefixes)
            self._has_text |= not prefixes
            # A shell glob names both .bin and .idx, so open each prefix once. A text named twice is read twice.
            for prefix in (prefix for prefix in prefixes if prefix not in files):
                files[prefix] = open_indexed(prefix, self._tokenizer, verify and not args.ignore_vocabulary)
            if not prefixes:
                key = f"{name} ({index})" if name in files else name
                reading = args.data_encoding, self._folds_quotes
                files[key] = tokenised(name, self._tokenizer, next(iter(args.text_key), None), cache, verify, *reading)
                if args.text_key and not self._reads_key:
                    with quiet():  # the files have been listed already
                        self._reads_key = any(holds_rows(path, args.data_encoding) for path in corpus_files(name))
        return files

    def report_unused_flags(self) -> None:
        args = self._args
        if not self._has_ids:
            report_lack(args, Fact.INDEXED_CORPUS)
        if not self._has_text:
            report_lack(args, Fact.TEXT)
        elif args.text_key and not self._reads_key:
            report_lack(args, Fact.ROWS)

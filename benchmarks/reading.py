"""Benchmarks of tokenising a corpus and of reading a task's rows, at two sizes."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import tokenizers

from arguments import FINETUNE, parse
from benchmarks.harness import Comparison, Contender, Turn, timed, with_extra_memory
from benchmarks.subjects import ENGLISH, Setup
from data_utils.corpus import Corpus
from data_utils.text_corpus import TextReader
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BPE, find_vocabulary
from model.spec import resolve_model_spec
from tasks.registry import find_task
from tasks.task import TRAIN

_PARAGRAPHS = [" ".join(paragraph.split()) for paragraph in ENGLISH.split("\n\n") if paragraph.strip()]
_COPIES = 6


def _tokenizer() -> Tokenizer:
    return Tokenizer(TokenizerSpec(BPE, block_lm=True), find_vocabulary(BPE, None))


def _the_tokenizer_alone() -> Iterator[Turn]:
    bare = tokenizers.Tokenizer.from_buffer(_tokenizer().vocabulary.data)
    texts = _PARAGRAPHS * _COPIES

    def encode() -> list[list[int]]:
        return [encoding.ids for encoding in bare.encode_batch_fast(texts, add_special_tokens=False)]

    while True:
        yield with_extra_memory(encode, sum(map(len, texts)) / 1e3)


def _our_corpus(copies: int) -> Iterator[Turn]:
    tokenizer = _tokenizer()
    corpus = Path(f"corpus-{copies}.txt")
    corpus.write_text("\n".join(_PARAGRAPHS * copies), encoding="utf-8")

    def start(cache: str) -> Corpus:
        return Corpus(TextReader(tokenizer, Path(cache)).read({"corpus": [corpus]})["corpus"])

    while True:
        with tempfile.TemporaryDirectory(dir=".") as cache:
            turn = with_extra_memory(partial(start, cache), copies * sum(map(len, _PARAGRAPHS)) / 1e3)
            note = f"{corpus.stat().st_size / 1e6:.0f} MB; a cached start {timed(partial(start, cache)):.3f} s"
        yield replace(turn, note=note)


def _our_rows(setup: Setup, copies: int) -> Iterator[Turn]:
    rows = list(map(json.loads, (setup.superglue / "RTE/train.jsonl").read_text(encoding="utf-8").splitlines()))
    keys = ("premise", "hypothesis")  # made distinct below, since equal texts are tokenised only once
    distinct = [row | {key: f"{n} {row[key]}" for key in keys} for n in range(copies) for row in rows]
    Path(f"rows-{copies}").mkdir()
    Path(f"rows-{copies}/train.jsonl").write_text("\n".join(map(json.dumps, distinct)))
    args = parse(FINETUNE, [*setup.task_flags("RTE"), "--data-dir", f"rows-{copies}"])
    while True:
        task = find_task("RTE")(args, resolve_model_spec(args))
        yield with_extra_memory(partial(task.load, TRAIN), len(distinct), f"{len(distinct):,} rows")


def read(setup: Setup) -> Iterator[Comparison]:
    corpora = [
        Contender("The tokenizer on one batch in memory", _the_tokenizer_alone),
        Contender("mastercopy, from file to cache", partial(_our_corpus, _COPIES)),
        Contender("mastercopy, ten times the corpus", partial(_our_corpus, 10 * _COPIES)),
    ]
    yield Comparison("Tokenising a corpus; extra memory", "thousand characters", corpora)
    once = Contender("mastercopy", partial(_our_rows, setup, 1))
    ten_times = Contender("mastercopy, ten times the rows", partial(_our_rows, setup, 10))
    yield Comparison("Reading and encoding RTE; extra memory", "rows", [once, ten_times])

"""A text that is encoded in windows gets the ids that the libraries give the whole of it."""

import base64
import io
import json
import random
import re
import time
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from data_utils import long_texts
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BERT, BPE, BYTE, CHINESE, HUGGING_FACE, find_vocabulary, stored_vocabulary
from mastercopy.runtime.device import peak_memory
from mastercopy.runtime.hub import model_file
from tests.support.corpora import tokenised
from tests.support.launch import started

WINDOW = 1500
ENGLISH = topics["types"][:20_000]
HANZI = [chr(code) for code in range(0x4E00, 0x4E40)]
UNITS = ("a", "ab", "1", "-", " ", "\n", " \n", "word ", "\u4e00", "\U0001f600", "\u200b")
KINDS = ("gpt2", "bert", "sentencepiece", "metaspace", "unigram", "bytes")


@pytest.fixture
def _small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW", WINDOW)
    monkeypatch.setattr(long_texts, "_OVERLAP", 400)
    monkeypatch.setattr(long_texts, "_MOST_SHIFTS", 64)
    monkeypatch.setattr(long_texts, "_MOST_TRIMMED", 3)


def training_lines():
    return [*ENGLISH.splitlines(), "".join(random.Random(0).choices(HANZI, k=1000)), *["a" * 16, "ab" * 8] * 50]


def with_metaspace(kind):
    """Return a tokenizer that adds a space and a start token. The BPE one is not split into words, as Llama 2's."""
    if kind == "unigram":
        pieces = ["<unk>", "<s>", "</s>", "\u2581", *map(chr, range(33, 127)), "aa", "aaaa", "ab", "\u2581the"]
        library = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    else:
        library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    if kind != "unigram":
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
        library.train_from_iterator(training_lines(), trainer)
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return library


@cache
def ours_and_theirs(kind):
    """Return our tokenizer, and the library's own function from a text to its ids."""

    def ours(name, vocabulary):
        return Tokenizer(TokenizerSpec(name, block_lm=True), vocabulary)

    if kind == "bytes":
        return ours(BYTE, find_vocabulary(BYTE, None)), lambda text: list(text.encode())
    if kind == "sentencepiece":
        sentencepiece = pytest.importorskip("sentencepiece")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(training_lines()),
            model_writer=model,
            model_type="bpe",
            vocab_size=500,
            minloglevel=2,
        )
        theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode
        return ours(CHINESE, stored_vocabulary(CHINESE, lambda _: model.getvalue())), theirs
    if kind in ("gpt2", "bert"):
        name, model = (BPE, "gpt2") if kind == "gpt2" else (BERT, "bert-base-uncased")
        library = tokenizers.Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
        tokenizer = ours(name, find_vocabulary(name, model))
    else:
        library = with_metaspace(kind)
        files = {"tokenizer.json": library.to_str(), "tokenizer_config.json": json.dumps({"eos_token": "</s>"})}
        vocabulary = stored_vocabulary(HUGGING_FACE, {name: text.encode() for name, text in files.items()}.get)
        tokenizer = ours(HUGGING_FACE, vocabulary)
    return tokenizer, lambda text: library.encode(text, add_special_tokens=False).ids


def plain_texts():
    rng = random.Random(0)
    yield ENGLISH[:8000]
    yield "".join(rng.choices(HANZI, k=4000))
    yield base64.b64encode(rng.randbytes(3000)).decode()
    for unit in UNITS:
        yield f"It is unbeli{unit * (rng.randrange(3500, 4000) // len(unit))}evable."
    for _ in range(3):
        runs = (rng.choice([*UNITS, ENGLISH[:50]]) * rng.randrange(300) for _ in range(12))
        yield "".join(run[:2000] for run in runs)


@pytest.mark.usefixtures("_small_windows")
@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_the_whole_text(kind):
    tokenizer, theirs = ours_and_theirs(kind)
    texts = ["Short.", *plain_texts(), "", "Short too."]
    for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
        assert ids == theirs(text), text[:30]
    assert tokenizer.encode(" " * 2 * WINDOW) == []


@pytest.mark.usefixtures("_small_windows")
@pytest.mark.parametrize("kind", KINDS)
def test_commands_at_the_borders_of_windows(kind):
    tokenizer, theirs = ours_and_theirs(kind)
    gaps = [*range(WINDOW - 7, WINDOW + 2), 0, 2 * WINDOW]
    befores = [*(ENGLISH[:gap] for gap in gaps), f"Far{' ' * 2 * WINDOW}"]
    wanted = []
    for before in befores:
        wanted += [*theirs(before.rstrip() if kind in ("gpt2", "sentencepiece") else before), tokenizer["MASK"]]
    assert tokenizer.encode("[MASK]".join([*befores, " End."])) == wanted + theirs(" End.")


@pytest.mark.usefixtures("_small_windows")
def test_a_long_text_that_continues_another_gets_no_space():
    tokenizer, theirs = ours_and_theirs("metaspace")
    text = ENGLISH[:5000].strip()
    assert tokenizer.encode(f" {text}", continuing=True) == theirs(text) != tokenizer.encode(text, continuing=True)


@pytest.mark.usefixtures("_small_windows")
@pytest.mark.parametrize("kind", ["gpt2", "bert", "sentencepiece", "metaspace"])
def test_text_that_repeats_or_has_no_spaces_needs_no_larger_window(kind, monkeypatch):
    tokenizer, _ = ours_and_theirs(kind)
    encode = tokenizer.vocabulary.encode
    lengths = []
    monkeypatch.setattr(
        tokenizer.vocabulary, "encode", lambda *args: lengths.extend(map(len, args[0])) or encode(*args)
    )
    for unit in ("a", "ab", " ", "word ", "".join(HANZI)):
        tokenizer.encode(f"Many {unit * (5 * WINDOW // len(unit))}")
    assert WINDOW <= max(lengths) <= 2 * WINDOW + 1


def test_a_corpus_has_the_same_tokens_and_fingerprint_in_windows(request):
    vocabulary = ours_and_theirs("metaspace")[0].vocabulary
    tokenizer = Tokenizer(TokenizerSpec(HUGGING_FACE), vocabulary)
    long = re.sub(r"\bobject\b", "\u201cobject\u201d", ENGLISH)
    documents = [long, "Short.", " " * 2 * WINDOW, long[:4000], long[4000:9000], "Short too.", long[:2000]]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    (whole,) = tokenised("a.jsonl", tokenizer, "whole")
    request.getfixturevalue("_small_windows")
    (windowed,) = tokenised("a.jsonl", tokenizer, "windowed")
    assert len(windowed.ends) == np.count_nonzero(windowed.tokens == tokenizer.start_ids[0]) == 6
    assert windowed.fingerprint == whole.fingerprint


def _tokenise_line():
    tokenizer = Tokenizer(TokenizerSpec(BPE, block_lm=True), find_vocabulary(BPE, None))
    before = peak_memory()
    start = time.perf_counter()
    tokenised("line.txt", tokenizer)
    return time.perf_counter() - start, before / 2**20, peak_memory() / 2**20


@pytest.mark.long
def test_a_line_of_200_megabytes_is_tokenised_in_bounded_memory():
    tokenizer, theirs = ours_and_theirs("gpt2")
    manual = " ".join(topics.values()).encode("ascii", "ignore").decode()
    passage = "".join(f" {word}" for word in manual.split())  # GPT-2 begins a token at the space between two copies
    copies = -(-200_000_000 // len(passage))
    Path("line.txt").write_text(passage * copies)
    with started(_tokenise_line, 1) as job:
        ((seconds, before, peak),) = job.finish(timeout=1800).succeeded().values
    (found,) = tokenised("line.txt", tokenizer)
    print(f"\n{len(found.tokens):,} tokens in {seconds:.0f} s. The peak rose from {before:.0f} to {peak:.0f} MiB.")
    assert found.ends.tolist() == [len(found.tokens)]
    assert (found.tokens.reshape(copies, -1) == theirs(passage)).all()
    assert peak - before < 800

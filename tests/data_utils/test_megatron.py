"""Megatron's indexed corpora."""

import os
import random
import struct
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from arguments import PRETRAIN, parse
from data_utils.corpus import Corpus
from data_utils.megatron_corpus import open_indexed
from data_utils.megatron_index import indexed_prefixes, map_pair
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BERT, BPE, BYTE, HUGGING_FACE, find_vocabulary
from mastercopy import MastercopyError
from tests.support.launch import ROOT
from tests.support.megatron import pair_bytes, write_bytes_of, write_pair
from tests.support.models import spec_of
from tests.support.programs import SHAPE, assert_same_files, pretrain
from training.pretraining_data import read_splits

REAL = "data/megatron/ag_news_text_document"
VOCABULARIES = [
    (BPE, "gpt2"),
    (BPE, "roberta"),
    (BERT, "bert-base-uncased"),
    (HUGGING_FACE, "HuggingFaceTB/SmolLM2-135M"),
]


def tokenizer(kind=BYTE, name=None):
    return Tokenizer(TokenizerSpec(kind, name), find_vocabulary(kind, name))


def test_the_real_pair_gives_its_documents_and_tokens(shared, caplog):
    gpt2 = tokenizer(BPE, "gpt2")
    corpus = Corpus([open_indexed(str(shared / REAL), gpt2)])
    assert (len(corpus), corpus.size) == (100, 9247)
    raw = np.fromfile(shared / f"{REAL}.bin", "<u2").astype(int)
    assert corpus.stream(0, 9247, 4999)[0].tolist() == raw.tolist()
    assert "Wall St. Bears Claw Back" in gpt2.decode(corpus.document(0)[:].tolist())
    assert "end in id 4999" in caplog.text
    for other, message in ((tokenizer(), "has only 257 tokens"), (tokenizer(*VOCABULARIES[2]), "another vocabulary")):
        with pytest.raises(MastercopyError, match=message):
            open_indexed(str(shared / REAL), other)


@pytest.mark.parametrize("objective", ["", "--block-lm"])
def test_the_real_pair_trains(shared, objective):
    flags = f"--tokenizer-type GPT2BPETokenizer --train-data {shared / REAL} --split 1 --train-iters 2"
    assert "training 100 documents, 9,247 tokens" in pretrain(flags, shape=f"{objective} {SHAPE}").succeeded().output


@pytest.mark.parametrize("has_end_tokens", [False, True])
def test_a_corpus_is_taken_under_its_own_vocabulary_and_no_other(has_end_tokens, caplog):
    tokenizers = [tokenizer(*each) for each in VOCABULARIES]
    paragraphs = [text for path in sorted(ROOT.glob("docs/*.md")) for text in path.read_text().split("\n\n")]
    for own in tokenizers:
        write_pair("docs", [[ids + [own["eos"]] * has_end_tokens] for ids in own.encode_batch(paragraphs) if ids])
        assert open_indexed("docs", own).has_end_tokens == has_end_tokens
        assert not caplog.text
        for other in (other for other in tokenizers if other is not own):
            with pytest.raises(MastercopyError, match="--tokenizer-type"):
                open_indexed("docs", other)
    write_pair("docs", [[ids] for ids in tokenizers[2].encode_batch(paragraphs)])
    assert open_indexed("docs", tokenizers[0], judge_vocabulary=False)


def test_start_tokens_inside_a_document_are_no_sign_of_another_vocabulary(caplog):
    """Llama 2's tokenizer puts a space before each text, and `--split-sentences` puts <s> before each sentence."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(300)]
    sentences = [" ".join(rng.choices(words, [1 / n for n in range(1, 301)], k=20)) + "." for _ in range(400)]
    own = tokenizers.SentencePieceBPETokenizer()
    own.train_from_iterator(sentences, 600, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    stages = tokenizers.normalizers
    own.normalizer = stages.Sequence([stages.Prepend("\u2581"), stages.Replace(" ", "\u2581")])
    own.pre_tokenizer = tokenizers.pre_tokenizers.Split("\u2581", "merged_with_next")
    Path("own").mkdir()
    own.save("own/tokenizer.json")
    Path("own/tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    started = [[1, *own.encode(sentence).ids] for sentence in sentences]
    write_pair("docs", [[*started[first : first + 8], [2]] for first in range(0, 400, 8)])
    assert open_indexed("docs", tokenizer(HUGGING_FACE, "own")).has_end_tokens
    assert not caplog.text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.lists(st.integers(0, 127), max_size=4), max_size=3)), st.sampled_from([1, 2, 3, 4, 5, 8]))
def test_any_pair_gives_back_its_documents(documents, code):
    documents = [[[1]], *documents][::-1]
    for suffix in (".idx", ".bin"):
        Path(f"any{suffix}").unlink(missing_ok=True)
    write_pair("any", documents, code)
    tokens, ends = map_pair("any")
    joined = [[token for sequence in document for token in sequence] for document in documents]
    assert [part.tolist() for part in np.split(tokens, ends[:-1])] == list(filter(None, joined))


@pytest.mark.parametrize(("objective", "end"), [("", (256,)), ("--block-lm", (256,)), ("", ())])
def test_a_pair_trains_exactly_as_its_text_does(objective, end):
    write_bytes_of("pair", "corpus.txt", end)
    for name, data in (("text", "corpus.txt"), ("pair", "pair")):
        flags = f"--train-iters 3 --shuffle --train-data {data} --experiment-name {name}"
        pretrain(flags, shape=f"{objective} {SHAPE}").succeeded()
    assert_same_files("ck/text/3", "ck/pair/3")


def test_damage_is_refused_by_name():
    index, data = pair_bytes([[[1, 2, 3]], [[4], [5, 6]]])

    def changed(place, value):
        return index[:place] + value + index[place + len(value) :]

    for new_index, new_data, message in [
        *((index[:length], data, "a.idx is cut short") for length in range(len(index))),
        *((index, data[:length], "a.bin is cut short") for length in range(len(data))),
        (index, data + b"\0\0", "longer than its index says"),
        (changed(0, b"TNTIDX\0\0"), data, "older layout"),
        (b"version https://git-lfs", data, "does not begin with MMIDIDX"),
        (changed(9, b"\2"), data, "version 2"),
        (changed(17, b"\7"), data, "type 7"),
        (index + b"\0\0\0", data, "multimodal"),
        (changed(34, b"\2"), data, "sequence 1 does not follow"),
        (changed(len(index) - 8, b"\2"), data, "documents do not divide"),
        (*pair_bytes([]), "holds no text"),
    ]:
        Path("a.idx").write_bytes(new_index)
        Path("a.bin").write_bytes(new_data)
        with pytest.raises(MastercopyError, match=message):
            map_pair("a")
    for missing in ("a.bin", "a.idx"):
        write_pair("a", [[[1]]])
        os.remove(missing)
        with pytest.raises(MastercopyError, match=f"{missing} cannot be read"):
            map_pair(*indexed_prefixes("a"))


def test_a_pair_is_found_however_it_is_named():
    Path("d").mkdir()
    for name in ("d/a.v1", "d/b"):
        write_bytes_of(name, "corpus.txt")

    def documents(line):
        args = parse(PRETRAIN, f"--train-iters 1 --split 1 {line}".split())
        return [len(part.corpus) for part in read_splits(args, spec_of(args, tokenizer()))[0].parts]

    for one in ("d/a.v1", "d/a.v1.bin", "d/a.v1.idx", "d/a.v1.bin d/a.v1.idx"):
        assert documents(f"--train-data {one}") == documents(f"--data-path {one}") == [80]
    for both in ("d", "d/*", "d/*.bin", "d/[ab]*.idx", "d/a.v1 d/b", "d/b corpus.txt"):
        assert documents(f"--train-data {both}") == [160]
        assert documents(f"--data-path {both}") == [80, 80]
    for text in ("text.idx", "other.bin"):
        Path(text).write_text("one\ntwo\n")
        assert documents(f"--train-data {text}") == [2]
    Path("d/source.jsonl").write_text("{}")
    with pytest.raises(MastercopyError, match=r"others too, such as d/source\.jsonl"):
        documents("--train-data d")


@pytest.mark.parametrize("objective", ["", "--block-lm"])
def test_a_stray_id_that_the_sample_missed_stops_the_run(objective):
    documents = [[list(b"the boat rose. " * 300)] for _ in range(128)]
    for (tokens,) in documents[1:]:
        tokens[300:-1:20] = [-7] * len(tokens[300:-1:20])
    write_pair("stray", documents, code=4)
    outcome = pretrain("--train-data stray --split 1 --train-iters 50", 2, shape=f"{objective} {SHAPE}")
    assert "Corpus: training 128 documents" in outcome.output
    outcome.refused("stray.bin holds the id -7", "in document")


def test_an_index_of_ten_million_documents_opens_in_two_seconds():
    count = 10_000_000
    lengths = np.random.default_rng(0).integers(1, 1000, count, dtype=np.int32)
    ends = lengths.cumsum(dtype=np.int64)
    with Path("large.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        for part in (lengths, 2 * (ends - lengths), np.arange(count + 1)):
            part.tofile(file)
    with Path("large.bin").open("wb") as file:
        file.truncate(2 * ends[-1])
    args = parse(PRETRAIN, ["--train-data", "large", "--train-iters", "1"])
    seconds = []
    while len(seconds) < 3 and min(seconds, default=2) >= 2:  # another test may be using the cores
        started = time.perf_counter()
        splits = read_splits(args, spec_of(args, tokenizer()))
        assert splits[0].position.fingerprint
        seconds.append(time.perf_counter() - started)
    print(f"\nTen million documents were opened, checked, split and hashed in {seconds} s")
    assert sum(len(split.parts[0].corpus) for split in splits) == count
    assert min(seconds) < 2
    for suffix in (".idx", ".bin"):
        os.remove(f"large{suffix}")

"""Corpora of many files: what is cached, and how the ranks share the work."""

import os
import resource
import shutil
import signal
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from arguments import PRETRAIN, parse
from data_utils import corpus_cache, text_corpus
from data_utils.corpus import Corpus
from data_utils.mapping import map_array
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BYTE, find_vocabulary
from mastercopy import MastercopyError
from tests.support.corpora import tokenised
from tests.support.launch import launch
from tests.support.megatron import write_pair
from tests.support.models import spec_of
from tests.support.programs import pretrain, pretrain_flags, run_program
from training.pretraining_data import read_splits

RUN = "--train-iters 1 --eval-iters 0 --split 1 --cache-dir cache"


def tokenizer():
    return Tokenizer(TokenizerSpec(BYTE), find_vocabulary(BYTE, None))


def write_texts(folder, count, lines=3):
    Path(folder).mkdir(exist_ok=True)
    for number in range(count):
        text = "".join(f"Line {line} of {folder} {number}.\n" for line in range(lines))
        Path(folder, f"{number:04}.txt").write_text(text)


def read(name):
    return Corpus(tokenised(name, tokenizer()))


def entries():
    return [path.parent for path in Path("cache/corpora").glob("[!.]*/whole")]


def spy(monkeypatch, module, name):
    """The first argument of each call, as a text."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda first, *rest: calls.append(str(first)) or function(first, *rest))
    return calls


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("line", "fingerprint", "weights"),
    [
        ("--train-data few/0000.txt", "226df8daa1076bd8bc4e6372216ca911", {"": 1}),
        ("--train-data few", "027a2c54439be0299006f3652445aa6a", {"": 1}),
        ("--train-data few/*.txt --shuffle", "1b09935eda527851db8f0833bf44f1fe", {"": 1}),
        ("--train-data few few/0001.txt few", "6966b85d7741cdf9e5b607bb3e90cc61", {"": 1}),
        ("--data-path few few/0001.txt", "0eb3a99058c2deb9d525c375a03f07c6", {"few": 153, "few/0001.txt": 51}),
        ("--train-data 2 few 1 many", "76db11a14dd17494bc7f1f5882c1d5ba", {"few": 2, "many": 1}),
    ],
)
def test_a_corpus_has_the_fingerprint_that_checkpoints_hold(line, fingerprint, weights, monkeypatch):
    """The values are those of one cache entry for each named corpus. A resume refuses any others."""
    monkeypatch.setattr(text_corpus, "_SMALLEST_GROUP_BYTES", 4096)
    monkeypatch.setattr(corpus_cache, "_HASHED_AT_ONCE", 20)
    write_texts("few", 4)
    Path("few/0002.txt").write_text("")
    write_texts("many", 1100 if "many" in line else 0, lines=1)
    args = parse(PRETRAIN, f"--train-iters 1 --split 3,1 --cache-dir cache {line}".split())
    for _ in range(2):
        train = read_splits(args, spec_of(args, tokenizer()))[0]
        assert train.position.fingerprint == fingerprint
        assert {part.name: part.weight for part in train.parts} == weights


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_files_entry_keeps_its_name_and_serves_without_a_seal(is_writable, monkeypatch):
    write_texts("few", 1)
    read("few/0000.txt")
    (entry,) = entries()
    assert entry.name == "ae0c95965b81f6b01147ca6ebe2dfa6b"
    assert (entry / "whole").read_text() == "192 24 670dd45b7f0cdc83344d6779968036bf"
    next(entry.glob("*.intact")).unlink()
    if not is_writable:
        monkeypatch.setattr(os, "access", lambda *_: False)
        monkeypatch.setattr("mastercopy.storage.locking.file_lock", None)
    monkeypatch.setattr(text_corpus, "read_texts", None)
    assert len(read("few/0000.txt")) == 3


def test_a_start_reads_and_hashes_only_what_has_changed(monkeypatch, caplog):
    write_texts("few", 3)
    Path("few/empty.txt").write_text("\n")
    fingerprint = read("few").fingerprint
    were_read, hashed = spy(monkeypatch, text_corpus, "read_texts"), spy(monkeypatch, corpus_cache, "checksum")
    joined = spy(monkeypatch, corpus_cache, "_hash_joined")
    assert read("few").fingerprint == fingerprint
    assert were_read == hashed == joined == []

    tokens = max((entry / "tokens" for entry in entries()), key=os.path.getsize)
    tokens.touch()
    assert read("few").fingerprint == read("few").fingerprint == fingerprint
    assert ([Path(name).parent.name for name in hashed], were_read) == ([tokens.parent.name] * 2, [])

    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert read("few").fingerprint == fingerprint
    assert len(were_read) == 1
    assert f"so {were_read.pop()} is tokenised again" in caplog.text

    Path("few/new.txt").write_text("More.\n")
    assert len(read("few")) == 10
    assert were_read == ["few/new.txt"]


def test_a_corpus_of_empty_files_is_refused_each_time():
    write_texts("few", 2, lines=0)
    for _ in range(2):
        with pytest.raises(MastercopyError, match="the corpus few holds no text"):
            read("few")


def test_small_files_share_entries_and_a_new_one_repeats_only_its_group(monkeypatch):
    monkeypatch.setattr(text_corpus, "_SMALLEST_GROUP_BYTES", 2048)
    write_texts("many", 1100, lines=1)
    read("many")
    assert 5 < len(entries()) < 25
    were_read = spy(monkeypatch, text_corpus, "read_texts")
    Path("many/0000-new.txt").write_text("More.\n")
    before = len(entries())
    assert len(read(os.path.abspath("many"))) == 1101
    assert len(entries()) == before + 1
    assert len(were_read) < 400


def test_many_corpora_share_the_limit_on_entries(monkeypatch):
    monkeypatch.setattr(text_corpus, "_MOST_GROUPS_IN_ALL", 40)
    for name in "abcde":
        write_texts(name, 12, lines=1)
    args = parse(PRETRAIN, f"{RUN} --train-data a b c d e".split())
    assert read_splits(args, spec_of(args, tokenizer()))[0].describe().startswith("60 documents")
    assert len(entries()) <= 40


def _in_a_folder_of_its_own():
    os.chdir(os.environ["RANK"])


def test_a_stale_copy_on_one_node_is_refused():
    for rank, lines in enumerate((30, 29)):
        Path(str(rank)).mkdir()
        with chdir(str(rank)):
            write_texts("few", 2, lines)
    pretrain(f"{RUN} --train-data few --no-save", 2, _in_a_folder_of_its_own).refused(
        "corpus few is not the same on all ranks"
    )


def _train_on_a_copy_of_its_own():
    copy = shutil.copytree("few", f"copy-{os.environ['RANK']}")
    run_program("pretrain", pretrain_flags(f"{RUN} --train-data {copy}"))


def test_ranks_may_find_the_same_corpus_under_different_paths():
    write_texts("few", 2, 30)
    assert "training 60 documents" in launch(_train_on_a_copy_of_its_own, 2).succeeded().output


def _killed_at_the_third_file():
    read_texts = text_corpus.read_texts

    def patched(path, *rest):
        if path.name == "0002.txt":
            os.kill(os.getpid(), signal.SIGKILL)
        return read_texts(path, *rest)

    text_corpus.read_texts = patched
    read("few")


def test_a_killed_run_keeps_the_files_that_it_finished(monkeypatch):
    write_texts("few", 4)
    assert launch(_killed_at_the_third_file, 1).statuses == [-signal.SIGKILL]
    were_read = spy(monkeypatch, text_corpus, "read_texts")
    assert len(read("few")) == 12
    assert were_read == ["few/0002.txt", "few/0003.txt"]
    assert list(Path("cache/corpora").glob(".*")) == []


def _reading_at_the_same_time():
    """No rank gets through a file before both have begun one."""
    seen = {"read": [], "hashed": []}
    read_texts, checksum = text_corpus.read_texts, corpus_cache.checksum

    def patched(path, *rest):
        seen["read"].append(path.name)
        Path(f"began-{os.environ['RANK']}").touch()
        wait_until(lambda: len(list(Path().glob("began-*"))) == 2)
        return read_texts(path, *rest)

    text_corpus.read_texts = patched
    corpus_cache.checksum = lambda path: seen["hashed"].append(path.name) or checksum(path)
    return seen


def test_ranks_share_the_files_of_all_flags_and_rank_0_tells_what_any_found():
    write_texts("few", 2)
    Path("titled.csv").write_text("A title\n\nid,text\n1,The boat rose.\n")
    flags = f"{RUN} --train-data few --valid-data titled.csv corpus.txt --eval-iters 1"
    outcome = pretrain(flags, 2, _reading_at_the_same_time).succeeded()
    first, second = outcome.values
    assert (first["read"][0], second["read"][0]) == ("0000.txt", "titled.csv")
    for work in ("read", "hashed"):
        assert sorted(first[work] + second[work]) == ["0000.txt", "0001.txt", "corpus.txt", "titled.csv"]
    assert [output.count("Notice: titled.csv: the 1 line(s) above") for output in outcome.outputs] == [1, 0]


def test_a_cached_notice_names_the_file_as_it_is_called_now(capsys):
    Path("titled.csv").write_text("A title\n\nid,text\n1,The boat rose.\n")
    read("titled.csv")
    os.rename("titled.csv", "moved.csv")
    read("moved.csv")
    assert [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()] == ["titled.csv", "moved.csv"]
    assert len(entries()) == 1


def _busy_until_another_rank_fails():
    encode = Tokenizer.encode_batch

    def patched(*args):
        wait_until(lambda: any(Path("cache/corpora").glob(".failed-*")))
        return encode(*args)

    Tokenizer.encode_batch = patched


def test_a_broken_file_ends_all_ranks_before_they_finish_another():
    write_texts("few", 4)
    Path("few/0002.txt").write_bytes(b"Fine.\nNot \xff UTF-8.\n")
    pretrain(f"{RUN} --train-data few", 2, _busy_until_another_rank_fails).refused("few/0002.txt, line 2")
    assert entries() == list(Path("cache/corpora").glob(".*")) == []


def _slow_node_with_a_cache_of_its_own():
    os.environ["XDG_CACHE_HOME"] = os.path.abspath(f"node-{os.environ['RANK']}")
    encode = Tokenizer.encode_batch
    if os.environ["RANK"] == "1":
        Tokenizer.encode_batch = lambda *args: time.sleep(30) or encode(*args)


@pytest.mark.long
def test_no_rank_times_out_while_another_node_tokenises():
    pretrain("--train-iters 1 --timeout-minutes 0.25", 2, _slow_node_with_a_cache_of_its_own).succeeded()
    assert len(list(Path().glob("node-*/mastercopy/corpora/*/whole"))) == 2


def _with_few_descriptors():
    limit = int(os.environ["DESCRIPTORS"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


@pytest.mark.parametrize(("count", "limit"), [(130, 128), pytest.param(1000, 1024, marks=pytest.mark.long)])
def test_more_shards_and_texts_open_than_the_hard_limit_of_files(count, limit, monkeypatch):
    monkeypatch.setenv("DESCRIPTORS", str(limit))
    write_texts("texts", count, lines=1)
    Path("shards").mkdir()
    for number in range(count):
        write_pair(f"shards/{number}", [[[*f"Shard {number}.".encode(), 256]]])
    outcome = pretrain(f"{RUN} --train-data shards texts", 1, _with_few_descriptors).succeeded()
    assert f"training {2 * count:,} documents" in outcome.output


def _map_more_than_the_address_space():
    with open("sparse", "wb") as file:
        file.truncate(1 << 40)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 39, 1 << 39))
    with pytest.raises(MastercopyError, match=r"cannot map sparse.*vm\.max_map_count"):
        map_array(Path("sparse"), np.int32)
    os.remove("sparse")


def test_a_file_that_cannot_be_mapped_names_the_limits():
    launch(_map_more_than_the_address_space, 1).succeeded()


def test_a_map_is_read_only_and_lasts_as_long_as_any_view():
    def is_mapped():
        return os.path.realpath("numbers") in Path("/proc/self/maps").read_text()

    np.arange(5, dtype=np.int32).tofile("numbers")
    view = map_array(Path("numbers"), np.int32)[2:]
    assert (view.tolist(), view.flags.writeable, is_mapped()) == ([2, 3, 4], False, True)
    del view
    assert not is_mapped()

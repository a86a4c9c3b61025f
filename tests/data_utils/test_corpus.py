import errno
import fcntl
import os
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_utils import corpus_cache
from data_utils.corpus import Corpus
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BYTE, find_vocabulary
from data_utils.windows import CausalSampler, DocumentSampler, permuted_index
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from tests.support.corpora import tokenised
from tests.support.launch import on_ranks
from tests.support.programs import write_lines


def bytes_tokenizer(block_lm=True):
    return Tokenizer(TokenizerSpec(BYTE, block_lm=block_lm), find_vocabulary(BYTE, None))


def corpus_of(*paths, tokenizer=None, key=None):
    tokenizer = tokenizer or bytes_tokenizer()
    return Corpus([file for path in paths for file in tokenised(str(path), tokenizer, text_key=key)])


def texts(corpus):
    return [bytes_tokenizer().decode(corpus.document(index).tolist()) for index in range(len(corpus))]


def test_text_and_jsonl_give_documents_as_they_are_written():
    Path("a.txt").write_text("\u201cOne\u201d\n\n \ntwo\u2028lines\n")
    write_lines("b.jsonl", [{"body": "three\nlines"}, {"body": ""}])
    assert texts(corpus_of("a.txt", "b.jsonl", key="body")) == ["\u201cOne\u201d", "two\u2028lines", "three\nlines"]
    assert texts(Corpus(tokenised("a.txt", bytes_tokenizer(), folds_quotes=True)))[0] == '"One"'
    with pytest.raises(MastercopyError, match=r"b.jsonl, line 1: the field 'text' is missing.*body"):
        corpus_of("b.jsonl")


def test_the_cache_is_used_until_the_file_or_the_tokenizer_changes(monkeypatch):
    path, calls, encode = Path("data/a.txt"), [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda *args: calls.append(1) or encode(*args))
    path.parent.mkdir()
    path.write_text("a [MASK]\n")
    before = path.stat()
    assert [corpus_of(path).size for _ in range(2)] == [4, 4]
    assert len(calls) == 1
    assert corpus_of(path, tokenizer=bytes_tokenizer(block_lm=False)).size == 9
    path.write_text("b [MASK]\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(corpus_of(path)) == ["b [MASK]"]
    assert list(path.parent.iterdir()) == [path], "nothing is written beside the corpus"


def test_a_cache_cut_short_is_made_again():
    wanted = texts(corpus_of("corpus.txt"))
    os.truncate(next(Path("cache").rglob("tokens")), 40)
    assert texts(corpus_of("corpus.txt")) == wanted


def _no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def _tokenise(has_flock):
    calls, encode = [], Tokenizer.encode_batch
    Tokenizer.encode_batch = lambda *args: calls.append(1) or time.sleep(1) or encode(*args)
    ranks.group(ranks.MAIN)
    ranks.timeout = lambda: timedelta(seconds=0.1)  # tokenising may take longer than any collective
    if not has_flock:
        fcntl.flock = _no_flock
    return texts(corpus_of("corpus.txt")), len(calls)


@pytest.mark.parametrize("has_flock", [True, False])
def test_ranks_that_start_together_share_one_entry_and_with_locks_tokenise_once(has_flock):
    found, calls = zip(*on_ranks(_tokenise, 4, has_flock), strict=True)
    assert found == (Path("corpus.txt").read_text().splitlines(),) * 4
    assert sum(calls) == 1 or not has_flock
    assert sorted(path.suffix for path in Path("cache/corpora").iterdir()) == ["", ".stamp"]


def test_without_locks_an_entry_that_another_process_publishes_first_is_kept(monkeypatch, caplog):
    monkeypatch.setattr(fcntl, "flock", _no_flock)
    build, published = corpus_cache._build, []

    def after_another(folder, parts, notes):
        parts = list(parts)
        build(folder, parts, notes)
        published.append((folder / "tokens").stat().st_ino)
        return build(folder, parts, notes)

    monkeypatch.setattr(corpus_cache, "_build", after_another)
    assert texts(corpus_of("corpus.txt")) == Path("corpus.txt").read_text().splitlines()
    assert [path.stat().st_ino for path in Path("cache").rglob("tokens")] == published
    assert "damaged" not in caplog.text


def test_a_damaged_entry_that_cannot_be_deleted_is_refused(monkeypatch):
    corpus_of("corpus.txt")
    tokens = next(Path("cache").rglob("tokens"))
    tokens.write_bytes(bytes(tokens.stat().st_size))
    monkeypatch.setattr("shutil.rmtree", lambda *_, **__: None)
    with pytest.raises(MastercopyError, match="Choose another --cache-dir"):
        corpus_of("corpus.txt")


def test_what_a_killed_process_left_in_the_cache_is_removed():
    corpus_of("corpus.txt")
    entry = next(Path("cache").rglob("tokens")).parent
    leftover = entry.rename(entry.with_name(f".{entry.name}.partial-0123abcd"))
    corpus_of("corpus.txt")
    assert entry.is_dir()
    assert not leftover.exists()


@pytest.mark.parametrize("seed", [None, 3])
def test_a_split_gives_each_document_to_one_part(seed):
    whole = corpus_of("corpus.txt")
    parts = (whole.shuffled(seed) if seed else whole).split_by_documents([1000, 100, 1])
    assert list(map(len, parts)) == [72, 7, 1]
    joined = [text for part in parts for text in texts(part)]
    assert Counter(joined) == Counter(texts(whole))
    assert (joined == texts(whole)) == (seed is None)


def _in_memory(lengths):
    """Documents whose tokens count up through the corpus."""
    return Corpus([corpus_cache.TokenisedFile(np.arange(sum(lengths)), np.cumsum(lengths), "")])


@given(
    st.lists(st.integers(1, 9) | st.integers(500, 3000), min_size=1, max_size=40).filter(lambda each: sum(each) > 200),
    st.sampled_from([(1000, 1, 1), (8, 1, 1), (9, 0, 1), (1, 1, 0), (1, 0, 0)]),
)
def test_a_split_by_tokens_gives_each_token_to_one_part_and_holds_out_its_share(lengths, shares):
    whole = _in_memory(lengths)
    parts = whole.split_by_tokens(shares)
    streams = [part.stream(0, part.size, -1)[0] if part else np.array([], int) for part in parts]
    assert [token for token in np.concatenate(streams) if token >= 0] == list(range(sum(lengths)))
    for part, stream, share in zip(parts, streams, shares, strict=True):
        assert (part is None) == (share == 0)
        if part:
            assert np.flatnonzero(stream < 0).tolist() == (part.ends - 1).tolist()
            assert all(len(part.document(index)) for index in range(len(part)))
    for stream, share in zip(streams[1:], shares[1:], strict=True):
        wanted = whole.size * share / sum(shares)
        least = min(128, whole.size // 100) + 1
        assert 0.75 * wanted - least <= len(stream) <= 1.25 * wanted + 2 * least
        assert not share or len(stream) >= least - 1


def test_a_short_last_document_is_not_a_whole_held_out_part():
    assert [part.size for part in _in_memory([999] * 30 + [3]).split_by_tokens([1000, 1, 1])[1:]] == [129, 128]


def test_a_split_by_tokens_keeps_short_documents_whole_and_cuts_a_book():
    assert [len(part) for part in _in_memory([9] * 1000).split_by_tokens([98, 1, 1])] == [980, 10, 10]
    one, other = (_in_memory([50_000]).split_by_tokens([1000 - share, share, 0])[0] for share in (4, 8))
    assert (one.size, other.size) == (49_802, 49_602)
    assert one.fingerprint != other.fingerprint


def test_an_end_token_inside_a_document_does_not_end_it():
    Path("a.txt").write_text("ab<|endoftext|>cd<|endoftext|>e\n" * 3)  # 8 tokens each, with its end

    def longest(**options):
        sampler = CausalSampler(corpus_of("a.txt"), bytes_tokenizer(), 24, 1, one_document=True, **options)
        return max(len(sample.targets) for sample in sampler.window(0))

    assert (longest(), longest(at_every_end_token=True)) == (8, 3)


def test_only_its_owner_can_enter_the_cache(monkeypatch):
    Path("cache/corpora").mkdir(0o755, parents=True)  # as an earlier release made it
    corpus_of("corpus.txt")
    monkeypatch.setattr("os.getuid", lambda: 4321)
    corpus_of("corpus.txt")
    modes = {path.parents[1].name: path.parents[1].stat().st_mode & 0o777 for path in Path("cache").rglob("tokens")}
    assert modes == {"corpora": 0o700, "corpora-4321": 0o700}


def test_a_folder_of_the_users_own_corpora_is_not_taken_for_the_cache():
    Path("cache/corpora").mkdir(0o755, parents=True)
    Path("cache/corpora/de.txt").write_text("Hallo\n")
    corpus_of("cache/corpora/de.txt")
    assert (Path("cache/corpora").stat().st_mode & 0o777, len(list(Path("cache/corpora").iterdir()))) == (0o755, 1)


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_the_keyed_order_is_a_permutation(count, key):
    assert sorted(permuted_index(index, count, key) for index in range(count)) == list(range(count))


@pytest.mark.parametrize("one_document", [False, True])
def test_each_pass_predicts_every_token_once(one_document):
    Path("a.txt").write_text("abcdefg\nhi\njklmnopqrstu\n")  # 24 tokens with the ends
    sampler = CausalSampler(corpus_of("a.txt"), bytes_tokenizer(), 6, 1, one_document)
    laps = [[each for number in range(4 * lap, 4 * lap + 4) for each in sampler.window(number)] for lap in range(3)]
    for samples in laps:
        assert sorted(np.concatenate([s.targets for s in samples])) == [*range(97, 118), 256, 256, 256]
        assert not one_document or all(256 not in sample.tokens[1:] for sample in samples)
    assert len({str([s.tokens.tolist() for s in samples]) for samples in laps}) == 3


@pytest.mark.parametrize("one_document", [False, True])
def test_glm_text_is_framed_and_cut_at_sentences(one_document):
    tokenizer, rng = bytes_tokenizer(), np.random.default_rng(0)
    framed = DocumentSampler(corpus_of("corpus.txt"), tokenizer, 80, one_document, 0.0)
    drawn = [framed.draw(rng) for _ in range(200)]
    assert all(len(text) <= 80 and text[0] == tokenizer["ENC"] for text in drawn)
    assert (max((text == tokenizer["ENC"]).sum() for text in drawn) == 1) == one_document
    assert not one_document or {text[-1] for text in drawn} == {ord("."), tokenizer["eos"]}

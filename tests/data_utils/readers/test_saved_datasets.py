"""Folders of `datasets.save_to_disk`. The fixture is by datasets 5.2, with the cache files of a later `map`."""

import shutil
from pathlib import Path

import pytest

from data_utils.readers.finding import corpus_files, refuse_held_out, split_files
from data_utils.readers.records import ROW_SUFFIXES, read_rows
from data_utils.readers.saved_datasets import saved_files
from mastercopy import MastercopyError
from tasks.task import DEV, STEMS, TEST, TRAIN
from tests.data_utils.readers.test_awkward_files import INPUTS, documents
from tests.data_utils.test_corpus import corpus_of, texts
from tests.support.forms import write


@pytest.fixture
def saved():
    return Path(shutil.copytree(INPUTS / "saved-dataset-dict", "saved"))


def labelled(paths):
    rows = [row for path in paths for row in read_rows(path, "text")]
    return [(row.text("text"), row.label("label", ["neg", "pos"])) for row in rows]


def test_each_split_has_its_rows_and_class_names(saved):
    wanted = {
        TRAIN: [("a", 1), ("b", 0), ("c", 0), ("d", 1)],
        DEV: [("d", 1), ("b", 0)],
        TEST: [(text, None) for text in "abcd"],
    }
    for split, rows in wanted.items():
        assert labelled(saved_files(saved, STEMS[split])) == rows
        assert labelled(split_files(saved, STEMS[split], ROW_SUFFIXES)) == rows
    (saved / "dataset_dict.json").unlink()
    assert labelled(split_files(saved, STEMS[TRAIN], ROW_SUFFIXES)) == labelled([saved / "train"]) == wanted[TRAIN]


def test_cache_files_and_the_shards_of_an_earlier_save_are_not_data(saved):
    shutil.copy(saved / "validation/data-00000-of-00001.arrow", saved / "train")
    for name in ("saved/train", "saved/train/*", "saved/train/*.arrow", "saved/tr*"):
        assert texts(corpus_of(name)) == list("abcd")
    assert documents("saved/train") == list("abcd")


def test_splits_are_never_joined_unasked(saved):
    for read in (documents, corpus_files):
        with pytest.raises(MastercopyError, match=r"train, validation, test\. Name one, as in saved/test"):
            read("saved")
    for stem in ("hub/data/train-00000-of-00001-ab12", "hub/data/test-00000-of-00001-cd34", "own/test", "own/train_a"):
        write(stem, "parquet", [{"text": "a"}])
    with pytest.raises(MastercopyError, match=r"hub holds both hub/data/train.* and the held-out hub/data/test"):
        refuse_held_out(Path("hub"))
    refuse_held_out(Path("own"))
    assert len(corpus_files("hub/*")) == 2


def test_a_shard_that_is_cut_missing_or_elsewhere_is_refused(saved):
    shard = saved / "train/data-00001-of-00002.arrow"
    whole = shard.read_bytes()
    for end in range(4, len(whole), 4):
        shard.write_bytes(whole[:end])
        with pytest.raises(MastercopyError, match="not a whole Arrow file"):
            documents("saved/train")
    shard.unlink()
    with pytest.raises(MastercopyError, match=f"{shard.name} is listed, but is not there"):
        documents("saved/train")
    (saved / "train/state.json").write_text('{"_data_files": [{"filename": "../test/data-00000-of-00001.arrow"}]}')
    with pytest.raises(MastercopyError, match="outside its folder"):
        documents("saved/train")

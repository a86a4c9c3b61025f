"""Reading rows and texts from users' files, in every supported format, and the errors for broken files."""

import errno
import gzip
import os
import tempfile
from pathlib import Path

import pyarrow
import pytest
import pyzstd
from hypothesis import given
from hypothesis import strategies as st

from data_utils.readers import files
from data_utils.readers.records import read_rows, read_texts
from data_utils.readers.row import Row
from mastercopy import MastercopyError
from mastercopy.errors import printable
from tests.support.forms import FORMS, TEXT_FORMS, write

AWKWARD = st.sampled_from(["a\u2028b\x85c", '"so" she said', 'a, "b"; c\td', "two\nlines", "=1+1", "\u00e9\U0001f600"])
# A table cannot tell CR from CRLF, and no text file holds NUL.
TEXTS = st.lists(
    AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), min_size=1, max_size=4
)


def read(name):
    return [row.text("text") for row in read_rows(Path(name), "text")]


@pytest.mark.parametrize("form", FORMS)
@given(TEXTS)
def test_the_same_rows_read_the_same(form, texts):
    with tempfile.TemporaryDirectory() as folder:
        assert read(write(Path(folder, "rows"), form, [{"idx": i, "text": t} for i, t in enumerate(texts)])) == texts


@pytest.mark.parametrize("form", TEXT_FORMS)
@given(st.lists(AWKWARD.filter(lambda text: "\n" not in text), min_size=1))
def test_the_same_lines_read_the_same(form, lines):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lines.txt")
        path.write_bytes(TEXT_FORMS[form]("".join(f"The {line}\n" for line in lines)))
        assert [text for _, text in read_texts(path, "text")] == [f"The {line}" for line in lines]


def test_a_space_after_each_comma_is_no_part_of_the_text():
    Path("rows.csv").write_text('idx, text\n0, one\n1, "two, three"\n')
    assert read("rows.csv") == ["one", "two, three"]


@pytest.mark.parametrize("content", ["Text,\nid,text\n1, a\n", "Text\nid,text\n1, a\n", 'text,"notes, misc"\n a,b\n'])
def test_unusual_titles_and_headers(content):
    Path("rows.csv").write_text(content)
    assert read("rows.csv") == [" a"]


@pytest.mark.parametrize("content", ['{"body": "a"}', '[\n{\n"body": "a"}]'])
def test_json_under_another_name_is_not_taken_for_prose(content):
    Path("corpus.txt").write_text(content)
    assert [text for _, text in read_texts(Path("corpus.txt"), "body")] == ["a"]
    with pytest.raises(MastercopyError, match="'text' is missing"):
        list(read_texts(Path("corpus.txt"), "text"))


def test_a_pipe_is_refused():
    os.mkfifo("pipe")
    with pytest.raises(MastercopyError, match="pipe is a pipe"):
        read_texts(Path("pipe"), "text")


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks():
    Path("rows.tsv").write_text('idx\ttext\n0\t"No," she said\n1\t"Open\n2\tshut"\n')
    assert read("rows.tsv") == ['"No," she said', '"Open', 'shut"']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", b"idx,text\n0,a\n1\n", "line 3: 1 cells under a header of 2. It may be cut off"),
        ("rows.csv", b"idx,text\n0,a, b\n", "line 2: 3 cells under a header of 2. Quote"),
        ("rows.csv", b'idx,text\n0,a\n1,"b\nc', "line 3: a quoted cell is cut off"),
        ("rows.csv", b"idx,text\n0,a\ntext,idx\nb,1\n", "line 3: a second header"),
        ("rows.tsv", b'text\n"One\ntwo"\n', "line 2: this may begin one quoted text"),
        ("rows.csv", b"0,a\n", "no header names the column 'text'"),
        ("rows.csv", b"text,Text ,text\na,b,c\n", "line 2: the field 'text' is there twice"),
        ("rows.csv", b"PK\x03\x04\x14\0...", "Excel workbook"),
        ("rows.parquet", b"PAR1\x15....", "not a whole Parquet file"),
        ("rows.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("rows.jsonl", b'{"text": "a", "text": "b"}', "line 1: the field 'text' is there twice"),
        ("rows.jsonl", b'{"text": "%s"}' % (b"a" * 200), "line 1: over 200 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_tables_and_ambiguous_rows_are_refused(name, content, message, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 200)
    Path(name).write_bytes(content)
    with pytest.raises(MastercopyError, match=f"{name}.*{message}"):
        read(name)


def test_a_files_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\r\u00e9\n") == "a\\u001b[2J\\u000d\u00e9\\u000a"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b', "line 3, column 10: not valid JSON"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: bytes that are not UTF-8"),
        (b'[{"text": "a"},\n{"txt": "b"}]', "row 2: the field 'text' is missing"),
        (b'[{"text": "a"},', "not valid JSON"),
        (b'{"text": NaN}', "must be text, not nan"),
        (b'{"text": ["a"]}', "must be text"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b"[" * 100_000, "nested too deeply"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>\n", "web page"),
        (gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused_with_the_place(content, message):
    Path("rows.jsonl").write_bytes(content)
    with pytest.raises(MastercopyError, match=rf"rows\.jsonl.*{message}"):
        read("rows.jsonl")


@pytest.mark.parametrize(
    ("form", "reader", "error"),
    [
        ("plain", "data_utils.readers.json_files._check_nesting", MemoryError()),
        ("array", "data_utils.readers.json_files._Stream._read_more", MemoryError()),
        ("csv", "io.TextIOWrapper", MemoryError()),
        ("tsv", "csv.reader", MemoryError()),
        ("gzip", "gzip.GzipFile", OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))),
        ("zstandard", "pyzstd.open", pyzstd.ZstdError("Allocation error : not enough memory")),
        ("parquet", "pyarrow.parquet.ParquetFile", pyarrow.ArrowMemoryError("realloc of size 4294967296 failed")),
        ("parquet", "pyarrow.parquet.ParquetFile", OSError("Couldn't deserialize thrift: std::bad_alloc")),
        ("arrow", "pyarrow.ipc.open_stream", pyarrow.ArrowMemoryError("malloc of size 4294967296 failed")),
        ("workbook", "openpyxl.load_workbook", MemoryError()),
    ],
)
def test_running_out_of_memory_is_not_called_damage(form, reader, error, monkeypatch):
    def fail(*_, **__):
        raise error

    path = write("rows", form, [{"text": "a"}])
    with monkeypatch.context() as patch:
        patch.setattr(reader, fail)
        with pytest.raises(MastercopyError, match=f"memory ran out while {path} was read"):
            read(path)


def test_labels_may_be_spelt_in_several_ways():
    for value in (True, " True", 1, "1", 1.0):
        assert Row.of({"label": value}, "").choice("label", ("false", "true")) == 1
    with pytest.raises(MastercopyError, match="here: the label 'yes' is not one of false, true"):
        Row.of({"label": "yes"}, "here").choice("label", ("false", "true"))

import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_utils.records import Row, read_rows
from mastercopy import MastercopyError


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMS = {
    "plain": lambda rows: as_lines(rows).encode(),
    "byte-order mark": lambda rows: as_lines(rows).encode("utf-8-sig"),
    "utf-16": lambda rows: as_lines(rows).encode("utf-16"),
    "utf-16 without a mark": lambda rows: as_lines(rows).encode("utf-16-be"),
    "crlf and blank lines": lambda rows: ("\n" + as_lines(rows)).replace("\n", "\r\n \r\n").encode(),
    "no final newline": lambda rows: as_lines(rows).encode()[:-1],
    "gzip": lambda rows: gzip.compress(as_lines(rows).encode()),
    "array": lambda rows: json.dumps(rows, indent=2).encode(),
    "other spelling of names": lambda rows: as_lines([{"more": 1, " TEXT ": row["text"]} for row in rows]).encode(),
}


@pytest.mark.parametrize("form", FORMS)
@given(st.lists(st.text() | st.just("a\u2028b\x85c"), min_size=1, max_size=4))
def test_the_same_content_reads_the_same(form, texts):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_bytes(FORMS[form]([{"text": text} for text in texts]))
        assert [row.text("text") for row in read_rows(path)] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b', "line 3, column 10: not valid JSON"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: bytes that are not UTF-8"),
        (b'[{"text": "a"},\n{"txt": "b"}]', "line 2: the field 'text' is missing"),
        (b'[{"text": "a"},', "not valid JSON"),
        (b'{"text": 3}', "must be text, not 3"),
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
        [row.text("text") for row in read_rows(Path("rows.jsonl"))]


def test_labels_may_be_spelt_in_several_ways():
    assert {Row({"label": value}, "").choice("label", ("false", "true")) for value in (True, " True", 1, "1", 1.0)} == {
        1
    }
    with pytest.raises(MastercopyError, match="here: the label 'yes' is not one of false, true"):
        Row({"label": "yes"}, "here").choice("label", ("false", "true"))

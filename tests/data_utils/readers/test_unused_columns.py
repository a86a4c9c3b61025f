"""A column that no task reads cannot spoil a file, and `predict`'s writers copy it."""

import errno
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_utils.readers.records import read_rows
from data_utils.readers.row_writing import writer_for
from mastercopy import MastercopyError

TIME = 1700000000123456789
SPELT = "2023-11-14 22:13:20.123456789"
COLUMNS = {
    "struct": (pa.array([{"at": TIME}], pa.struct([("at", pa.timestamp("ns"))])), {"at": SPELT}),
    "list": (pa.array([[TIME, None]], pa.large_list(pa.timestamp("ns"))), [SPELT, None]),
    "map": (pa.array([[("k", TIME)]], pa.map_(pa.string(), pa.timestamp("ns"))), [{"key": "k", "value": SPELT}]),
    "dictionary": (pa.array([TIME], pa.timestamp("ns")).dictionary_encode(), SPELT),
    "year 10183": (pa.array([3_000_000], pa.date32()), "10183-09-21"),
    "infinity": (pa.array([2**63 - 1], pa.timestamp("us")), None),
    "long duration": (pa.array([2**62], pa.duration("s")), str(2**62)),
    "unknown zone": (pa.array([0], pa.timestamp("ms", "Mars/Olympus")), None),
    "binary": (pa.array([b"\0\xff"]), "AP8="),
    "repeated field": (pa.StructArray.from_arrays([[1], [2]], ["a", "a"]), None),
}


def copied(name, output):
    rows = list(read_rows(Path(name), "text"))
    assert [row.text("text") for row in rows] == ["a"]
    writer = writer_for(output)
    writer.survey(rows)
    with open(output, "wb") as file:
        writer.begin(file, {"prediction": ""})
        writer.write(rows, [{"prediction": "p"}])
        writer.end()
    return json.loads(Path(output).read_text()) if output.endswith(".jsonl") else next(read_rows(Path(output), "text"))


def save(table, name):
    if name.endswith(".parquet"):
        pq.write_table(table, name)
    else:
        with pa.ipc.new_file(name, table.schema) as writer:
            writer.write_table(table)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_value_that_python_cannot_hold(kind, name):
    column, spelt = COLUMNS[kind]
    save(pa.table({"text": ["a"], "extra": column}), name)
    extra = copied(name, "out.jsonl")["extra"]
    assert extra == spelt if spelt else extra
    assert copied(name, "out.csv").get("extra")
    assert copied(name, "out.parquet").get("extra") == next(read_rows(Path(name), "text")).get("extra")


def test_bytes_that_are_not_text_are_refused_only_where_they_are_read():
    save(pa.table({"text": ["a"], "extra": pa.array([b"caf\xe9"]).view(pa.string())}), "a.parquet")
    assert copied("a.parquet", "out.jsonl")["extra"] == "caf\\xe9"
    with pytest.raises(MastercopyError, match="row 1: the field 'extra' holds bytes that are not UTF-8"):
        next(read_rows(Path("a.parquet"), "extra")).text("extra")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.arrow"])
def test_a_name_that_comes_twice(name):
    Path("a.csv").write_text("text,note,note,note_2\na,x,y,z\n")
    Path("a.jsonl").write_text('{"text": "a", "note": "x", "note": "y", "note_2": "z"}')
    for each in ("a.parquet", "a.arrow"):
        save(pa.table([[cell] for cell in "axyz"], ["text", "note", "note", "note_2"]), each)
    wanted = {"text": "a", "note": "x", "note_3": "y", "note_2": "z", "prediction": "p"}
    assert copied(name, "out.jsonl") == dict(copied(name, "out.parquet").cells) == wanted
    assert [value for _, value in copied(name, "out.csv").cells] == list("axyzp")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_full_disk_is_not_blamed_on_the_rows(output):
    Path("a.jsonl").write_text(json.dumps({"text": "a", "extra": str(list(range(9999)))}))
    Path(output).symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space") as raised:
        copied("a.jsonl", output)
    assert raised.value.errno == errno.ENOSPC

"""The ways in which people save the same content."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow.parquet
import xlsxwriter

TEXT_FORMS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "crlf and blank lines": lambda text: f"\n{text}".replace("\n", "\r\n \r\n").encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstandard": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


def _lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _respelt(value):
    if isinstance(value, dict):
        return {"more": 1} | {f" {name.upper()} ": _respelt(each) for name, each in reversed(value.items())}
    return list(map(_respelt, value)) if isinstance(value, list) else value


def _table(rows, delimiter=",", title="", nested=json.dumps):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({k: nested(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows)
    return title + text.getvalue()


def _parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


def _arrow(rows):
    data = io.BytesIO()
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(data, table.schema) as writer:
        writer.write_table(table)
    return data.getvalue()


def _workbook(rows):
    data = io.BytesIO()
    with xlsxwriter.Workbook(data, {"in_memory": True, "strings_to_formulas": False, "strings_to_urls": False}) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "Export")
        for number, cells in enumerate([rows[0], *(row.values() for row in rows)], 2):
            sheet.write_row(number, 1, [json.dumps(each) if isinstance(each, list | dict) else each for each in cells])
    return data.getvalue()


FORMS = {name: (".jsonl", lambda rows, save=save: save(_lines(rows))) for name, save in TEXT_FORMS.items()} | {
    "gzip by name": (".jsonl.gz", lambda rows: gzip.compress(_lines(rows).encode())),
    "array": (".json", lambda rows: json.dumps(rows, indent=2).encode()),
    "other names and order": (".jsonl", lambda rows: _lines(_respelt(rows)).encode()),
    "csv": (".csv", lambda rows: _table(rows).encode()),
    "csv from pandas": (".csv", lambda rows: _table(rows, nested=repr).encode()),
    "semicolons under a title": (".csv", lambda rows: _table(rows, ";", "Export;;\r\n;;\r\n").encode("utf-8-sig")),
    "tsv": (".tsv", lambda rows: _table(rows, "\t").encode("utf-16")),
    "parquet": (".parquet", _parquet),
    "arrow": (".arrow", _arrow),
    "workbook": (".xlsx", _workbook),
}


def write(stem, form, rows):
    suffix, encode = FORMS[form]
    path = Path(f"{stem}{suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(rows))
    return path

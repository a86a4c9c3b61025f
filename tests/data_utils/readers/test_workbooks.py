"""Excel workbooks, as people and programs save them."""

import datetime
import os
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter

from data_utils.readers import workbooks
from data_utils.readers.finding import corpus_files, split_files
from data_utils.readers.records import ROW_SUFFIXES, read_rows
from mastercopy import MastercopyError
from tests.data_utils.readers.test_awkward_files import documents
from tests.support.forms import write


def save(name="a.xlsx", hidden=(), **sheets):
    with xlsxwriter.Workbook(name) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    if isinstance(cell, tuple) and isinstance(cell[0], str):
                        sheet.write_formula(number, column, cell[0], None, cell[1])
                    elif isinstance(cell, tuple):
                        sheet.write(number, column, cell[0], book.add_format({"num_format": cell[1]}))
                    else:
                        sheet.write(number, column, cell)
            if title in hidden:
                sheet.hide()
    return Path(name)


def test_cells_become_text_under_a_title_and_among_empty_rows():
    cells = [
        (1984, "1984"),
        (0.25, "0.25"),
        (0.00001, "0.00001"),
        (20240101123456000, "20240101123456000"),
        (True, "TRUE"),
        ((7, "000"), "007"),
        ((250, "0.0"), "250.0"),
        ((0.25, "0.0"), "0.25"),
        ((datetime.date(1984, 4, 4), "d/m/yy"), "1984-04-04"),
        ((datetime.datetime(1984, 4, 4, 13, 30), "d/m/yy h:mm"), "1984-04-04 13:30:00"),
        (("=A1", "computed"), "computed"),
        (("=1-1", 0), "0"),
        (" two\r\nlines ", " two\nlines "),
    ]
    header = [None, "id", "Text "]
    rows = [["Text"], [], header, [], *([None, 1, cell] for cell, _ in cells), [" "], header]
    assert documents(save(Data=rows)) == [text for _, text in cells]


def test_the_one_visible_sheet_with_the_header_is_read():
    assert documents(save(Notes=[["Read me"]], Old=[["text"], ["x"]], New=[["text"], ["a"]], hidden=["Old"])) == ["a"]
    with pytest.raises(MastercopyError, match="the sheets 'Old', 'New' each have the column 'text'"):
        documents(save(Old=[["text"], ["x"]], New=[["text"], ["a"]]))
    with pytest.raises(MastercopyError, match=r"Data.*no header names the column 'text'"):
        documents(save(Data=[["body"], ["a"]]))


@pytest.mark.parametrize(
    ("cell", "message"),
    [(("=1/0", "#DIV/0!"), "the error #DIV/0!"), ((1e12, "d/m/yy"), "the error"), ("=) great", "never computed")],
)
def test_a_cell_without_a_value_is_refused_only_where_it_is_read(cell, message):
    assert documents(save(Data=[["text", "note"], ["a", cell]])) == ["a"]
    with pytest.raises(MastercopyError, match=rf"a\.xlsx, sheet 'Data', row 2: the field 'text' holds .*{message}"):
        documents(save(Data=[["text"], [cell]]))


def test_a_formula_without_a_result_is_not_an_empty_row():
    book = openpyxl.Workbook()
    for cell in ("text", "a", "=A2"):
        book.active.append([cell])
    book.save("a.xlsx")
    with pytest.raises(MastercopyError, match=r"row 3: .* never computed"):
        documents("a.xlsx")


def test_a_number_is_refused_if_it_may_be_two_labels():
    first, second = read_rows(save(Data=[["label"], ["01"], [1]]), "label")
    assert (first.choice("label", ["1", "01"]), second.choice("label", ["0", "1"])) == (1, 1)
    with pytest.raises(MastercopyError, match="may be 1 or 01"):
        second.choice("label", ["1", "01"])


def test_a_formatted_number_is_the_label_that_it_shows_or_else_the_one_that_it_equals():
    (row,) = read_rows(save(Data=[["label"], [(0.5, "0.00")]]), "label")
    assert (row.choice("label", ["0.5", "0.50"]), row.choice("label", ["1", "0.5"])) == (1, 1)


def test_lock_files_are_skipped_and_an_export_is_preferred():
    path = write("data/train", "workbook", [{"text": "a"}])
    Path("data/~$train.xlsx").write_bytes(b"\x05owner\0")
    assert corpus_files("data") == corpus_files("data/*") == split_files(path.parent, ["train"], ROW_SUFFIXES) == [path]
    export = write("data/train", "csv", [{"text": "a"}])
    assert split_files(path.parent, ["train"], ROW_SUFFIXES) == [export]
    os.utime(export, (0, 0))
    with pytest.raises(MastercopyError, match=r"train\.xlsx is newer than"):
        split_files(path.parent, ["train"], ROW_SUFFIXES)


def test_other_kinds_and_broken_workbooks_are_refused(monkeypatch):
    whole = save(Data=[["text"], ["a"]]).read_bytes()
    for name, content, message in [
        ("b.xls", b"\xd0\xcf\x11\xe0", r"Save it as \.xlsx"),
        ("b.ods", whole, r"Save it as \.xlsx"),
        ("b.xlsx", whole[:-99], r"not a whole \.xlsx workbook"),
        ("b.xlsx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        with pytest.raises(MastercopyError, match=f"{name}.*{message}"):
            documents(name, content)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 999)
    with pytest.raises(MastercopyError, match="unpacks to over 999 bytes"):
        documents("a.xlsx")

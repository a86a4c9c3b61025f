"""A table as people save it gives the same rows, or an error that names the cause."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from tasks.table.holding_out import held_out, key_of, quantile_strata
from tests.support import forms
from tests.support.programs import write_lines
from tests.support.reviews import write_csv
from tests.support.tables import LABEL_KEYS, loaded, refusal, seen_by_the_model, tickets

ROWS = tickets(40)


def flags_for(task, path):
    return f"--task {task} --train-data {path} --text-key message note --label-key {LABEL_KEYS[task]}"


def both_splits(flags):
    task = loaded(flags)
    return seen_by_the_model(task), sorted(seen_by_the_model(task, "dev")), task.targets.mean, task.targets.scale


@pytest.mark.parametrize("task", LABEL_KEYS)
def test_every_form_and_order_of_a_table_gives_the_same_rows(task):
    wanted = both_splits(flags_for(task, forms.write("clean", "csv", ROWS)))
    assert (len(wanted[0]), len(wanted[1])) == (36, 4) or task == "multilabel"
    for number, form in enumerate(forms.FORMS):
        path = forms.write(str(number), form, random.Random(number).sample(ROWS, len(ROWS)))
        assert both_splits(flags_for(task, path)) == wanted, form


@pytest.mark.parametrize("form", ["csv", "spaced", "tsv", "semicolons", "workbook", "with its header"])
def test_columns_name_those_of_a_table_without_a_header(form):
    rows = [[row["message"], row["note"], row["price"]] for row in ROWS]
    path = {"tsv": "bare.tsv", "workbook": "bare.xlsx"}.get(form, "bare.csv")
    if form == "workbook":
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    else:
        separator = {"tsv": "\t", "semicolons": ";", "spaced": ", "}.get(form, ",")
        rows = [["Message", "NOTE", "price"]] * (form == "with its header") + rows
        text = "".join(separator.join(map(str, row)) + "\n" for row in rows)
        Path(path).write_text(text.replace(".", ",") if form == "semicolons" else text)
    wanted = both_splits(flags_for("regress", forms.write("clean", "csv", ROWS)))
    for names in ("message note price", "message,note,price"):
        assert both_splits(f"{flags_for('regress', path)} --columns {names}") == wanted
    cause = "separated by ',' or by ';'" if form == "semicolons" else "--columns names 2"
    assert form == "with its header" or cause in refusal(
        f"{flags_for('regress', path)} --text-key message --columns message price"
    )
    if form != "with its header":
        assert "If the file has no header, name all its columns with --columns" in refusal(flags_for("regress", path))


def test_label_sets_may_be_lists_separated_names_or_columns():
    wanted = both_splits(flags_for("multilabel", forms.write("clean", "csv", ROWS)))
    for separator in ("; ", ",", " | "):
        write_csv("joined.csv", [row | {"tags": separator.join(row["tags"]) or "[]"} for row in ROWS])
        assert both_splits(flags_for("multilabel", "joined.csv")) == wanted
    for kind in (tuple, set):
        write_csv("python.csv", [row | {"tags": repr(kind(row["tags"]))} for row in ROWS])
        assert both_splits(flags_for("multilabel", "python.csv")) == wanted
    names = ["water", "boat", "=stone"]
    for no, yes in ((0, 1), ("FALSE", "TRUE"), ("0.0", "1.0"), ("no", "Yes")):
        write_csv("marked.csv", [row | {name: yes if name in row["tags"] else no for name in names} for row in ROWS])
        assert both_splits(f"{flags_for('multilabel', 'marked.csv')} --label-key {' '.join(names)}") == wanted
    write_csv("test.csv", [ROWS[0] | {"water": 1, "boats": 1, "=stone": 0}])
    flags = f"{flags_for('multilabel', 'marked.csv')} --label-key {' '.join(names)} --test-data test.csv"
    assert "test.csv: there is no column 'boat'" in refusal(flags, ["test"])


@pytest.mark.parametrize("missing", ["", " ", None, float("nan"), "NULL"])
@pytest.mark.parametrize("task", LABEL_KEYS)
def test_rows_without_a_label_or_a_text_are_counted_and_left_out(task, missing, capsys):
    wanted = both_splits(flags_for(task, forms.write("clean", "csv", ROWS)))
    unlabelled = [row | {LABEL_KEYS[task]: missing} for row in tickets(2, seed=1)] + [{"message": "a", "note": "b"}]
    write_lines("rows.jsonl", [*ROWS, *unlabelled, {"note": " ", "queue": "lost", "tags": [], "price": 1}])
    assert both_splits(flags_for(task, "rows.jsonl")) == wanted
    printed = capsys.readouterr().out
    assert "3 row(s) have no label, and are left out. The first is rows.jsonl, line 41." in printed
    assert "1 row(s) have no text, and are left out. The first is rows.jsonl, line 44." in printed


def test_labels_are_text_in_a_natural_order_and_a_files_own_class_names_are_used():
    write_lines("rows.jsonl", [row | {"queue": [10, "2", "b", "A", -1][n % 5]} for n, row in enumerate(ROWS)])
    assert loaded(flags_for("classify", "rows.jsonl")).targets.labels == ["-1", "2", "10", "A", "b"]
    names = {"names": ["no", "yes"]}
    metadata = {"huggingface": json.dumps({"info": {"features": {"queue": names, "tags": {"feature": names}}}})}
    rows = [row | {"queue": n % 3 - 1, "tags": [[0], [0, 1], []][n % 3]} for n, row in enumerate(ROWS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), "rows.parquet")
    for task in ("classify", "multilabel"):
        assert loaded(flags_for(task, "rows.parquet")).targets.labels == ["no", "yes"]


def changed(**cells):
    return [*ROWS[:-1], ROWS[-1] | cells]


def with_column(key, values):
    return [row | {key: values(number)} for number, row in enumerate(ROWS)]


ALL_COLUMNS = "The columns are 'id', 'message', 'note', 'queue', 'tags', 'price'"
REFUSED = [
    ("classify", ROWS, "--label-key kind", ["no column 'kind'", ALL_COLUMNS, "--label-key"]),
    ("classify", ROWS, "--text-key body", ["no column 'body'", ALL_COLUMNS, "--text-key"]),
    ("classify", ROWS, "--text-key body --label-key kind", ["no column 'body'", ALL_COLUMNS]),
    ("classify", ROWS, "--text-key message,note", ["with spaces between"]),
    ("classify", ROWS, "--text-key message Queue", ["'queue' twice"]),
    ("classify", ROWS, "--text-key id message note", ["--text-key takes one column, or two"]),
    ("classify", ROWS, "--label-key queue price", ["takes one --label-key"]),
    ("classify", changed(queue="Water"), "", ["'water' (rows.", "'Water' (rows.", "case, spaces"]),
    ("classify", changed(queue="dark "), "", ["'dark' (", "'dark ' (", "case, spaces"]),
    ("classify", with_column("queue", lambda n: ["a b", "a\u00a0 b", "c"][n % 3]), "", ["case, spaces"]),
    ("classify", with_column("queue", lambda n: ["1", "2", "1.0"][n % 3]), "", ["'1' (", "'1.0' ("]),
    ("classify", ROWS, "--label-key id", ["'id' looks like an id", "40 different values in 40 rows", "'T-0'"]),
    ("classify", ROWS, "--label-key price", ["'price' looks like an id", "--task regress"]),
    ("classify", ROWS, "--text-key id", ["'id' looks like an id", "--text-key"]),
    ("classify", with_column("queue", lambda _: "one"), "", ["the only label in 'queue' is 'one'"]),
    ("classify", with_column("queue", lambda _: ""), "", ["no row of rows.", "--label-key"]),
    ("classify", ROWS[:2], "", ["too few distinct texts", "--no-validation"]),
    ("multilabel", changed(tags=["Boat"]), "", ["'boat' (", "'Boat' ("]),
    ("multilabel", changed(tags=[0, 1, 0]), "", ["a 0 or 1 for each label"]),
    ("multilabel", changed(tags="1,0,0"), "", ["a 0 or 1 for each label"]),
    ("multilabel", changed(tags=[1, 1]), "", ["a 0 or 1 for each label"]),
    ("multilabel", changed(tags="[a, b]"), "", ["which is no list"]),
    ("multilabel", changed(tags="{a,b}"), "", ["which is no list"]),
    ("classify", ROWS, "--label-key tags", ["holds a list", "--task multilabel"]),
    ("regress", with_column("price", lambda n: ["950", "1.200", "12.500"][n % 3]), "", ["holds 1.200", "thousands"]),
    ("multilabel", with_column("tags", lambda n: ["a, b; c", "c"][n % 2]), "", ["',' (", "';' ("]),
    ("multilabel", with_column("tags", lambda n: [n % 2, 1 - n % 2]), "", ["every row has all of"]),
    ("multilabel", ROWS, "--label-key queue price", ["must hold 0 or 1"]),
    ("classify", changed(queue="dark."), "", ["'dark.' (", "a full stop"]),
    ("regress", changed(price=sum(row["price"] for row in ROWS[:-1])), "", ["Remove the row of totals"]),
    ("regress", changed(price="$5"), "", ["'$5', which is not a number"]),
    ("regress", changed(price="1e999"), "", ["not a number"]),
    ("regress", changed(price="1,234"), "", ["holds 1,234", "decimals or thousands"]),
    ("regress", with_column("price", lambda n: f"{n + 1},000"), "", ["decimals or thousands"]),
    ("regress", with_column("price", lambda n: 1000 + n), "", ["'price' looks like an id"]),
    ("regress", with_column("id", lambda n: n * n), "--label-key id", ["'id' looks like an id"]),
    ("regress", with_column("price", lambda _: 3), "", ["every number in 'price' is 3"]),
]


@pytest.mark.parametrize("form", ["semicolons under a title", "workbook", "array"])
def test_what_cannot_be_trained_on_is_refused_with_its_cause(form):
    for task, rows, more, words in REFUSED:
        message = refusal(f"{flags_for(task, forms.write('rows', form, rows))} {more}")
        assert [word for word in words if word not in message] == [], message


def test_without_keys_the_columns_text_and_label_are_read_or_all_are_listed():
    write_csv("rows.csv", ROWS)
    assert f"no column 'text'. {ALL_COLUMNS}" in refusal("--task classify --train-data rows.csv")
    write_csv("rows.csv", [{"Text": row["message"], "Label": row["queue"]} for row in ROWS])
    assert loaded("--task classify --train-data rows.csv").num_classes == 3


def test_a_header_is_not_trained_on_under_other_names():
    write_csv("rows.csv", [{"message": row["message"], "queue": row["queue"]} for row in ROWS])
    assert "line 1 looks like a header" in refusal("--task classify --train-data rows.csv --columns text label")


def test_a_few_model_names_are_text_and_no_ids():
    write_csv("rows.csv", with_column("note", lambda n: ["iPhone 15", "PS5"][n % 2]))
    assert refusal(flags_for("classify", "rows.csv")) == "accepted"


def test_other_files_are_read_by_the_training_tables_labels(capsys):
    write_csv("rows.csv", ROWS)
    flags = f"{flags_for('classify', 'rows.csv')} --valid-data valid.csv --test-data test.csv"
    write_csv("valid.csv", [ROWS[1] | {"queue": "DARK"}, ROWS[0] | {"note": "new"}])
    write_csv("test.csv", [{"message": "a", "note": ""}])
    task = loaded(flags, ("train", "dev", "test"))
    assert [target for _, target in seen_by_the_model(task, "dev")] == [[1], [2]]
    assert (len(task.splits["train"].rows), task.is_labelled("test")) == (40, False)
    write_csv("valid.csv", [ROWS[0] | {"queue": "fire"}])
    assert "valid.csv, line 2: the label 'fire' is not one of =stone, dark, water" in refusal(flags)


@pytest.mark.parametrize("seed", range(30))
def test_the_held_out_share_is_stratified_keeps_equal_texts_together_and_ignores_the_order(seed):
    rng = np.random.default_rng(seed)
    texts = rng.integers(10 + 30 * seed, size=20 + 40 * seed)
    strata = np.minimum(texts % 17, 5) if seed % 2 else quantile_strata(np.sin(texts))
    keys = np.array([key_of([f"Text  {text}" if rng.random() < 0.5 else f"text {text} "]) for text in texts], np.uint64)
    marked = held_out(keys, strata)
    assert set(texts[marked]).isdisjoint(texts[~marked])
    held, whole = (
        Counter(stratum for stratum, _ in set(zip(strata[own], texts[own], strict=True))) for own in (marked, ...)
    )
    for stratum, count in whole.items():
        assert held[stratum] == 0 if count == 1 else 0 < held[stratum] < count
        assert abs(held[stratum] - count / 10) < 1
    order = rng.permutation(len(texts))
    assert (held_out(keys[order], strata[order]) == marked[order]).all()


def test_a_rare_labels_only_text_is_trained_on_even_if_a_common_label_has_it_too():
    keys, strata = np.array([0, 0, 1, 2], np.uint64), np.array([0, 1, 0, 0])
    assert held_out(keys, strata).tolist() == [False, False, True, False]

"""Labels are text, and a file's own class names win over its class numbers."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from arguments import Settings
from data_utils.readers.records import read_rows
from data_utils.readers.row import Row
from data_utils.readers.row_writing import writer_for
from mastercopy import MastercopyError
from tasks.choices.task_file import TaskFile
from tasks.export.remote_rows import question_of
from tests.support.forms import FORMS, write


def labels_of(path, labels):
    words = {label: f"w{number}" for number, label in enumerate(labels)}
    task = TaskFile(Path("task.json"), Settings(), {"pattern": "{text} [MASK]", "labels": words})
    assert [word.strip() for word in task.label_words()] == [words[label] for label in task.labels]
    examples = task.examples(read_rows(Path(path), "text"), training=False)
    return [None if each.label is None else task.prediction(each, each.label) for each in examples]


def from_json(values, labels):
    Path("a.jsonl").write_text("".join(f'{{"text": "a", "label": {value}}}\n' for value in values))
    return labels_of("a.jsonl", labels)


def with_classes(numbers, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": ["a"] * len(numbers), "label": numbers}, metadata=metadata), "a.parquet")
    return Path("a.parquet")


@pytest.mark.parametrize("form", FORMS)
def test_distinct_labels_are_never_merged(form):
    labels = ["250", "250.0", "01", "1", "+1", "-1", "true", "True", "0", "false", "1.1", "1.10", "us", "US"]
    assert labels_of(write("a", form, [{"text": "a", "label": label} for label in labels]), labels) == labels


def test_a_json_number_is_its_spelling():
    labels = ["250", "250.0", "1.1", "1.10", "true", "1"]
    assert from_json(labels, labels) == labels


def test_another_spelling_serves_if_it_can_be_only_one_label():
    assert from_json(["1.0", '"1.0"', "true", '" POS"', "-1", "2"], ["1", "pos", "02"]) == [*"111", "pos", None, "02"]
    assert from_json(["-1.0", "1.0"], ["-1", "1"]) == ["-1", "1"]
    for value, labels in (("1.0", ["1", "01"]), ('"Us"', ["us", "US"]), ('"01"', ["1", "2"]), ("1.10", ["1.1", "2"])):
        with pytest.raises(MastercopyError, match=r"line 1: the label .* (may be|is not one of)"):
            from_json([value], labels)
    path = write("a", "parquet", [{"text": "a", "label": 250.0}])
    assert labels_of(path, ["250", "251"]) == ["250"]
    with pytest.raises(MastercopyError, match=r"may be 250 or 250\.0"):
        labels_of(path, ["250", "250.0"])


def test_class_names_win_over_class_numbers():
    for names in (["1", "0"], ["1", "2"], ["1", "01"], ["1.0", "-1"], ["us", "US"]):
        assert labels_of(with_classes([0, 1, -1], names), names) == [*names, None]
    for number, names in ((0, ["neg", "pos"]), (1, ["1", "2"]), (1, ["0"])):
        with pytest.raises(MastercopyError, match=f"row 1: the label is class {number} of the file's own {names[0]}"):
            labels_of(with_classes([number], names), ["0", "1"])


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("out.csv", b"text,label\na,1\na,-1\n"),
        ("out.jsonl", b'{"text": "a", "label": "1"}\n{"text": "a", "label": -1}\n'),
    ],
)
def test_a_class_is_written_back_by_its_name(name, wanted):
    rows = list(read_rows(with_classes([0, -1], ["1", "0"]), "text"))
    writer, file = writer_for(name), io.BytesIO()
    writer.survey(rows)
    writer.begin(file, {})
    writer.write(rows, [{}, {}])
    assert file.getvalue() == wanted


def test_an_idx_that_cannot_be_read_does_not_spoil_ones_own_task():
    Path("a.csv").write_text("idx,text,label,idx\n1,a,no,2\n")
    assert labels_of("a.csv", ["yes", "no"]) == ["no"]


def test_class_names_in_the_built_in_tasks():
    def first(names):
        return next(read_rows(with_classes([0], names), "text"))

    assert first(["choice1", "choice2"]).label("label", (0, 1)) == 0
    assert first(["True", "False"]).label("label", (0, 1)) == 1
    assert first(["sport", "news"]).text("label") == "sport"
    with pytest.raises(MastercopyError, match="the file's own no, yes"):
        first(["no", "yes"]).label("label", ("entailment", "not_entailment"), numbered=True)


@pytest.mark.parametrize("column", ["text", "Text", "TEXT"])
def test_the_exported_pipeline_reads_the_field_that_predict_does(column):
    row = {"text": "a", "Text": "b"} if column != "TEXT" else {"Text": "b"}
    task = {"columns": [["field0", column]], "folds_quotes": False}
    assert question_of(row, task).fields == {"field0": Row.of(row, "").text(column)}

"""`mastercopy predict`."""

import csv
import datetime
import decimal
import io
import json
import math
import shutil
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from data_utils.readers.records import read_rows
from data_utils.readers.row_writing import writer_for
from data_utils.readers.spreadsheets import escape_formula
from tests.conftest import write_data
from tests.support.launch import ROOT, at_terminal, launch
from tests.support.programs import SHAPE, json_lines, pretrain, tool, write_lines
from tests.support.reviews import GLM, TASK, predict, predictions, read_csv, reviews, train, write_csv, write_task

ADDED = ["prediction", "probability", "probability_=mixed", "probability_neg", "probability_pos"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finetuned GLM, whose task file and data are gone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("predict"))
        write_data(Path.cwd())
        write_task()
        train("glm", f"{GLM} --cloze-eval --epochs 6")
        Path("task.json").unlink()
        shutil.rmtree("reviews")
        return Path.cwd()


def test_it_needs_only_the_checkpoint_and_agrees_with_the_runs_own_evaluation(run):
    rows = reviews(9, seed=1)
    write_csv("new.csv", rows[:2])
    predict(f"{run}/ck/glm new.csv --output out.csv").succeeded()  # to be replaced
    write_csv("new.csv", rows)
    output = predict(f"{run}/ck/glm new.csv --output out.csv").succeeded().output
    header, *lines = read_csv("out.csv")
    assert header == [*rows[0], *ADDED]
    assert [line[:4] for line in lines] == [list(row.values()) for row in rows]
    evaluated = [line["label"] for line in json_lines(run / "runs/glm/task-dev.jsonl")]
    assert "=mixed" in evaluated
    assert [line[4] for line in lines] == [label.replace("=", "'=") for label in evaluated]
    for line in lines:
        best, *each = map(float, line[5:])
        assert (best, sum(each)) == (max(each), pytest.approx(1, abs=1e-5))
    gold = [row["mood"] for row in rows]
    scores = 100 * accuracy_score(gold, evaluated), f1_score(gold, evaluated, average="macro")
    assert "Scores of the 9 that have labels: accuracy {:.4f} | f1-macro {:.4f}.".format(*scores) in output


def test_every_layout_and_batch_size_gives_the_same(run):
    write_lines(
        "new.jsonl", [row | {"mood": (None, "?")[n % 2]} if n % 3 else row for n, row in enumerate(reviews(45))]
    )
    wanted = predictions(f"{run}/ck/glm new.jsonl")
    for ranks, flags in (
        (1, "--batch-size 1"),
        (3, "--batch-size 1"),
        (2, "--model-parallel-size 2"),
        (2, "--zero-stage 3"),
    ):
        outcome = predict(f"{run}/ck/glm new.jsonl {flags}", ranks).succeeded()
        found = [json.loads(line) for line in outcome.output.splitlines() if line.startswith("{")]
        assert found == [pytest.approx(row, abs=1e-5) for row in wanted]
        assert outcome.output.count("Scores of the 15 that have labels") == 1
        assert outcome.output.count("15 label(s) are not one of =mixed, neg, pos, and are not scored") == 1


def test_a_tables_cells_come_back_as_they_were(run):
    header = ["", "ID", " Title", "review", "note", "note"]
    rows = [["0", "001", "=1+1", 'a "b",\r\nc\rd', "1.10", " x "], ["1", "1e3", "\u597d", "", "TRUE", "\x1b[2J"]]
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([["Export"], header, rows[0], [], rows[1]])
    Path("new.csv").write_bytes(text.getvalue().encode("utf-16"))
    for name, delimiter in (("out.CSV", ","), ("out.tsv", "\t")):
        output = predict(f"{run}/ck/glm new.csv -o {name}").succeeded().output
        assert [line[:6] for line in read_csv(name, delimiter)] == [[name.strip() for name in header], *rows]
        assert (output.count("are left out"), output.count("are empty"), output.count("Scores")) == (1, 1, 0)
    assert predictions(f"{run}/ck/glm new.csv")[0]["note_2"] == " x "


def test_json_values_come_back_as_they_were(run):
    first = '{"title": "a", "review": "b", "id": "001", "price": 1.10, "big": 123456789012345678901234567890'
    second = '{"review": "\\u001b\u00e9", "title": "c", "tags": [{"k": 1e-400}, null, true], "half": "\\ud83d"'
    Path("new.jsonl").write_text(f"{first}}}\n\n{second}}}\n")
    for name in ("out.jsonl", "out.csv"):
        predict(f"{run}/ck/glm new.jsonl -o {name}").succeeded()
    lines = Path("out.jsonl").read_text().splitlines()
    assert [line.partition(', "prediction"')[0] for line in lines] == [first, second]
    assert [line[:7] for line in read_csv("out.csv")] == [
        ["title", "review", "id", "price", "big", "tags", "half"],
        ["a", "b", "001", "1.10", "123456789012345678901234567890", "", ""],
        ["c", "\x1b\u00e9", "", "", "", '[{"k": 1e-400}, null, true]', "\\ud83d"],
    ]
    predict(f"{run}/ck/glm new.jsonl -o out.parquet").refused("'big' do not fit", "Write a .jsonl")
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.csv", "out.jsonl"]


def test_parquet_keeps_its_types_and_takes_those_of_json(run):
    count = 300
    columns = {
        "title": pa.array(["river"] * count).dictionary_encode(),
        "review": pa.array([f"{n}" for n in range(count)], pa.large_string()),
        "small": pa.array([None, *range(1, count)], pa.int16()),
        "when": pa.array([10**18 + 1] * count, pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 1, 2)] * count,
        "price": [decimal.Decimal("1.10")] * count,
        "ratio": [[math.nan, -math.inf]] * count,
        "blob": [b"\x00\xff"] * count,
    }
    pq.write_table(pa.table(columns), "new.parquet", row_group_size=70)
    predict(f"{run}/ck/glm new.parquet -o out.parquet").succeeded()
    written = pq.read_table("out.parquet")
    assert written.column_names == [*columns, *ADDED]
    given = pq.read_table("new.parquet").unify_dictionaries()
    assert written.select(list(columns)).drop_columns("ratio").equals(given.drop_columns("ratio"))
    first = predictions(f"{run}/ck/glm new.parquet")[0]
    wanted = ["river", "0", None, "2001-09-09 01:46:40.000000001Z", "2020-01-02", "1.10", [None, -math.inf], "AP8="]
    assert list(first.values()) == [*wanted, *written.select(ADDED).to_pylist()[0].values()]

    rows = [{"title": "a", "review": "b", "n": None if n < 280 else n} for n in range(count)]
    write_lines("new.jsonl", [*rows, {"title": "a", "review": "b", "late": ["x"]}])
    predict(f"{run}/ck/glm new.jsonl -o out.parquet --overwrite").succeeded()
    written = pq.read_table("out.parquet", columns=["n", "late"])
    assert written.to_pylist()[-2:] == [{"n": 299, "late": None}, {"n": None, "late": ["x"]}]


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=6) | st.text(
    '",\r\n\t =', max_size=4
)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(["a.csv", "a.jsonl", "a.parquet"]))
def test_any_cell_survives_being_written_and_read(cells, name):
    write_lines("rows.jsonl", [{"key": "k", "a": a, "b": b} for a, b in cells])
    rows = list(read_rows(Path("rows.jsonl"), "key"))
    writer = writer_for(name)
    writer.survey(rows)
    with open(name, "wb") as file:
        writer.begin(file, {"prediction": ""})
        writer.write(rows, [{"prediction": a} for a, _ in cells])
        writer.end()
    found = [[value for _, value in row.cells] for row in read_rows(Path(name), "key")]
    assert found == [["k", a, b, escape_formula(a) if name == "a.csv" else a] for a, b in cells]


def test_only_what_a_spreadsheet_would_compute_is_escaped():
    dangerous = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\t1", "\r1", "\n=1", "\uff1d1"]
    assert [escape_formula(text) for text in dangerous] == [f"'{text}" for text in dangerous]
    harmless = ["-1", "+0.5", "a=b", "1e-07", ""]
    assert [escape_formula(text) for text in harmless] == harmless


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("new.csv -o new.csv", ["is the input"]),
        ("new.csv -o cb/val.jsonl", ["holds no such predictions", "--overwrite"]),
        ("new.csv -o taken.csv", ["holds no such predictions"]),
        ("new.csv -o out.xlsx", ["must end in .csv"]),
        ("new.csv -o nowhere/out.csv", ["cannot be written"]),
        ("new.csv -o s3://bucket/out.csv", ["URL"]),
        ("absent.csv", ["cannot read absent.csv"]),
        ("empty.csv", ["holds no rows"]),
        ("cb/val.jsonl", ["cb/val.jsonl, line 1", "'title' is missing"]),
        ("late.csv", ["late.csv, line 402", "cut off"]),
        ("taken.csv", ["'Prediction' already"]),
        ("new.csv --cloze-eval=false", ["no trained classifier head"]),
        ("new.csv --task wikitext", ["no predictions"]),
        ("", ["INPUT"]),
    ],
)
def test_bad_input_is_refused_before_the_model_is_built(run, arguments, words):
    write_csv("new.csv", reviews(3))
    write_csv("late.csv", reviews(400))
    Path("late.csv").write_text(Path("late.csv").read_text() + "400,river")
    write_csv("taken.csv", [reviews(1)[0] | {"Prediction": "x"}])
    Path("empty.csv").write_text("title,review\n")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    outcome = predict(f"{run}/ck/glm {arguments}", ranks=2)
    outcome.refused(*words)
    assert "Loaded" not in outcome.output
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_a_checkpoint_that_records_less_takes_the_flags():
    fixture = ROOT / "tests/fixtures/format-1-adapters"
    arguments = f"{fixture}/2 {fixture}/val.jsonl"
    predict(arguments).refused("only the path of its task file, task.json, which is not here", "--task")
    given = predictions(f"{arguments} --task {fixture}/task.json")
    shutil.copy(fixture / "task.json", "task.json")
    assert predictions(arguments) == given
    task = json.loads(Path("task.json").read_text())
    Path("task.json").write_text(json.dumps(task | {"pattern": f"so {task['pattern']}"}))
    predict(arguments).refused("has changed since")
    assert "trained on another task" in predict(f"{arguments} --task task.json").succeeded().output

    pretrain("--train-iters 0").succeeded()
    predict("ck/glm cb/val.jsonl").refused("records no task", "--task")
    output = predict("ck/glm cb/val.jsonl --task CB --cloze-eval --pattern-id 1 --lr 1 --top-k 2").succeeded().output
    assert "--lr has no effect on `predict`" in output
    assert "--top-k has no effect on this task" in output
    assert output.count("probability_neutral") == 10


def test_a_head_is_never_given_other_labels():
    write_task()
    train("head", f"{SHAPE} --epochs 1")
    Path("other.json").write_text(json.dumps(TASK | {"labels": {"a": "a", "b": "b", "c": "c"}}))
    predict("ck/head reviews/val.csv --task other.json").refused("was trained on the labels")
    predict("ck/head reviews/val.csv --pool-token start").refused("was trained with --pool-token cls")
    tool("export", "ck/head", "old", "--format", "glm")
    flags = f"{SHAPE} --task task.json"
    predict(f"old reviews/val.csv {flags}").refused("does not record what its classifier head", "--trust-head")
    assert predictions(f"old reviews/val.csv {flags} --trust-head") == predictions("ck/head reviews/val.csv")


@pytest.mark.parametrize("task", ["MultiRC", "ReCoRD", "WSC", "COPA"])
def test_superglues_own_files_score_as_in_finetuning(shared, task):
    rows = json_lines(shared / "data/superglue" / task / "val.jsonl")[: 3 if task in ("MultiRC", "ReCoRD") else 12]
    write_lines("data/val.jsonl", rows)
    write_lines("data/train.jsonl", rows)
    flags = "--cloze-eval --tokenizer-type BertWordPieceTokenizer --max-position-embeddings 128 --seq-length 128"
    final = train("run", f"{GLM} {flags} --task {task} --data-dir data --epochs 1").output
    scores = final.partition("with the weights of epoch 1: ")[2].splitlines()[0]
    assert scores in predict("ck/run data/val.jsonl -o out.jsonl").succeeded().output
    found, evaluated = json_lines("out.jsonl"), json_lines(f"runs/run/{task.lower()}-dev.jsonl")
    assert [{name: row[name] for name in rows[0]} for row in found] == rows
    if task == "MultiRC":
        wanted = [[a["label"] for q in line["passage"]["questions"] for a in q["answers"]] for line in evaluated]
    elif task == "ReCoRD":
        by_query = {line["idx"]: line["label"] for line in evaluated}
        wanted = [[by_query[query["idx"]] for query in row["qas"]] for row in rows]
    else:
        wanted = [line["label"] for line in evaluated]
    assert [row["prediction"] for row in found] == wanted


@pytest.mark.parametrize("flags", [f"{GLM} --num-beams 2 --select-topk", f"{SHAPE} --top-k 3"])
def test_seq2seq_writes_the_texts_of_its_evaluation(flags):
    sources = [f"{row['review']}" for row in reviews(20)]
    targets = [f"={source[:5]}" for source in sources]
    Path("pairs").mkdir()
    for split in ("train", "val"):
        Path(f"pairs/{split}.source").write_text("\n".join(sources))
        Path(f"pairs/{split}.target").write_text("\n".join(targets))
    final = train("run", f"{flags} --task customization --data-dir pairs --epochs 20 --eval-epoch 20 --save-epoch 99")
    write_csv("new.csv", [{"body": source, "target": target} for source, target in zip(sources, targets, strict=True)])
    output = predict("ck/run new.csv --text-key body --batch-size 1 -o out.csv").succeeded().output
    assert final.output.partition("with the weights of epoch 20: ")[2].splitlines()[0] in output
    written = Path("runs/run/dev.jsonl.hyps").read_text().splitlines()
    assert any(text.startswith("=") for text in written)
    assert [" ".join(line[2].split()) for line in read_csv("out.csv")[1:]] == list(map(escape_formula, written))
    found = predictions("ck/run pairs/val.source")
    assert [(row["source"], " ".join(row["prediction"].split())) for row in found] == list(
        zip(sources, written, strict=True)
    )


def test_the_blank_task_fills_each_lines_gaps():
    Path("texts").mkdir()
    for name in ("train.txt", "valid.txt"):
        Path("texts", name).write_text("the river rose in the night\n" * 4)
    Path("texts/blank").mkdir()
    Path("texts/blank/test.maskratio0.4.blank").write_text("the <blank> rose\nno gap\n")
    train("run", f"{GLM} --task blank --data-dir texts --blank-maskratio 0.4")
    found = [row["prediction"] for row in predictions("ck/run texts/blank/test.maskratio0.4.blank")]
    assert found == Path("runs/run/test.jsonl.hyps").read_text().splitlines()


def test_a_terminal_gets_a_bar_and_a_pipe_only_the_rows(run):
    write_csv("new.csv", reviews(200))
    with open("piped.csv", "w") as file:
        assert "200/200" in at_terminal(
            [sys.executable, "-m", "mastercopy", "predict", run / "ck/glm", "new.csv"], file
        )
    assert [len(line) for line in read_csv("piped.csv")] == [9] * 201


def _measured(arguments):
    import commands

    started = time.perf_counter()
    commands.main(["predict", *arguments.split()])
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return time.perf_counter() - started, int(peak) / 1024


@pytest.mark.parametrize(
    ("rows", "given", "written"),
    [
        (500, "csv", "csv"),
        *(
            pytest.param(10_000, *pair, marks=pytest.mark.long)
            for pair in (("csv", "csv"), ("jsonl", "parquet"), ("parquet", "jsonl"))
        ),
    ],
)
def test_ten_times_the_rows_take_ten_times_as_long_in_the_same_memory(run, rows, given, written):
    """Each row has a kilobyte or more that the model does not read, so that keeping the rows would show."""
    filler = max(250, 375_000 // rows)
    results = []
    for count in (rows, 10 * rows):
        table = [row | {"more": f"{number:04}" * filler} for number, row in enumerate(reviews(count))]
        to_parquet = lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path)  # noqa: E731
        {"csv": write_csv, "jsonl": write_lines, "parquet": to_parquet}[given](f"new.{given}", table)
        results += launch(_measured, 1, f"{run}/ck/glm new.{given} -o out.{written}").succeeded().values
    (few_seconds, few_mebibytes), (seconds, mebibytes) = results
    print(f"\n{rows:,} and {10 * rows:,} rows, {given} to {written}: {results}")
    assert mebibytes - few_mebibytes < (5 if given == "csv" else 30)  # Arrow's allocator keeps some
    assert seconds / few_seconds <= (11 if rows > 5000 else 30)  # other tests share the cores of a short run

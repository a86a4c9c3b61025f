"""Every reader gives the same result for the same content, however it was saved."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from arguments import PRETRAIN, parse
from mastercopy import MastercopyError
from tasks.seq2seq.pairs import read_aligned
from tests.data_utils.test_corpus import corpus_of, texts
from tests.support.forms import FORMS, TEXT_FORMS, write
from tests.support.launch import ROOT
from tests.support.programs import write_lines
from tests.tasks.test_choices import task_of

PAIR = {"premise": 'It rained; "a lot".', "hypothesis": "It is\u2028wet.", "idx": 7}
QUESTION = {"question": "is it wet", "passage": "It rained.", "idx": 7}
CHOICES = {"premise": "It is wet.", "choice1": "It rained.", "choice2": "It shone.", "question": "cause", "idx": 7}
SENSES = {"word": "bank", "sentence1": "A bank.", "sentence2": "The bank.", "idx": 7}
SPANS = {"span1_text": "Ann", "span1_index": 0, "span2_text": "she", "span2_index": 2}
ANSWERS = [{"text": "Rain", "idx": 4, "label": 1}, {"text": "Snow", "idx": 5, "label": 0}]
NEWS, QUERY = "Ann met Bo.\n@highlight\nThey met", "@placeholder left."

# Each task's rows as SuperGLUE publishes them, and as Hugging Face's super_glue has them.
ROWS = {
    "BoolQ": ([QUESTION | {"label": True}], [QUESTION | {"label": 1}]),
    "CB": ([PAIR | {"label": "neutral"}], [PAIR | {"label": 2}]),
    "RTE": ([PAIR | {"label": "entailment"}], [PAIR | {"label": 0}]),
    "COPA": ([CHOICES | {"label": 1}], [CHOICES | {"label": 1}]),
    "WiC": ([SENSES | {"label": False}], [SENSES | {"label": 0}]),
    "WSC": (
        [{"text": "Ann said she left.", "target": SPANS, "idx": 7, "label": True}],
        [{"text": "Ann said she left.", **SPANS, "idx": 7, "label": 1}],
    ),
    "MultiRC": (
        [{"idx": 7, "passage": {"text": "It rained.", "questions": [{"question": "?", "idx": 3, "answers": ANSWERS}]}}],
        [
            {"paragraph": "It rained.", "question": "?", "answer": each["text"], "label": each["label"]}
            | {"idx": {"paragraph": 7, "question": 3, "answer": each["idx"]}}
            for each in ANSWERS
        ],
    ),
    "ReCoRD": (
        [
            {
                "passage": {"text": NEWS, "entities": [{"start": 0, "end": 2}, {"start": 8, "end": 9}]},
                "qas": [{"query": QUERY, "answers": [{"text": "Bo"}], "idx": 3}],
                "idx": 7,
            }
        ],
        [{"passage": NEWS, "query": QUERY, "entities": ["Bo", "Ann"], "answers": ["Bo"], "idx": {"query": 3}}],
    ),
}


def examples(name, folder, split="dev"):
    task = task_of(name, f"--data-dir {folder}")
    task.load(split)
    return [replace(example, where="") for example in task.examples[split]]


@pytest.mark.parametrize("name", ROWS)
def test_task_data_in_every_form(name):
    official, flat = ROWS[name]
    write_lines("official/val.jsonl", official)
    wanted = examples(name, "official")
    for number, form in enumerate(FORMS):
        write(f"official{number}/dev", form, official)
        write(f"flat{number}/validation-00000-of-00001", form, flat)
        assert examples(name, f"official{number}") == examples(name, f"flat{number}") == wanted, form
    for form in ("plain", "csv", "parquet"):
        write(f"{form}/test", form, [row | {"label": -1, "answers": []} for row in flat])
        assert {example.label for example in examples(name, form, "test")} == {None}


@pytest.mark.parametrize("label", [True, "True", " TRUE ", 1, "1", 1.0])
def test_a_label_in_every_spelling(label):
    write_lines("data/val.jsonl", [QUESTION | {"label": label}])
    assert examples("BoolQ", "data")[0].label == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"val": [PAIR | {"label": 0}, PAIR | {"label": "yes"}]}, "line 2: the label 'yes' is not one of entailment"),
        ({"val": [PAIR | {"label": 0}, PAIR | {"label": -1}]}, "line 2: the label is missing"),
        ({"val": [{"premise": "a", "label": 0}]}, "line 1: the field 'hypothesis' is missing"),
        ({"val": []}, "val.jsonl holds no examples"),
        ({"dev": [PAIR], "validation": [PAIR]}, "more than once: dev.jsonl and validation.jsonl"),
        ({"dev-00000-of-00002": [PAIR]}, "one of 2 files, but 1 are there"),
        ({"dev/part-00000-of-00002": [PAIR]}, "one of 2 files, but 1 are there"),
    ],
)
def test_broken_splits_are_refused(files, message):
    for stem, rows in files.items():
        write(f"data/{stem}", "plain", rows)
    with pytest.raises(MastercopyError, match=message):
        examples("RTE", "data")


def test_an_empty_text_is_reported(capsys):
    write("data/val", "csv", [PAIR, PAIR | {"hypothesis": ""}])
    assert len(examples("RTE", "data")) == 2
    assert "1 text(s) are empty, the first being 'hypothesis' in data/val.csv, line 3" in capsys.readouterr().out


def test_a_corpus_in_every_form():
    documents = ["One, two.", 'A "word"; more', "two\nlines"]
    for number, form in enumerate(FORMS):
        path = write(f"forms/{number:02}", form, [{"id": 1, "text": text} for text in documents])
        assert texts(corpus_of(path)) == documents, form
    Path("forms/README.md").write_text("Not data.\n")
    assert texts(corpus_of("forms")) == texts(corpus_of("forms/*")) == documents * len(FORMS)
    assert texts(corpus_of("for*/*.csv")) == documents * 3
    write("forms/more/new", "plain", [{"text": "New."}])
    assert texts(corpus_of("forms"))[-1] == "New."


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_seq2seq_files_task_files_and_deepspeed_files_in_every_form(form):
    def saved(name, text):
        Path(name).write_bytes(TEXT_FORMS[form](text))
        return Path(name)

    Path("a.target").write_text("x\ny\n")
    pairs = read_aligned(saved("a.source", "one\u2028two\nthree\n"), Path("a.target"), True)
    assert [pair[:2] for pair in pairs] == [("one\u2028two", "x"), ("three", "y")]

    original = ROOT / "config_tasks/example_task.json"
    described = {f" {key.title()}": value for key, value in reversed(json.loads(original.read_text()).items())}
    copy = saved(original.name, json.dumps(described, indent=1))
    assert task_of(str(copy), "").identity() == task_of(str(original), "").identity()

    saved("ds.json", json.dumps({"Zero_Optimization": {"stage ": 2}, "fp16": {"enabled": "True"}}, indent=1))
    args = parse(PRETRAIN, "--train-data x --train-iters 1 --deepspeed --deepspeed_config ds.json".split())  # noqa: SIM905
    assert (args.zero_stage, args.fp16) == (2, True)


@pytest.mark.parametrize(("sources", "targets"), [("a\n\nc\nd\n", "a\nb\nc\n\n"), ("\nb\nc\n", "a\nb\n\n")])
def test_blank_lines_never_shift_seq2seq_pairs(sources, targets):
    Path("a.source").write_text(sources)
    Path("a.target").write_text(targets)
    with pytest.raises(MastercopyError, match=r"a\.source, line [12] is empty, but not in a\.target"):
        read_aligned(Path("a.source"), Path("a.target"), True)

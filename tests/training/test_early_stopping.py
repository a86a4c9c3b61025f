"""`--early-stopping`."""

import json
from functools import partial
from pathlib import Path

from mastercopy.runtime.ranks import run_on_rank_0
from tasks.choices.task import ChoiceTask
from tasks.task import Evaluation
from tests.support.programs import assert_same_files, finetune, json_lines

SCORES = [10, 30, 30, 40, 20, 40, 35, 90, 10, 10]  # a tie is no gain


def _scripted_scores(name):
    """Each validation's score depends on how many the run has logged, so that a resume repeats it."""

    def evaluate(*_):
        path = Path("runs", name, "validation.jsonl")
        logged = run_on_rank_0(lambda: len(json_lines(path)) if path.exists() else 0)
        return Evaluation({"accuracy": SCORES[logged]}, {})

    ChoiceTask.evaluate = evaluate


def run(name, flags, ranks=1):
    usual = f"--epochs 9 --global-batch-size 12 --resume --save-epoch 100 --experiment-name {name}"
    return finetune(f"{usual} {flags}", ranks, partial(_scripted_scores, name)).succeeded().output


def validated(name):
    return [line["accuracy"] for line in json_lines(f"runs/{name}/validation.jsonl")]


def test_it_stops_after_that_many_validations_without_a_gain_and_a_resume_keeps_the_count():
    output = run("unbroken", "--early-stopping 3")
    assert "--early-stopping ended the run after epoch 7: the last 3 validation(s)" in output
    assert "with the weights of epoch 4" in output
    assert validated("unbroken") == SCORES[:7]
    assert json.loads(Path("runs/unbroken/results.json").read_text())["epoch"] == 3

    for stop in (9, 10, 13):  # within an epoch and at its end, each time with the count above 0
        assert "Final evaluation" not in run("broken", f"--early-stopping 3 --exit-interval {stop}")
    for _ in range(2):
        assert "ended the run after epoch 7" in run("broken", "--early-stopping 3")
    assert validated("broken") == SCORES[:7]
    assert_same_files("ck/unbroken/14", "ck/broken/14")

    assert "with the weights of epoch 8" in run("broken", "--early-stopping 4", ranks=2)
    assert validated("broken") == SCORES[:9]


def test_it_counts_validations_and_says_if_there_are_none():
    assert "ended the run after epoch 6" in run("sparse", "--early-stopping 1 --eval-epoch 2")
    assert "no effect on a run that does not validate" in run("blind", "--early-stopping 1 --no-validation --epochs 1")

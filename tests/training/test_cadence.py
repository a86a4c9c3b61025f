"""A finetuning run's length, validations and saves, in iterations or epochs, and its choice of `best` by the loss."""

import json
from pathlib import Path

import pytest
import torch

import commands
from tests.support.launch import launch
from tests.support.programs import SHAPE, assert_same_files, finetune, finetune_flags, json_lines, run_each

# CB has 21 rows here, so an epoch takes 3 steps.
_CLOZE = f"--block-lm {SHAPE} --cloze-eval --batch-size 8"


def _run(*commands):
    return launch(run_each, 1, "finetune", [finetune_flags(each, _CLOZE) for each in commands]).succeeded()


def validated(name):
    return [line["iteration"] for line in json_lines(f"runs/{name}/validation.jsonl")]


def saved(name):
    return sorted(int(path.name) for path in Path("ck", name).iterdir() if path.name.isdigit())


def test_iterations_replace_epochs_and_intervals_add_to_them():
    outcome = _run(
        "--experiment-name steps --epochs 1 --train-iters 7 --eval-interval 2 --save-interval 4",
        "--experiment-name bare --train-iters 4",
        "--experiment-name both --epochs 2 --eval-interval 4 --save-interval 5",
        "--experiment-name rare --epochs 2 --eval-interval 4 --eval-epoch 9 --save-epoch 9",
        "--experiment-name unset --train-iters 0 --epochs 1",
        "--experiment-name none --train-iters 0",
    )
    assert (validated("steps"), saved("steps")) == ([2, 4, 6, 7], [4, 7])
    assert (validated("bare"), saved("bare")) == ([4], [4])
    assert (validated("both"), saved("both")) == ([3, 4, 6], [3, 5, 6])
    assert (validated("rare"), saved("rare")) == ([4, 6], [])
    assert saved("unset") == [3]
    assert not Path("ck/none").exists()
    assert "Notice: --epochs has no effect beside --train-iters." in outcome.output
    assert "Validation after iteration 2 of 7" in outcome.output


def test_a_resumed_run_keeps_its_cadence_and_may_change_its_unit():
    steps = "--train-iters 7 --eval-interval 2"
    _run(
        f"--experiment-name whole {steps}",
        f"--experiment-name cut {steps} --exit-interval 5",
        "--experiment-name cut --resume",
        "--experiment-name epochs --epochs 1",
        "--experiment-name epochs --resume --train-iters 4",
        "--experiment-name epochs --resume --epochs 3 --exit-interval 5",
        "--experiment-name epochs --resume",
        "--config runs/epochs/config.json --experiment-name in-epochs",
        "--config runs/whole/config.json --experiment-name again",
    )
    assert validated("cut") == validated("again") == [2, 4, 6, 7]
    assert_same_files("ck/whole/7", "ck/cut/7")
    assert_same_files("ck/whole/7", "ck/again/7")
    assert validated("epochs") == [3, 4, 6, 9]
    assert validated("in-epochs") == [3, 6, 9]


def _write_pairs():
    for split, file in (("train", "train.txt"), ("val", "valid.txt")):
        rows = json_lines(f"cb/{split}.jsonl")
        Path("cb", file).write_text("".join(f"{row['premise']} a b\n" for row in rows))
        for side, field in (("source", "premise"), ("target", "hypothesis")):
            Path(f"cb/{split}.{side}").write_text("".join(f"{row[field]}\n" for row in rows))


@pytest.mark.parametrize("task", ["CB", "customization --tgt-seq-length 8", "blank --blank-maskratio 0.4"])
def test_the_loss_can_pick_the_best_weights(task):
    _write_pairs()
    finetune(f"--task {task} --train-iters 4 --eval-interval 1 --lr 0.2 --validation-metric loss", 2).succeeded()
    losses = [line["loss"] for line in json_lines("runs/glm/validation.jsonl")]
    assert len(set(losses)) == 4
    for name in ("results", "test_results"):
        assert json.loads(Path(f"runs/glm/{name}.json").read_text())["loss"] == pytest.approx(min(losses))


def test_a_classifiers_validation_loss_is_that_of_its_predicted_probabilities():
    finetune("--epochs 1 --validation-metric loss").succeeded()
    launch(commands.main, 1, ["predict", "ck/glm", "cb/val.jsonl", "--output", "out.jsonl"]).succeeded()
    of_label = torch.tensor([row[f"probability_{row['label']}"] for row in json_lines("out.jsonl")])
    assert json_lines("runs/glm/validation.jsonl")[0]["loss"] == pytest.approx(float(-of_label.log().mean()), rel=1e-4)

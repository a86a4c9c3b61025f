import csv
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score, f1_score

import commands
from commands.grid_summary import plot, read_runs
from mastercopy import MastercopyError
from mastercopy.runs.folder import RunFolder
from tests.support.forking import fork_our_commands
from tests.support.launch import launch, started
from tests.support.programs import SHAPE, assert_same_files, finetune, json_lines, write_lines

GRID = f"{SHAPE} --block-lm --cloze-eval --task CB --data-dir cb --pattern-id 1 --save ck --parallel 2"


def _with_forked_cells(flags):
    fork_our_commands()
    commands.main(["grid", *shlex.split(f"{GRID} {flags}")])


def grid(flags):
    return launch(_with_forked_cells, 1, flags)


def typed(flags):
    """The command whose grid and cells each start an interpreter."""
    return [sys.executable, "-m", "mastercopy", "grid", *shlex.split(f"{GRID} {flags}")]


def table(output):
    return output[output.index("setting") : output.index("Wrote")]


@pytest.mark.parametrize(("seeds", "cells"), [("1 --parallel 1", 2), pytest.param("1 2", 4, marks=pytest.mark.long)])
def test_a_grid_killed_halfway_ends_with_the_table_of_an_unbroken_one(seeds, cells):
    flags = f"--lr 3e-3 1e-2 --seed {seeds} --epochs 12 --save-epoch 99"
    whole = grid(f"{flags} --experiment-name whole").succeeded().output
    with started(_with_forked_cells, 1, flags) as killed:
        killed.wait_until(RunFolder("ck/glm/1e-2-1").tags)
    finished = list(Path("runs/glm").glob("*/test_results.json"))
    assert 0 < len(finished) < cells
    output = grid(flags).succeeded().output
    assert output.count("started") == cells - len(finished)
    assert "Continuing" in Path("runs/glm/1e-2-1/log.txt").read_text()
    assert table(output) == table(whole)
    assert Path("runs/glm/grid.csv").read_text() == Path("runs/whole/grid.csv").read_text()
    assert RunFolder("ck/glm/1e-2-1").tags() == ["best"]
    assert_same_files("ck/glm/1e-2-1/best", "ck/whole/1e-2-1/best")
    with pytest.raises(SystemExit, match="was run with other flags"):
        commands.main(["grid", *shlex.split(f"{GRID} {flags} --epochs 13")])
    Path("cb/train.jsonl").write_text(Path("cb/val.jsonl").read_text())
    with pytest.raises(SystemExit, match=r"train\.jsonl changed since"):
        commands.main(["grid", *shlex.split(f"{GRID} {flags}")])


def test_a_failed_cell_fails_the_command_but_not_the_other_cells():
    outcome = grid("--lr 1e-2 --seed 1 --epochs 1 --vary pattern-id=9,1,3 --keep winner")
    output = outcome.output
    assert outcome.statuses == [1]
    assert "1e-2-1-pattern-id=9: FAILED with status 1: error: --pattern-id" in output
    assert "pattern_id=3" in table(output)
    assert len(list(Path("ck/glm").glob("*/best"))) == 2  # the winner is not known yet
    grid("--lr 1e-2 --seed 1 --epochs 1 --vary pattern-id=1,3 --keep winner").succeeded()
    assert len(list(Path("ck/glm").glob("*/best"))) == 1


def test_running_a_grid_again_deletes_nothing_that_it_kept(monkeypatch, capsys):
    def run_cells(waiting, *_):
        """A cell's rate is its accuracy, and its F1 falls with that."""
        for cell in waiting:
            if cell.name == interrupted:
                raise MastercopyError("interrupted")
            shutil.copytree("ck/glm", cell.checkpoints)
            rate = float(cell.name.partition("-")[0])
            write_lines(cell.folder / "results.json", [{"accuracy": rate, "f1-macro": -rate, "type": "validation"}])
            write_lines(cell.folder / "test_results.json", [{}])
        return []

    def kept(name, flags):
        commands.main(["grid", *shlex.split(f"{GRID} --epochs 1 --seed 1 --experiment-name {name} {flags}")])
        return sorted(str(path.parent.relative_to(f"ck/{name}")) for path in Path("ck", name).rglob("manifest.json"))

    finetune("--epochs 1 --batch-size 21").succeeded()
    monkeypatch.setattr("commands.grid._run", run_cells)
    interrupted = None
    everything = ["1-1/1", "1-1/best", "2-1/1", "2-1/best"]
    assert kept("a", "--lr 1 2 --keep all") == kept("a", "--lr 1 2") == everything
    assert kept("a", "--lr 1 2 3 4 --keep winner") == [*everything, "4-1/best"]
    assert kept("b", "--lr 1 2 --keep winner") == kept("b", "--lr 1 2 --keep winner --metric f1-macro") == ["2-1/best"]
    assert "the best cell has no `best` checkpoint" in capsys.readouterr().out
    assert kept("b", "--lr 1 2 3 --keep winner") == ["2-1/best", "3-1/best"]
    for keep, wanted in {"all": everything, "winner": ["2-1/best"]}.items():
        interrupted = "2-1"
        with pytest.raises(SystemExit, match="interrupted"):
            kept(keep, f"--lr 1 2 --keep {keep}")
        interrupted = None
        assert kept(keep, "--lr 1 2 --keep winner") == wanted


@pytest.mark.parametrize(
    ("field", "split"), [({"split": "validation"}, "validation"), ({"split": "test"}, "test"), ({}, "final")]
)
def test_a_final_score_is_named_by_its_split(capsys, field, split):
    for name, accuracy in {"1e-5-1": 50, "2e-5-1": 60}.items():
        write_lines(f"old/{name}/test_results.json", [{"accuracy": accuracy, "type": "test", **field}])
        write_lines(f"old/{name}/provenance.json", [{"majority_class": {"test": {"accuracy": 50}}}])
    output = summary(capsys)
    assert f"{split.capitalize()} scores:" in output
    assert "accuracy of lr=1e-5 is no better than always giving the commonest label" in output
    assert {row["split"] for row in csv.DictReader(Path("old/grid.csv").read_text().splitlines())} == {split}
    assert plot({"": read_runs([Path("old")])}, "accuracy", "old").get_suptitle() == f"old: {split} accuracy"
    if field:
        other = {"accuracy": 70, "type": "test", "split": "test" if split == "validation" else "validation"}
        write_lines("old/3e-5-1/test_results.json", [other])
        with pytest.raises(SystemExit, match="some test scores"):
            summary(capsys)


def test_existing_run_folders_are_summarised(capsys):
    for name, accuracy in {"1e-5-1": 50, "1e-5-2": 60, "6e-6-1": 70, "6e-6-2": 90}.items():
        Path("old", name).mkdir(parents=True)
        Path("old", name, "results.json").write_text(
            json.dumps({"accuracy": accuracy, "type": "validation", "epoch": 0})
        )
    commands.main(["grid", "--summarize", "old"])
    lines = table(capsys.readouterr().out).splitlines()
    assert lines[1].split() == ["lr=6e-6", "2", "80.000", "±", "14.142", "80.000", "90.000"]
    assert lines[3] == "Best cell: 6e-6-2, with accuracy 90.0000"
    assert [row["accuracy"] for row in csv.DictReader(Path("old/grid.csv").read_text().splitlines())] == [
        "70",
        "90",
        "50",
        "60",
    ]
    assert Path("old/grid.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flags", "message"), [("--lr 0.01 1e-2", "same settings"), ("--vary lr=1,2", "after --lr")])
def test_cells_that_would_be_alike_are_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        commands.main(["grid", *shlex.split(f"{GRID} --epochs 1 {flags}")])


def write_runs(metric, scores, **provenance):
    for name, score in scores.items():
        write_lines(f"old/{name}/results.json", [{metric: score, "type": "validation", "epoch": 0}])
        if provenance:
            write_lines(f"old/{name}/provenance.json", [provenance])


def summary(capsys):
    commands.main(["grid", "--summarize", "old"])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("metric", "scores", "winner"),
    [
        ("accuracy", {"1e-5-1": 99, "1e-5-2": 20, "2e-5-1": 70, "2e-5-2": 80}, "2e-5-2"),
        ("ppl", {"1e-5-1": 30, "1e-5-2": 20, "2e-5-1": 70, "2e-5-2": 80}, "1e-5-2"),
        ("avg loss", {"1e-5-1": math.nan, "1e-5-2": 1, "2e-5-1": math.inf, "2e-5-2": 2, "3e-5-1": 5}, "3e-5-1"),
    ],
)
def test_the_best_cell_is_of_the_setting_with_the_best_mean(capsys, metric, scores, winner):
    write_runs(metric, scores)
    assert f"Best cell: {winner}," in summary(capsys)


def test_cells_that_learnt_nothing_are_not_ranked(capsys):
    write_runs("accuracy", {"1e-5-1": 90}, updates=0)
    with pytest.raises(SystemExit, match="no cell learnt anything"):
        summary(capsys)
    write_runs("accuracy", {"1e-5-2": 80, "2e-5-1": 60, "2e-5-2": 50}, updates=4)
    output = summary(capsys)
    assert "1e-5-1 learnt nothing" in output
    assert "Best cell: 2e-5-1," in output


def test_runs_on_other_data_or_batches_are_not_averaged(capsys):
    write_runs("accuracy", {"1e-5-1": 90}, global_batch_size=16, data={"the task file's label_field": "stars"})
    write_runs("accuracy", {"1e-5-2": 50}, global_batch_size=16, data={"the task file's label_field": "topic"})
    with pytest.raises(SystemExit, match="differ in the task file's label_field"):
        summary(capsys)
    write_runs("accuracy", {"1e-5-2": 50}, global_batch_size=32)
    assert "best seed of global_batch_size=16" in summary(capsys)


def test_a_given_global_batch_is_an_axis_and_the_accumulation_that_follows_is_none(capsys):
    for batch, seed, passes in ((4, 1, 1), (8, 1, 1), (16, 1, 2), (16, 2, 1)):
        write_runs("accuracy", {f"{batch}-{seed}": batch})
        settings = {"seed": seed, "global_batch_size": batch, "gradient_accumulation_steps": passes}
        write_lines(f"old/{batch}-{seed}/config.json", [settings])
    rows = [line.split()[:2] for line in summary(capsys).splitlines() if line.startswith("g")]
    assert rows == [["global_batch_size=4", "1"], ["global_batch_size=8", "1"], ["global_batch_size=16", "2"]]


def test_flags_are_checked_for_the_ranks_of_a_cell():
    flags = "--epochs 1 --ranks 2 --global-batch-size 16 --batch-size 4 --gradient-accumulation-steps 2 --seed 1"
    with pytest.raises(SystemExit, match="have the same settings"):
        commands.main(["grid", *shlex.split(f"{GRID} {flags} --lr 1e-2 0.01")])
    assert "WORLD_SIZE" not in os.environ


def test_an_unknown_metric_is_refused_before_any_cell_starts():
    with pytest.raises(SystemExit, match="Did you mean f1-macro"):
        commands.main(["grid", *shlex.split(f"{GRID} --epochs 1 --lr 1e-2 --seed 1 --metric f1macro")])
    assert not Path("runs").exists()


def test_control_characters_in_a_grids_names_stay_text(capsys):
    write_runs("accuracy", {"\x1b[2J/\x1b[31m\n-1": 90})
    commands.main(["grid", "--summarize", "old/\x1b[2J"])
    assert "\x1b" not in capsys.readouterr().out + Path("old/\x1b[2J/grid.csv").read_text()


@pytest.mark.long
def test_ctrl_c_lets_the_running_cells_save():
    command = typed("--epochs 9999 --lr 1e-2 --seed 1")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while not RunFolder("ck/glm/1e-2-1").tags():
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        assert "Run the same command to continue" in process.stderr.read()
    assert "Ctrl-C stopped the run after iteration" in Path("runs/glm/1e-2-1/log.txt").read_text()


def test_the_plot_has_a_title_and_the_majority_class_and_a_config_file_may_hold_the_flags():
    Path("grid.yaml").write_text("lr: [1e-2]\nseed: [1]\nepochs: 1\n")
    subprocess.run(typed("--config grid.yaml"), check=True, timeout=200)
    (run,) = read_runs([Path("runs/glm")])
    assert run.folder.name == "1e-2-1"
    labels = [row["label"] for row in json_lines("cb/val.jsonl")]
    commonest = [max(labels, key=labels.count)] * len(labels)
    wanted = {
        "accuracy": 100 * accuracy_score(labels, commonest),
        "f1-macro": f1_score(labels, commonest, average="macro"),
    }
    for metric, score in wanted.items():
        figure = plot({"lr=0.01": [run]}, metric, "glm")
        (line,) = (line for line in figure.axes[0].lines if line.get_label().startswith("always the commonest label"))
        assert (figure.get_suptitle(), line.get_xdata()[0]) == (f"glm: validation {metric} on CB", pytest.approx(score))
    Path("grid.yaml").write_text("lr: 1e-2\nseed: 1\nepochs: 2\n")
    with pytest.raises(SystemExit, match="was run with other flags"):
        commands.main(["grid", *shlex.split(GRID), "--config", "grid.yaml"])


def test_a_cell_whose_logs_are_lost_does_not_continue_with_other_flags():
    cell = "--epochs 1 --batch-size 21 --weight-decay 0.5 --lr 1e-3 --seed 1 --experiment-name glm/1e-3-1"
    finetune(cell).succeeded()
    shutil.rmtree("runs")
    grid("--epochs 1 --batch-size 21 --lr 1e-3 --seed 1").succeeded()
    assert json.loads(Path("runs/glm/1e-3-1/config.json").read_text())["weight_decay"] == 0.01
    assert Path("ck/glm/1e-3-1/superseded-1/best").is_dir()

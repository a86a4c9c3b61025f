import csv
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

import commands
from mastercopy.runfolder import RunFolder
from tests.support.programs import SHAPE, assert_same_files

GRID = f"{SHAPE} --block-lm --cloze-eval --task CB --data-dir cb --pattern-id 1 --save ck --parallel 2"


def grid(flags):
    command = [sys.executable, "-m", "mastercopy", "grid", *shlex.split(f"{GRID} {flags}")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def table(output):
    return output[output.index("setting") : output.index("Wrote")]


def test_a_grid_killed_halfway_ends_with_the_table_of_an_unbroken_one():
    flags = "--lr 3e-3 1e-2 --seed 1 2 --epochs 12 --save-epoch 99"
    whole = grid(f"{flags} --experiment-name whole").communicate(timeout=200)[0]
    killed, deadline = grid(flags), time.monotonic() + 200
    while not RunFolder("ck/glm/1e-2-1").tags():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    killed.kill()
    killed.communicate()
    finished = list(Path("runs/glm").glob("*/test_results.json"))
    assert 0 < len(finished) < 4
    again = grid(flags)
    output = again.communicate(timeout=200)[0]
    assert again.returncode == 0, output
    assert output.count("started") == 4 - len(finished)
    assert "Continuing" in Path("runs/glm/1e-2-1/log.txt").read_text()
    assert table(output) == table(whole)
    assert Path("runs/glm/grid.csv").read_text() == Path("runs/whole/grid.csv").read_text()
    assert RunFolder("ck/glm/1e-2-1").tags() == ["best"]
    assert_same_files("ck/glm/1e-2-1/best", "ck/whole/1e-2-1/best")
    with pytest.raises(SystemExit, match="was run with other flags"):
        commands.main(["grid", *shlex.split(f"{GRID} {flags} --epochs 13")])


def test_a_failed_cell_fails_the_command_but_not_the_other_cells():
    process = grid("--lr 1e-2 --seed 1 --epochs 1 --vary pattern-id=9,1,3 --keep winner")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 1
    assert "1e-2-1-pattern-id=9: FAILED with status 1: error: --pattern-id" in output
    assert "pattern_id=3" in table(output)
    assert len(list(Path("ck/glm").glob("*/best"))) == 1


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

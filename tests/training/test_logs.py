"""`--report-to wandb`, against the real client in offline mode, and the estimate of the time left."""

import json
import re
import sys
import time
from pathlib import Path

import pytest

from tests.support.programs import finetune, json_lines, pretrain
from training.loop import Trainer

OFFLINE = {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_API_KEY": "0" * 40}
OFFLINE |= {"WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
OFFLINE |= {"AWS_EC2_METADATA_DISABLED": "true"}
_BLOCK, _HEADER = 32768, 7


@pytest.fixture
def offline(monkeypatch, tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (OFFLINE | folders).items():
        monkeypatch.setenv(name, value)


def records(path):
    """Read W&B's own log, which is in LevelDB's format: chunks with a header, in blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    at, pending = _HEADER, b""
    while at + _HEADER <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + _HEADER : at + _HEADER + length]
        at += _HEADER + length
        at += -at % _BLOCK if -at % _BLOCK < _HEADER else 0
        if kind in (1, 4):  # a whole record, or the last chunk of one
            yield Record.FromString(pending)
            pending = b""


def sessions(name):
    """Each start of a W&B run in that experiment's folder: its run record, and the rows that it logged."""
    found = []
    for path in sorted(
        Path("runs", name, "wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime
    ):
        every = list(records(path))
        items = (record.history.item for record in every if record.HasField("history"))
        rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]
        found.append((next(record.run for record in every if record.HasField("run")), rows))
    return found


def test_a_resumed_run_continues_its_wandb_run_and_a_new_one_does_not(offline):
    flags = "--report-to wandb --epochs 2 --global-batch-size 8"
    finetune(f"{flags} --resume --exit-interval 4", ranks=2).succeeded()
    finetune(f"{flags} --resume").succeeded()
    losses = {line["iteration"]: line["loss"] for line in json_lines("runs/glm/metrics.jsonl")}
    scores = [line["accuracy"] for line in json_lines("runs/glm/validation.jsonl")]
    finetune(f"{flags} --overwrite --epochs 1").succeeded()
    (first, early), (second, late), (third, _) = sessions("glm")
    assert first.run_id == second.run_id != third.run_id
    assert (first.project, first.display_name) == ("mastercopy", "glm")
    assert {item.key: item.value_json for item in first.config.update}["global_batch_size"] == "8"
    rows = early + late
    assert [(row["iteration"], row["train_loss"]) for row in rows if "train_loss" in row] == list(losses.items())
    assert [row["valid_accuracy"] for row in rows if "valid_accuracy" in row] == scores
    assert rows[-1]["final_validation_accuracy"] == max(scores)


def _without_wandb():
    sys.modules["wandb"] = None


def test_wandb_that_cannot_start_stops_every_rank(offline, monkeypatch):
    pretrain("--report-to wandb --train-iters 1", 2, _without_wandb).refused("Install the 'wandb' extra")
    monkeypatch.setenv("WANDB_PROJECT", "no/slashes")
    pretrain("--report-to wandb --train-iters 1", 2).refused("could not start a run", "WANDB_MODE=offline")


def _slow_first_step():
    step = Trainer.step

    def slowly(self):
        time.sleep(3 * (self.progress.iteration == 0))
        return step(self)

    Trainer.step = slowly


def test_the_first_estimate_leaves_out_the_warm_up():
    output = (
        pretrain("--train-iters 100 --exit-interval 7 --log-interval 50", prepare=_slow_first_step).succeeded().output
    )
    first, second = re.findall("^iteration .*", output, re.M)
    assert first.startswith("iteration 1/100")
    assert "left" not in first
    assert int(re.fullmatch(r"iteration 6/100 .* 0:00:(\d\d) left", second)[1]) < 30  # with it, 47 or more

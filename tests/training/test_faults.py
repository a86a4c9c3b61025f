"""Saves that survive kills, signals, full disks and second jobs."""

import os
import random
import resource
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.runs import folder as run_folder
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.locating import locate
from mastercopy.runs.store import TRACKER
from mastercopy.runs.tags import BEST
from tests.support import faults
from tests.support.launch import started
from tests.support.programs import assert_same_files, logged, pretrain, pretrain_flags, run_program

FP16 = "--fp16 --initial-loss-scale 64"
LAYOUTS = [f"--fsdp {FP16}", f"--zero-stage 3 {FP16}", "--zero-stage 2 --bf16", "--model-parallel-size 2", ""]


def last_tag(tag):
    return BEST if tag == BEST else "3"


@pytest.mark.parametrize("tag", ["2", pytest.param(BEST, marks=pytest.mark.long)])
def test_a_kill_before_each_step_of_a_save(tag):
    faults.run(tag, "--batch-size 22 --experiment-name whole", 1, faults.every_validation_is_better).succeeded()
    resumed_from = []
    for number in range(1, 25):
        flags = f"--batch-size 22 --experiment-name {number}"
        assert faults.run(tag, flags, 1, partial(faults.kill_at_call, tag, number, 0)).statuses == [-signal.SIGKILL]
        resumed_from.append(faults.assert_resumes_from_a_whole_checkpoint(tag, str(number), flags, 1))
        assert_same_files(f"ck/{number}/{last_tag(tag)}", f"ck/whole/{last_tag(tag)}")
    assert resumed_from == sorted(resumed_from)
    assert set(resumed_from) == {1, 2}


@pytest.mark.parametrize("count", [2, pytest.param(200, marks=pytest.mark.long)])
def test_kills_at_random_moments_of_a_save(count):
    rng, tally = random.Random(count), Counter()
    for trial in range(count):
        layout, tag = LAYOUTS[trial % 5], ("2", BEST)[trial % 2]
        mode = layout + " --async-save" * (trial // 2 % 2)
        whole = f"whole-{trial % 10}"
        if not Path("ck", whole).exists():
            faults.run(tag, f"{layout} --experiment-name {whole}", 2, faults.every_validation_is_better).succeeded()
        victims = (0, 1) if trial // 4 % 2 else (rng.randrange(2),)
        outcome = faults.run(
            tag, f"{mode} --experiment-name {trial}", 2, partial(faults.kill_after, tag, rng.random(), victims)
        )
        assert -signal.SIGKILL in outcome.statuses
        assert 0 not in outcome.statuses
        tally[faults.assert_resumes_from_a_whole_checkpoint(tag, str(trial), mode, 2)] += 1
        assert_same_files(f"ck/{trial}/{last_tag(tag)}", f"ck/{whole}/{last_tag(tag)}")
    print(f"\n{count} kills; restarts by the iteration that they resumed from: {dict(tally)}")


def _disk_fills(victim):
    """The kernel refuses to let this rank's files grow, as on a full disk."""

    def fill():
        if int(os.environ["RANK"]) == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    faults.during_save("2", 2, fill)


@pytest.mark.parametrize(
    ("victim", "flags"),
    [(0, ""), (1, "--zero-stage 3"), (0, "--fsdp"), (1, "--async-save"), (0, "--async-save --train-iters 2")],
)
def test_a_full_disk_fails_every_rank_and_spares_the_earlier_checkpoint(victim, flags):
    pretrain(f"{faults.PRETRAIN} {flags}", 2, partial(_disk_fills, victim)).refused(
        "cannot save ck/glm/2", f"rank {victim}"
    )
    assert {path.name for path in Path("ck/glm").iterdir()} == {".lock", ".run.json", "1", TRACKER}
    assert NativeCheckpoint(locate("ck/glm")).record["iteration"] == 1


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGTERM, "--async-save"), (signal.SIGUSR1, "--zero-stage 2")])
def test_a_signal_to_one_rank_makes_all_save_and_exit(number, flags):
    flags = f"--train-iters 100000 --resume {flags}"
    with started(run_program, 2, "pretrain", pretrain_flags(flags)) as job:
        job.wait_for_output("iteration 2/")
        pretrain(flags).refused("in use by another job", job.processes[0].pid)
        os.kill(job.processes[1].pid, number)
        assert "A signal stopped the run" in job.finish().succeeded().output
    (tag,) = RunFolder("ck/glm").tags()
    assert logged("glm", "iteration")[-1] == int(tag)
    pretrain(f"{flags} --exit-interval 1", 2).succeeded()
    assert RunFolder("ck/glm").tags() == [tag, str(int(tag) + 1)]


def _own_disk_for_rank_one():
    run_folder.SHARING_TIMEOUT_SECONDS = 0.3
    if os.environ["RANK"] == "1":
        os.makedirs("other-node/ck/glm")
        os.chdir("other-node")


def test_a_folder_that_is_not_shared_is_refused_at_the_start():
    outcome = pretrain("--train-iters 2", 2, _own_disk_for_rank_one)
    outcome.refused("ck/glm is not shared", "rank 1")
    assert "iteration" not in outcome.output


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_pruning_removes_only_what_was_written_here(mode):
    flags = f"--train-iters 5 --save-interval 1 --keep-last 2 --resume {mode}"
    pretrain(f"{flags} --exit-interval 2").succeeded()
    Path("ck/glm/1/notes.txt").write_text("mine")
    pretrain(flags).succeeded()
    assert [path.name for path in Path("ck/glm/1").iterdir()] == ["notes.txt"]
    assert RunFolder("ck/glm").tags() == ["4", "5"]


def _log_disk_fills():
    if os.environ["RANK"] == "0":
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def test_a_full_disk_under_the_logs_fails_every_rank():
    pretrain("--train-iters 200", 2, _log_disk_fills).refused("cannot write to runs/glm")


def test_two_jobs_cannot_share_a_summary_folder():
    with started(run_program, 1, "pretrain", pretrain_flags("--train-iters 100000")) as job:
        job.wait_for_output("iteration 2/")
        pretrain("--train-iters 1 --save elsewhere").refused("runs/glm is in use by another job")

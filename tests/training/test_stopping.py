"""What Ctrl-C and other signals do at each stage of a run."""

import os
import pkgutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from mastercopy.runs.folder import RunFolder
from tests.support.launch import HIDDEN_GPUS, ROOT, started
from tests.support.programs import SHAPE, finetune, finetune_flags, logged, pretrain, pretrain_flags, run_program


def _stall_in(owner, name):
    def stall(*_, **__):
        Path(f"stalled-{os.environ['RANK']}").touch()
        time.sleep(600)

    setattr(pkgutil.resolve_name(owner), name, stall)


def _both_stalled():
    return len(list(Path().glob("stalled-*"))) == 2


def _signal_all(job, number):
    for process in job.processes:
        os.kill(process.pid, number)


def test_ctrl_c_through_a_script_saves_and_says_how_to_resume():
    options = f"{SHAPE} --train-data corpus.txt --train-iters 100000 --eval-iters 0 --log-interval 1"
    Path("config.sh").write_text(f'gpt_options="{options}"')
    environment = {**os.environ, **HIDDEN_GPUS, "PYTHON": sys.executable, "N_GPU": "2"}
    command = ["bash", ROOT / "scripts/pretrain_gpt2.sh", "config.sh"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stdout if line.startswith("iteration 2/"))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        output = process.stdout.read()
    (tag,) = RunFolder("checkpoints/pretrain").tags()
    assert logged("pretrain", "iteration")[-1] == int(tag)
    assert output.endswith(f"after iteration {tag}. Run the same command with --resume to continue.\n"), output
    assert process.returncode == 130


def test_a_second_ctrl_c_ends_a_stuck_run_at_once():
    stall = partial(_stall_in, "training.loop:Trainer", "step")
    with started(run_program, 2, "pretrain", pretrain_flags("--train-iters 9"), stall) as job:
        job.wait_until(_both_stalled)
        _signal_all(job, signal.SIGINT)
        job.wait_for_output("Press Ctrl-C again")
        time.sleep(0.7)  # or the second counts as an echo of the first
        _signal_all(job, signal.SIGINT)
        outcome = job.finish(timeout=5)
    assert outcome.statuses == [130, 130]
    assert outcome.output.count("A second Ctrl-C ended the run") == 1


@pytest.mark.parametrize(
    ("stage", "number", "words"),
    [
        ("__init__", signal.SIGTERM, "A signal (SIGTERM) ended the run during start-up"),
        ("report", signal.SIGINT, "Ctrl-C ended the run in its final evaluation"),
    ],
)
def test_a_signal_outside_training_says_what_happened(stage, number, words):
    flags = "--cloze-eval --epochs 1 --resume"
    stall = partial(_stall_in, "training.finetuning:Finetuning", stage)
    with started(run_program, 2, "finetune", finetune_flags(flags), stall) as job:
        job.wait_until(_both_stalled)
        _signal_all(job, number)
        outcome = job.finish(timeout=10)
    assert outcome.statuses == [128 + number] * 2
    assert outcome.output.count(words) == 1
    assert "Traceback" not in outcome.output
    assert not Path("runs/glm/test_results.json").exists()
    if stage == "report":
        assert "Final evaluation" in finetune(flags, 2).succeeded().output


def _interrupt_the_start():
    from training.run_log import RunLog

    start = RunLog.__init__

    def patched(*args):
        os.kill(os.getpid(), signal.SIGINT)
        start(*args)

    RunLog.__init__ = patched


def test_a_run_that_a_signal_has_ended_does_no_more_work():
    pretrain("--train-iters 2").succeeded()
    outcome = pretrain("--train-iters 1 --overwrite", 2, _interrupt_the_start)
    assert outcome.statuses == [130, 130]
    assert outcome.output.count("Ctrl-C") == 1
    assert [path.name for path in Path("ck/glm").glob("*/")] == ["2"]


@pytest.mark.parametrize("program", ["pretrain_gpt2", "commands.torchrun"])
def test_a_signal_while_the_libraries_load_says_what_happened(program):
    command = [sys.executable, "-X", "importtime", "-m", program]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if " torch" in line)
        process.send_signal(signal.SIGINT)
        output = process.stderr.read()
    assert output.endswith("Ctrl-C ended the run during start-up, before any training. Run the same command again.\n")
    assert process.returncode == 130

"""GPT-2 on CB on the GPU path: stopped by a signal or killed, resumed or restarted, and beside the CPU."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.support import RANKS, TP, needs, placed
from tests.support.launch import HAS_REAL_GPU, HIDDEN_GPUS, ROOT
from tests.support.programs import NO_DROPOUT, assert_same_files, logged, manifest
from tests.training.test_interrupting import ranks_of
from tests.training.test_launchers import address

SCRIPT = [
    ROOT / path for path in ("scripts/finetune_superglue.sh", "config_tasks/model_gpt2.sh", "config_tasks/task_cb.sh")
]
# A GPU draws other dropout masks than a CPU does.
FLAGS = f"--epochs 1 --pattern-id 4 --lr 5e-5 --initial-loss-scale 128 --log-interval 1 --resume {NO_DROPOUT}"


def finetune(name, data, flags="", stop_after=None):
    on_standin = name == "gpu" and not HAS_REAL_GPU
    command = [*[sys.executable, "-m", "tests.standin"] * on_standin, "bash", *SCRIPT]
    command += f"{FLAGS} --experiment-name {name} {flags}".split()
    environment = {**os.environ, "PYTHON": sys.executable, "N_GPU": str(RANKS), "DATA_ROOT": str(data)}
    environment |= HIDDEN_GPUS if name == "cpu" else {}
    lines = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as script:
        for line in script.stdout:
            lines.append(line)
            if line.startswith(f"iteration {stop_after}/"):
                script.terminate()
    assert stop_after or script.returncode == 0, "".join(lines)
    return "".join(lines)


def accuracy(name):
    return json.loads(Path("runs", name, "results.json").read_text())["accuracy"]


@pytest.mark.gpu
@pytest.mark.long
def test_gpt2_on_cb_is_stopped_resumes_under_zero_2_and_follows_the_cpu(shared):
    needs("deepspeed")
    data = shared / "data/superglue"
    assert "A signal stopped the run" in finetune("gpu", data, stop_after=6)
    stopped = len(logged("gpu", "loss"))
    assert f"after iteration {stopped}." in finetune("gpu", data, "--zero-stage 2")
    finetune("cpu", data)

    print(f"\nStopped after iteration {stopped}. Accuracy: {accuracy('gpu'):.1f}, and on the CPU {accuracy('cpu'):.1f}")
    for row in zip(logged("gpu", "iteration"), logged("gpu", "loss"), logged("cpu", "loss"), strict=True):
        print("{:3} {:.4f} {:.4f}".format(*row))
    assert stopped < 16
    assert logged("gpu", "skipped") == [0] * 16
    assert logged("gpu", "loss") == pytest.approx(logged("cpu", "loss"), abs=0.03)
    assert accuracy("gpu") == pytest.approx(accuracy("cpu"), abs=4)
    assert manifest("checkpoints/gpu/best")["widened"] == []


def under_torchrun(name, data, kill_after=None):
    """Two tensor-parallel ranks finetune for an epoch. With `kill_after`, one is killed in the step after that."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *f"--nproc_per_node 2 --max-restarts 2 {address()}".split(),
    ]
    command += [*["-m", "tests.standin"] * (not HAS_REAL_GPU), ROOT / "finetune_gpt2.py", "--data-dir", data / "CB"]
    flags = "--task CB --cloze-eval --pattern-id 4 --load-pretrained openai-community/gpt2 --fp16 --seq-length 256"
    flags += f" --lr 5e-5 --epochs 1 {placed(TP, global_batch=8)[1]} --deterministic --log-interval 1"
    flags += f" --save checkpoints --experiment-name {name} --resume"
    if kill_after:
        flags += f" --save-minutes {0.001 if HAS_REAL_GPU else 0.25}"  # so that it has a checkpoint by then
    lines = []
    with subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, text=True) as launcher:
        for line in launcher.stdout:
            lines.append(line)
            if line.startswith(f"iteration {kill_after}/"):
                os.kill(ranks_of(launcher)[-1], signal.SIGKILL)
                kill_after = None
    assert launcher.returncode == 0, "".join(lines)
    return "".join(lines)


@pytest.mark.gpu
@pytest.mark.long
def test_gpt2_on_cb_loses_a_tensor_parallel_rank_and_ends_with_the_weights_of_an_unbroken_run(shared):
    data = shared / "data/superglue"
    (continued,) = [line for line in under_torchrun("killed", data, 16).splitlines() if line.startswith("Continuing")]
    under_torchrun("unbroken", data)
    print(f"\n{continued} Accuracy: {accuracy('killed'):.1f}, and unbroken {accuracy('unbroken'):.1f}")
    assert_same_files("checkpoints/killed/best", "checkpoints/unbroken/best")
    assert logged("killed", "loss") == logged("unbroken", "loss")

"""GPT-2 on CB through the script: stopped by a signal on the GPU path, resumed under ZeRO-2, and beside the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.support import RANKS, needs
from tests.support.launch import HAS_REAL_GPU, HIDDEN_GPUS, ROOT
from tests.support.programs import NO_DROPOUT, logged, manifest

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

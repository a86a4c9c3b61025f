"""The real launchers, as users type them."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.launch import HIDDEN_GPUS, ROOT, free_port
from tests.support.programs import assert_same_files, finetune_flags, logged, pretrain, pretrain_flags

PRETRAIN = str(ROOT / "pretrain_gpt2.py")


def start(launcher, program, flags):
    command = [sys.executable, "-m", *launcher.split(), *program, *shlex.split(flags)]
    environment = {**os.environ, **HIDDEN_GPUS, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=200)
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


def address():
    return f"--master_addr 127.0.0.1 --master_port {free_port()}"


def test_torch_distributed_launch():
    flags = finetune_flags("--cloze-eval --fp16 --epochs 1 --distributed-backend nccl")
    output = output_of(
        start(f"torch.distributed.launch --nproc_per_node 2 {address()}", [str(ROOT / "finetune_gpt2.py")], flags)
    )
    assert output.count("ends with the validation split") == 1
    assert output.count("using gloo") == 1
    assert json.loads(Path("runs/glm/test_results.json").read_text())["type"] == "test"


def test_two_launchers_as_two_nodes_train_save_and_resume_as_one():
    flags = "--train-iters 4 --bf16 --resume"
    pretrain(f"{flags} --experiment-name one", 2).succeeded()
    for _ in range(2):
        launcher = f"torch.distributed.run --nnodes 2 --nproc_per_node 1 {address()}"
        nodes = [
            start(
                f"{launcher} --node_rank {node} -m",
                ["mastercopy", "pretrain"],
                pretrain_flags(f"{flags} --exit-interval 2"),
            )
            for node in range(2)
        ]
        first, second = map(output_of, nodes)
        assert "Saved" in first
        assert "iteration" not in second
    assert_same_files("ck/glm/4", "ck/one/4")


def test_the_deepspeed_launcher_with_a_2021_style_file():
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 2, "contiguous_gradients": False, "overlap_comm": True, "cpu_offload": True},
        "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 7},
        "optimizer": {"type": "Adam", "params": {"lr": 0.003, "betas": [0.9, 0.95]}},
    }
    Path("ds.json").write_text(json.dumps(config))
    flags = pretrain_flags("--train-iters 2 --lr-decay-style constant --deepspeed --deepspeed_config ds.json")
    assert "ds.json overrides --lr" in output_of(
        start(f"deepspeed.launcher.runner --num_gpus 2 {address()}", [PRETRAIN], flags)
    )
    assert (logged("glm", "lr"), logged("glm", "loss_scale")) == ([0.003] * 2, [128] * 2)
    assert json.loads(Path("ck/glm/2/manifest.json").read_text())["record"]["progress"]["samples"] == 24


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, PRETRAIN, *shlex.split(pretrain_flags("--train-iters 3"))]
    subprocess.run(
        command, stdout=theirs, check=True, timeout=100, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    shown = b""
    while b"3/3" not in shown:
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert b"tokens/s" in shown
    assert b"iteration 1/3" not in shown

"""The real launchers, as users type them."""

import json
import os
import pty
import shlex
import socket
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mpu
from arguments import get_args
from mastercopy.runtime import ranks
from pretrain_gpt2 import initialize_distributed
from tests.support import spies
from tests.support.launch import HIDDEN_GPUS, ROOT, free_port, launch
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


def read_until(process, beginning):
    output = ""
    for line in process.stdout:
        if line.startswith(beginning):
            return
        output += line
    pytest.fail(f"no line begins with {beginning!r}:\n{output}")


def address():
    return f"--master_addr 127.0.0.1 --master_port {free_port()}"


def test_a_reserved_port_goes_to_no_other_socket_than_its_server():
    port = free_port()
    for _ in range(50_000):  # Linux draws from about 7,000 ports
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] != port
    assert dist.TCPStore("127.0.0.1", port, is_master=True).port == port


def test_torch_distributed_launch():
    flags = finetune_flags("--cloze-eval --fp16 --epochs 1 --distributed-backend nccl")
    output = output_of(
        start(f"torch.distributed.launch --nproc_per_node 2 {address()}", [str(ROOT / "finetune_gpt2.py")], flags)
    )
    assert output.count("ends with the validation split") == 1
    assert output.count("using gloo") == 1
    assert json.loads(Path("runs/glm/test_results.json").read_text())["type"] == "test"


@pytest.mark.long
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


@pytest.mark.long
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


def _rank_1_is_slow(where):
    if os.environ["RANK"] == "1":
        spies.after(where, lambda _: time.sleep(6))


@pytest.mark.parametrize(("where", "layout"), [("__init__", ""), ("step", "--model-parallel-size 2")])
def test_a_rank_waits_for_as_long_as_it_is_told(where, layout):
    outcome = pretrain(f"--train-iters 1 --timeout-minutes 0.05 {layout}", 2, partial(_rank_1_is_slow, where))
    assert outcome.statuses == [1, 1]
    assert "error: another rank did not answer for 0.05 minute(s)" in outcome.outputs[0]
    assert "--timeout-minutes" in outcome.outputs[0]


def _timeouts(own_minutes, flags):
    if own_minutes:
        dist.init_process_group("gloo", timeout=timedelta(minutes=own_minutes))
    initialize_distributed(get_args(["--model-parallel-size", "2", *flags]))
    groups = [mpu.get_data_parallel_group(), mpu.get_model_parallel_group(), dist.group.WORLD]
    groups += [ranks.group(ranks.MAIN), ranks.group(ranks.BACKGROUND)]
    ranks.all_sum(0)  # a rank that ended now could leave the other still connecting
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 60 for group in groups]


@pytest.mark.parametrize(("own_minutes", "flags"), [(None, ["--timeout-minutes", "240"]), (240, [])])
def test_every_group_takes_the_timeout_of_the_flag_or_of_a_scripts_own_group(own_minutes, flags):
    assert launch(_timeouts, 2, own_minutes, flags).succeeded().values[0] == [240] * 5


def _another_deepspeed(version):
    import deepspeed

    deepspeed.__version__ = version


def test_a_deepspeed_that_applies_nan_steps_is_refused_and_an_untested_one_is_named():
    for version in ("0.18.9", "0.19.7+abc123"):
        outcome = pretrain("--train-iters 1 --zero-stage 2", 2, partial(_another_deepspeed, version))
        outcome.refused(version, "NaN", "deepspeed==0.20.3")
    outcome = pretrain("--train-iters 1 --zero-stage 2", 2, partial(_another_deepspeed, "0.19.8")).succeeded()
    assert outcome.output.count("0.19.8 is not the tested") == 1


def _without_tensorboardx():
    sys.modules["tensorboardX.event_file_writer"] = None


def test_a_run_goes_on_without_tensorboardx():
    assert "no TensorBoard events" in pretrain("--train-iters 2", 1, _without_tensorboardx).succeeded().output
    assert logged("glm", "iteration") == [1, 2]

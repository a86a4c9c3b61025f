"""A GPU that cannot do the job ends in one error with a remedy: never in a traceback, or in a run on the CPU."""

import ctypes
import json
import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

import commands
from mastercopy.runtime import device
from tests.gpu.support import FP16, needs
from tests.support.launch import launch, on_gpus
from tests.support.programs import finetune, finetune_flags, logged, pretrain, pretrain_flags, tool
from training import hardware

NVML = "int nvmlInit_v2() { return STATUS; } int nvmlDeviceGetCount_v2(unsigned *n) { *n = COUNT; return 0; }"
ON_PURPOSE = 'CUDA_VISIBLE_DEVICES=""'


def driver(count=1, status=0):
    """Build a library that answers as NVIDIA's does. Once it is loaded, a rank finds it by its name."""
    library = Path(f"nvml-{count}-{status}.so").absolute()
    flags = f"-shared -fPIC -xc - -Wl,-soname,libnvidia-ml.so.1 -DCOUNT={count} -DSTATUS={status} -o".split()
    subprocess.run(["gcc", *flags, library], input=NVML, text=True, check=True)
    return library


def _on_a_machine(library, visible="99"):
    """No machine has a GPU 99, so PyTorch finds none even beside a real one."""
    ctypes.CDLL(library)
    hardware._PCI_DEVICES = Path("pci")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _command(prepare, line):
    prepare()
    commands.main(line.split())


def test_no_program_falls_back_to_the_cpu_but_the_tools_work():
    finetune("--epochs 1").succeeded()
    machine = partial(_on_a_machine, driver())
    for ranks, line in [
        (2, f"pretrain {pretrain_flags('--train-iters 1 --experiment-name new')}"),
        (1, f"finetune {finetune_flags('--epochs 1 --experiment-name new')}"),
        (1, "predict ck/glm cb/val.jsonl"),
        (1, "generate --load-pretrained ck/glm --prompt a[MASK]"),
        (2, "selftest --json"),
    ]:
        outcome = launch(_command, ranks, machine, line)
        outcome.refused("NVIDIA GPU", ON_PURPOSE)
    assert json.loads(next(line for line in outcome.output.splitlines() if line[:1] == "{"))["passed"] is False
    for line in ("inspect ck/glm", "verify ck/glm", "export ck/glm exported --format glm"):
        launch(_command, 1, machine, line).succeeded()


def test_the_cpu_can_be_asked_for():
    pretrain("--train-iters 1", 1, partial(_on_a_machine, driver(), "")).succeeded()
    assert tool("verify", "ck/glm")["whole"]


def _is_refused(library, visible):
    _on_a_machine(library, visible)
    hardware.refuse_unusable_gpu()


@pytest.mark.parametrize(
    ("count", "status", "card", "visible", "is_refused"),
    [
        pytest.param(1, 0, None, "-1", False, id="hidden"),
        pytest.param(0, 18, None, "99", True, id="a driver upgraded without a restart"),
        pytest.param(0, 9, ("0x030200", None), "99", True, id="no driver"),
        pytest.param(0, 9, ("0x030000", "nouveau"), "99", True, id="another driver"),
        pytest.param(0, 0, ("0x030200", "nvidia"), "99", False, id="another job's GPU"),
        pytest.param(0, 9, ("0x040300", None), "99", False, id="NVIDIA's sound device"),
    ],
)
def test_which_machines_count_as_having_a_gpu(count, status, card, visible, is_refused):
    if card:
        slot = Path("pci/0000:01:00.0")
        slot.mkdir(parents=True)
        (slot / "vendor").write_text("0x10de\n")
        (slot / "class").write_text(f"{card[0]}\n")
        if card[1]:
            (slot / "driver").symlink_to(f"../../drivers/{card[1]}")
    assert ("NVIDIA GPU" in launch(_is_refused, 1, driver(count, status), visible).output) == is_refused


TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver by..."


@pytest.mark.parametrize(
    ("build", "complaint", "words"),
    [
        (None, "", ["built without CUDA", "Install a CUDA build"]),
        ("13.0", TOO_OLD, ["too old (found version 12080). Install a driver for CUDA 13.0", "cu126"]),
        ("13.0", "No CUDA GPUs are available", ["CUDA_VISIBLE_DEVICES=99"]),
    ],
)
def test_each_cause_has_its_remedy(build, complaint, words, monkeypatch):
    def start():
        raise RuntimeError(complaint)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "init", start)
    assert [word for word in words if word not in str(device.unusable_gpu_error())] == []


# These two pose as older GPUs, which only the stand-in can do.


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["", "--zero-stage 3"])
def test_a_t4_refuses_bf16_and_trains_in_fp16(engine, monkeypatch):
    needs(*["deepspeed"] * bool(engine))
    monkeypatch.setenv("STANDIN_SM", "75")
    with on_gpus(real=False):
        pretrain(f"--train-iters 1 --bf16 {engine}", 2).refused("--bf16 needs an Ampere", "--fp16")
        pretrain(f"--train-iters 1 {FP16} {engine}").succeeded()
        generating = "generate --load-pretrained ck/glm --prompt a[MASK] --bf16"
        launch(commands.main, 1, generating.split()).refused("--bf16 needs an Ampere")
    assert logged("glm", "skipped") == [0]


@pytest.mark.gpu
def test_a_v100_is_told_which_build_has_its_kernels(monkeypatch):
    monkeypatch.setenv("STANDIN_SM", "70")
    with on_gpus(real=False):
        pretrain("--train-iters 1", 2).refused("no kernels", "capability 7.0", "cu126", ON_PURPOSE)

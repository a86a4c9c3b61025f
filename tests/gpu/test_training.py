"""Every layout on the GPU path: it trains as the CPU does, saves in both ways, and resumes."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from mastercopy.checkpoint import shares
from mastercopy.live.wrappers import unwrap
from mastercopy.runs.folder import RunFolder
from tests.conftest import write_data
from tests.gpu.support import FP16, RANKS, SHAPE, TP, needs, placed, tolerance
from tests.support import spies
from tests.support.launch import HAS_REAL_GPU, on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    assert_same_files,
    logged,
    manifest,
    moments,
    pretrain,
    relative_error,
    same_bits,
    tool,
    weights,
)
from training.checkpointer import Checkpointer

pytestmark = pytest.mark.gpu

STEPS = f"--train-iters 4 --lr 1e-3 {NO_DROPOUT} --gradient-accumulation-steps 2 --eval-iters 0"
SOURCES = {
    "half": "--load-pretrained {base}/half --num-attention-heads 2 --tokenizer-type ByteTokenizer",
    "frozen": "--load-pretrained {base}/ck/glm/2 --freeze-transformer --tune-prefix-layers 1 --checkpoint-activations",
}
LAYOUTS = ["", TP, *(f"--zero-stage {stage}" for stage in range(4))]
LAYOUTS += ["--zero-stage 2 --cpu-optimizer", "--zero-stage 3 --cpu-optimizer"]
PRECISIONS = [FP16, "--bf16", ""]
# Each layout meets each source, and each source and each ZeRO stage meets two or three precisions.
CASES = [
    pytest.param(
        layout,
        source,
        PRECISIONS[(row + 2 * column) % 3] if layout != "--zero-stage 0" else PRECISIONS[column],
        marks=[pytest.mark.long] * (source == "frozen" and layout not in ("", TP, "--zero-stage 3")),
    )
    for row, layout in enumerate(LAYOUTS)
    for column, source in enumerate(SOURCES)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A trained model, its export in fp16, and the CPU's run from each."""
    folder, before = tmp_path_factory.mktemp("base"), Path.cwd()
    write_data(folder)
    os.chdir(folder)
    pretrain("--train-iters 2 --lr 1e-3 --make-vocab-size-divisible-by 128", shape=f"--block-lm {SHAPE}").succeeded()
    tool("export", "ck/glm/2", "half", "--format", "glm", "--dtype", "fp16")
    for name, start in SOURCES.items():
        pretrain(f"{STEPS} {start.format(base=folder)} --experiment-name {name}", shape="").succeeded()
    os.chdir(before)
    return folder


def _saving_both_ways():
    """Each checkpoint is written as the loop waits, and again in the background. Tensors go in several pieces."""
    shares.PIECE_VALUES = 5000
    save, devices = Checkpointer.save, []

    def twice(saver, *args, **keywords):
        devices.extend(str(parameter.device.type) for parameter in unwrap(saver.state.model).parameters())
        save(saver, *args, **keywords)
        blocking = saver.args, saver.folder
        saver.args, saver.folder = replace(saver.args, async_save=True), RunFolder("ck/background")
        save(saver, str(saver.progress.iteration))
        saver.wait()
        saver.args, saver.folder = blocking

    Checkpointer.save = twice
    return devices


@pytest.mark.parametrize(("layout", "source", "precision"), CASES)
def test_a_run_follows_the_cpu_saves_in_both_ways_and_resumes(base, layout, source, precision):
    ranks, layout = placed(layout)
    flags = f"{STEPS} {SOURCES[source].format(base=base)} {layout} {precision} --resume --exit-interval 2"
    for iteration in (2, 4):
        with on_gpus():
            outcome = pretrain(flags, ranks, _saving_both_ways, shape="").succeeded()
        assert "cpu" not in outcome.values[0]
        assert_same_files(f"ck/glm/{iteration}", f"ck/background/{iteration}")

    assert logged("glm", "loss") == pytest.approx(logged(base / "runs" / source, "loss"), rel=tolerance(precision))
    assert relative_error(moments("ck/glm/4"), moments(base / "ck" / source / "4")) < 3 * tolerance(precision)
    assert manifest("ck/glm/4")["widened"] == []
    before, after = weights(base / "ck/glm/2"), weights("ck/glm/4")
    for name, value in after.items():
        if source == "frozen" and ".layers.0." not in name:
            assert same_bits(value, before[name]), name
        else:
            assert not torch.equal(value.half().float(), value), name


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("stage", "more"), [(2, ""), (3, "--freeze-transformer --tune-prefix-layers 1")])
def test_a_save_of_half_loaded_or_frozen_tensors_in_several_pieces_ends(stage, more, monkeypatch):
    needs("deepspeed")
    monkeypatch.setenv("STANDIN_PATIENCE", "15")
    wide = "--hidden-size 32 --make-vocab-size-divisible-by 262144" if stage == 2 else "--hidden-size 1024"
    shape = f"--block-lm {SHAPE} --num-layers 1 {wide}"
    pretrain("--train-iters 0 --eval-iters 0 --experiment-name wide", shape=shape).succeeded()
    tool("export", "ck/wide", "half", "--format", "glm", "--dtype", "fp16")
    flags = f"--load-pretrained half --train-iters 1 --eval-iters 0 --batch-size 1 {FP16} --zero-stage {stage} {more}"
    with on_gpus():
        pretrain(flags, 2, shape=shape).succeeded()
    assert tool("verify", "ck/glm/1")["whole"]
    assert max(moment.numel() for moment in moments("ck/glm/1").values()) > 2 * shares.PIECE_VALUES


def _overflow_once():
    spies.poison("transformer.layers.1.mlp.dense_h_to_4h.weight", {3}, RANKS - 1)


@pytest.mark.parametrize(
    "layout",
    [
        FP16,
        f"{TP} --bf16 --checkpoint-activations",
        f"--zero-stage 3 {FP16}",
        pytest.param("--zero-stage 1", marks=pytest.mark.long),
        pytest.param(f"--fsdp {FP16} --async-save", marks=pytest.mark.long),
    ],
)
def test_a_deterministic_run_resumes_to_the_last_bit(layout, monkeypatch):
    monkeypatch.setenv("STANDIN_ATOMICS", "1")
    ranks, layout = placed(layout)
    flags = f"--train-iters 4 --save-interval 1 --eval-iters 0 {layout} --deterministic"
    flags += " --min-scale 64"  # each halving down to there is one more try
    run = partial(pretrain, ranks=ranks, prepare=_overflow_once, shape=f"--block-lm {SHAPE}")
    with on_gpus():
        run(f"{flags} --experiment-name whole").succeeded()
        run(f"{flags} --load ck/whole/2").succeeded()
    assert logged("whole", "skipped") == [0, 0, 1, 0]
    assert logged("glm", "loss") == logged("whole", "loss")[2:]
    assert_same_files("ck/glm/4", "ck/whole/4")


@pytest.mark.skipif(HAS_REAL_GPU, reason="so small a run may well repeat on a real GPU")
def test_without_the_flag_it_does_not(monkeypatch):
    monkeypatch.setenv("STANDIN_ATOMICS", "1")
    with on_gpus():
        for name in ("one", "other"):
            pretrain(f"--train-iters 2 --eval-iters 0 {FP16} --experiment-name {name}").succeeded()
    assert 0 < relative_error(moments("ck/one/2"), moments("ck/other/2")) < 1e-2


def test_a_checkpoint_passes_between_the_cpu_and_gpus(base):
    ranks, layout = placed("")
    with on_gpus():
        pretrain(f"--load {base}/ck/glm/2 --train-iters 2 {layout} --bf16", ranks, shape="").succeeded()
    pretrain("--load ck/glm/2 --train-iters 2 --experiment-name back", shape="").succeeded()
    assert_same_files("ck/back/2", base / "ck/glm/2")

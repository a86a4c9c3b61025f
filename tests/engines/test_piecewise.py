"""The update in pieces: it is the whole update, and never holds all gradients in fp32."""

import os
from functools import partial

import pytest
import torch

from engines import piecewise
from mastercopy.runtime.device import current_device
from tests.gpu.support import FP16, RANKS, SHAPE, TP, needs
from tests.support import spies
from tests.support.exact import run
from tests.support.launch import HAS_REAL_GPU, on_gpus
from tests.support.programs import logged, moments, pretrain_flags, relative_error


def _small_pieces():
    piecewise._CPU_PIECE_VALUES = 1000


def _whole():
    piecewise.PiecewiseUpdate.suits = staticmethod(lambda _: False)


def test_it_takes_the_steps_of_the_whole_update():
    layouts = [
        "",
        f"{FP16} --fp32-layernorm",
        f"--bf16 {TP}",
        f"{FP16} --gradient-accumulation-steps 2 --clip-grad 0",
        f"--bf16 {TP} --gradient-accumulation-steps 2",
    ]
    line = f"pretrain {pretrain_flags('--train-iters 1 --eval-iters 0')}"
    for name, prepare in {"pieces": _small_pieces, "whole": _whole}.items():
        lines = [f"{line} {flags} --experiment-name {name}{number}" for number, flags in enumerate(layouts)]
        run(*lines, ranks=2, prepare=prepare).succeeded()
    for number in range(len(layouts)):
        assert logged(f"pieces{number}", "grad_norm") == pytest.approx(logged(f"whole{number}", "grad_norm"), rel=1e-6)
        assert relative_error(moments(f"ck/pieces{number}/1"), moments(f"ck/whole{number}/1")) < 1e-6


def _broken_kernel():
    from ops import triton_adam

    update = triton_adam.update
    if int(os.environ["RANK"]) == RANKS - 1:
        triton_adam.update = lambda weights, group, unscale: update(weights, group, 1.001 * unscale)


@pytest.mark.gpu
def test_on_a_gpu_one_pass_takes_the_same_step_and_no_rank_uses_it_if_it_is_wrong_on_one():
    needs("triton")
    layouts = [f"{FP16} --fp32-layernorm", "--bf16 --gradient-accumulation-steps 2"]
    line = f"pretrain {pretrain_flags('--train-iters 1 --eval-iters 0')}"
    for name, prepare in {"kernel": None, "broken": _broken_kernel}.items():
        lines = [f"{line} {flags} --experiment-name {name}{number}" for number, flags in enumerate(layouts)]
        with on_gpus():
            output = run(*lines, ranks=RANKS, prepare=prepare).succeeded().output
        assert (f"Triton's AdamW fails on rank {RANKS - 1} (" in output) == (name == "broken")
    for number in range(len(layouts)):
        error = relative_error(moments(f"ck/kernel{number}/1"), moments(f"ck/broken{number}/1"))
        assert error < (1e-2 if HAS_REAL_GPU else 1e-6)  # a real GPU's backward pass does not repeat its bits


def _peak_bytes_for_a_parameter(update):
    """In the second step, when the moments exist. The batch is tiny, so its activations hardly count."""
    piecewise._GPU_PIECE_VALUES = 1 << 16  # as small beside this model as the real size is beside a real one
    update()
    runtime = torch.get_device_module(current_device())
    seen = []

    def measure(trainer):
        seen.append(runtime.max_memory_allocated() / sum(each.numel() for each in trainer.engine.model.parameters()))
        runtime.reset_peak_memory_stats()

    spies.after("step", measure)
    return seen


@pytest.mark.gpu
@pytest.mark.skipif(HAS_REAL_GPU, reason="cuBLAS's workspace would outweigh so small a model")
@pytest.mark.parametrize(
    ("ranks", "flags", "update", "least", "most"),
    [
        (1, "", _small_pieces, 16, 16.5),
        (RANKS, "", _small_pieces, 16, 16.5),
        (1, "--gradient-accumulation-steps 2", _small_pieces, 18, 18.5),
        (RANKS, "--gradient-accumulation-steps 2", _small_pieces, 18, 18.5),
        (1, "", _whole, 20, 20.5),
    ],
)
def test_a_parameter_takes_16_bytes_at_the_peak(ranks, flags, update, least, most):
    flags += " --train-iters 2 --eval-iters 0 --bf16 --num-layers 6 --seq-length 4 --batch-size 1 --no-save"
    with on_gpus():
        prepare = partial(_peak_bytes_for_a_parameter, update)
        by_rank = run(f"pretrain {pretrain_flags(flags, SHAPE)}", ranks=ranks, prepare=prepare).succeeded().values
    assert all(least <= second <= most for _, second in by_rank), by_rank

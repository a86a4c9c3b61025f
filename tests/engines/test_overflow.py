"""An fp16 step that overflows is run again at a lower scale."""

import shutil
from contextlib import nullcontext
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import mpu
from fp16 import FP16_Module
from tests.gpu.support import RANKS, needs
from tests.support import spies
from tests.support.launch import HAS_REAL_GPU, on_gpus, on_ranks
from tests.support.programs import assert_same_files, finetune, logged, manifest, pretrain

TOO_HIGH = f"--fp16 --initial-loss-scale {2**30}"
TP = "--model-parallel-size 2"


@pytest.mark.parametrize(
    "layout",
    ["--batch-size 4", pytest.param(f"--batch-size 8 {TP}", marks=pytest.mark.long), "--batch-size 4 --zero-stage 3"],
)
def test_a_few_shot_run_makes_every_update_of_its_fp32_twin(shared, layout):
    shutil.copy(shared / "data/fewglue/CB/train.jsonl", "cb")
    flags = f"{layout} --epochs 1 --lr 3e-3 --resume"
    finetune(f"{flags} --experiment-name twin", 2).succeeded()
    outcome = finetune(f"{flags} {TOO_HIGH} --experiment-name whole", 2).succeeded()
    assert logged("whole", "skipped") == [0] * 4
    assert logged("whole", "retries")[0] > 10
    assert f"{logged('whole', 'retries')[0]} retries" in outcome.output
    assert {scalars["step"] for scalars in manifest("ck/whole/best")["optimizer_scalars"].values()} == {4}
    for field in ("loss", "grad_norm"):
        assert logged("whole", field) == pytest.approx(logged("twin", field), rel=0.01)
    assert logged("whole", "lr") == logged("twin", "lr")

    for _ in range(2):
        finetune(f"{flags} {TOO_HIGH} --exit-interval 2", 2).succeeded()
    assert_same_files("ck/glm/best", "ck/whole/best")
    for field in ("loss", "loss_scale", "retries"):
        assert logged("glm", field) == logged("whole", field)


@pytest.mark.parametrize(
    ("layout", "is_on_gpus"),
    [
        ("--zero-stage 2", False),
        ("--fsdp --fsdp-shard-size 1", False),
        pytest.param(f"{TP} --checkpoint-activations", True, marks=pytest.mark.gpu),
        *(
            pytest.param(layout, is_on_gpus, marks=[pytest.mark.long, *[pytest.mark.gpu] * is_on_gpus])
            for layout in ("", "--zero-stage 0", "--zero-stage 1", "--zero-stage 3 --cpu-optimizer", "--fsdp")
            for is_on_gpus in (False, True)
        ),
    ],
)
def test_the_tries_that_overflowed_leave_no_trace(layout, is_on_gpus):
    """The witness starts at the scale that the other run has to find, so it draws its dropout masks only once."""
    flags = f"{layout} --train-iters 2 --gradient-accumulation-steps 2 --hidden-dropout 0.3 --eval-iters 0"
    flags += " --deterministic" * (is_on_gpus and HAS_REAL_GPU) + " --distributed-backend gloo" * (RANKS == 1)
    needs(*["deepspeed"] * ("zero" in layout))
    with on_gpus() if is_on_gpus else nullcontext():
        pretrain(f"{flags} --fp16 --initial-loss-scale {2**21}", 2).succeeded()
        found = logged("glm", "loss_scale")[0]
        assert found < 2**20
        pretrain(f"{flags} --fp16 --initial-loss-scale {found} --experiment-name witness", 2).succeeded()
    assert (logged("witness", "retries")[0], 2 ** logged("glm", "retries")[0]) == (0, 2**21 / found)
    assert_same_files("ck/glm/2", "ck/witness/2")


def test_a_step_that_no_scale_cures_is_skipped_and_leaves_the_scale():
    overflow = partial(spies.poison, "word_embeddings.weight", {2})
    outcome = pretrain("--train-iters 3 --fp16 --initial-loss-scale 64", 1, overflow).succeeded()
    assert "iteration 2 is skipped" in outcome.output
    assert logged("glm", "skipped") == [0, 1, 0]
    assert logged("glm", "loss_scale")[2] == 64


def test_skipping_can_be_asked_for_and_says_when_nothing_was_learnt():
    outcome = finetune(f"--epochs 1 --batch-size 8 {TOO_HIGH} --on-overflow skip").succeeded()
    assert logged("glm", "skipped") == [1, 1, 1]
    assert logged("glm", "loss_scale") == [2**30, 2**30, 2**29]
    assert "nothing was learnt" in outcome.output


def test_a_run_whose_steps_have_a_rate_of_zero_says_so():
    assert "nothing was learnt" in finetune("--epochs 1 --batch-size 21 --lr 0").succeeded().output


def test_untrained_weights_do_not_stay_the_best():
    overflow = partial(spies.poison, "word_embeddings.weight", {1})
    finetune("--epochs 2 --batch-size 21 --lr 1e-9 --fp16 --initial-loss-scale 4", 1, overflow).succeeded()
    assert manifest("ck/glm/best")["record"]["iteration"] == 2
    assert '"epoch": 1' in Path("runs/glm/results.json").read_text()


class _Stock(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 16))
        self.recompute = recompute

    def forward(self, inputs):
        return self.recompute(self.layers, inputs)


def _nested(outer, inner, function, inputs):
    return outer(partial(inner, function), inputs)


def _recomputed_gradients():
    """The output is linear in the last weight, so the gradient must predict it: no run without recomputing is used."""
    mpu.initialize_model_parallel(1)
    errors = []
    stock = torch.utils.checkpoint.checkpoint
    kinds = [mpu.checkpoint, partial(stock, use_reentrant=True), partial(stock, use_reentrant=False)]
    for recompute in (*kinds, *(partial(_nested, *pair) for pair in permutations(kinds, 2))):
        mpu.model_parallel_cuda_manual_seed(0)
        model = FP16_Module(_Stock(recompute))
        last = model.module.layers[2]
        total = model(torch.randn(8, 16, requires_grad=True)).square().sum()
        total.backward()
        predicted = sum((each.grad.float() * each.float()).sum() for each in (last.weight, last.bias)) / 2
        errors.append(abs(float(predicted.detach() / total.detach()) - 1))
    return errors


def test_stock_layers_are_recomputed_with_the_masks_of_their_forward_pass():
    (errors,) = on_ranks(_recomputed_gradients, 1)
    assert max(errors) < 5e-3


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu])
def test_a_frozen_part_is_not_taken_for_a_recomputed_one(context):
    def run(layers, inputs):
        with context():
            return layers(inputs)

    model, inputs = FP16_Module(_Stock(run), round_weights=False).eval(), torch.randn(8, 16)
    found = model(inputs)
    model.module.recompute = lambda layers, inputs: layers(inputs)
    assert torch.equal(found, model(inputs))

"""Whole runs on GPUs. The other launches hide them, so that bit-exact comparisons hold on any machine."""

import pytest
import torch

from tests.support import launch, spies
from tests.support.programs import NO_DROPOUT, assert_same_tensors, finetune, logged, pretrain, weights

LAYOUTS = [(1, ""), (1, "--zero-stage 2 --cpu-optimizer"), (1, "--zero-stage 3"), (2, ""), (2, "--zero-stage 3")]


@pytest.mark.parametrize("precision", ["", "--fp16 --initial-loss-scale 256", "--bf16"])
@pytest.mark.parametrize(("ranks", "layout"), [*LAYOUTS, (2, "--model-parallel-size 2")])
def test_a_run_on_gpus_saves_its_masters_resumes_and_follows_the_cpu(ranks, layout, precision, monkeypatch):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPU(s)")
    size = 2 if "model-parallel" in layout else 1
    flags = f"--train-iters 4 --lr 1e-3 {NO_DROPOUT}"
    pretrain(f"{flags} --batch-size 4 --experiment-name cpu").succeeded()
    monkeypatch.setattr(launch, "HIDDEN_GPUS", {})
    flags += f" {layout} {precision} --batch-size {4 * size // ranks} --resume --exit-interval 2 --async-save"
    pretrain(flags, ranks).succeeded()
    masters = pretrain(flags, ranks, spies.live_masters).succeeded().values
    assert_same_tensors(weights("ck/glm/4"), spies.join_shards(masters[:size], 263))
    assert logged("glm", "loss") == pytest.approx(logged("cpu", "loss"), rel=1e-2 if precision else 1e-4)
    tuning = f"--load-pretrained ck/glm --epochs 1 --checkpoint-activations --experiment-name cb {layout} {precision}"
    assert "accuracy" in finetune(tuning, ranks).succeeded().output

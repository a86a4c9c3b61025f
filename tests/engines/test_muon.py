"""`--optimizer muon`: PyTorch's own Muon is the witness, and every layout takes the same steps."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from arguments import get_args
from engines import muon
from mastercopy.live.wrappers import unwrap
from ops import dispatch
from tests.gpu.support import RANKS, TP, needs
from tests.support import spies, zoo
from tests.support.exact import assert_same_runs, run
from tests.support.launch import on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    SHAPE,
    assert_same_files,
    finetune_flags,
    logged,
    manifest,
    moments,
    pretrain_flags,
    relative_error,
    weights,
)
from train_utils import setup_model_and_optimizer

MUON = "--optimizer muon --global-batch-size 6 --batch-size 2 --weight-decay 0.1"
STEPS = f"pretrain {pretrain_flags(f'{MUON} --train-iters 4 --save-interval 1 --eval-iters 0')}"


def _gradients():
    """What the optimizer is given in each step, by name."""
    seen = []

    def install(trainer):
        names = {weight: name for name, weight in unwrap(trainer.engine.model).named_parameters()}
        step = trainer.engine.optimizer.optimizer.step

        def recording():
            seen.append({name: weight.grad.clone() for weight, name in names.items()})
            step()

        trainer.engine.optimizer.optimizer.step = recording

    spies.after("__init__", install)
    return seen


def test_it_is_pytorchs_muon_on_each_of_q_k_and_v_and_adamw_on_the_rest():
    (steps,) = run(f"{STEPS} --lr-decay-style constant", prepare=_gradients).succeeded().values
    run(f"{STEPS} --train-iters 0 --experiment-name start").succeeded()
    start = weights("ck/start/0")
    parts = {name: list(value.clone().chunk(3 if "query_key_value.w" in name else 1)) for name, value in start.items()}
    matrices = [name for name in parts if ".layers." in name and start[name].dim() == 2]
    groups = [
        {"params": parts[name], "weight_decay": 0.1 * (start[name].dim() == 2)} for name in parts.keys() - matrices
    ]
    settings = {"lr": 1e-2, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    theirs = torch.optim.Muon([each for name in matrices for each in parts[name]], **settings)
    adam = torch.optim.AdamW(groups, lr=1e-2)
    for gradients in steps:
        for name, own in parts.items():
            for part, gradient in zip(own, gradients[name].chunk(len(own)), strict=True):
                part.grad = gradient
        theirs.step()
        adam.step()
    assert len(matrices) == 8
    for name, found in weights("ck/glm/4").items():
        wanted = torch.cat(parts[name]) - start[name]
        assert (found - start[name] - wanted).norm() <= (0.05 if name in matrices else 1e-4) * wanted.norm(), name
    kept = {name.rpartition(".")[0] for name in moments("ck/glm/4") if name.endswith(".momentum_buffer")}
    assert kept == set(matrices)


@pytest.mark.parametrize("shape", [(5, 7, 30), (2, 30, 7), (1, 16, 16)])
def test_a_step_has_its_matrixs_singular_vectors_and_about_adams_size(shape, device):
    matrices = torch.randn(shape) + 4 * torch.eye(*shape[1:])
    found = muon.orthogonalise(matrices.to(device) * 1e-6).cpu()
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ found @ right.mT / (0.2 * max(shape[1:]) ** 0.5)
    assert (values - values.diagonal(0, 1, 2).diag_embed()).abs().max() < 1e-3
    assert 0.65 < values.diagonal(0, 1, 2).min() < values.max() < 1.25
    assert not muon.orthogonalise(torch.zeros(shape, device=device)).cpu().any()


def _in_fp32():
    muon.rough_dtype = lambda: torch.float32


def _change(folder):
    start = weights("ck/one/1")
    return {name: value - start[name] for name, value in weights(folder).items() if value.dim() == 2}


@pytest.mark.parametrize("is_on_gpus", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_run_passes_between_layouts_and_follows_one_rank(is_on_gpus):
    needs(ranks=2 * is_on_gpus)
    line = f"{STEPS} {NO_DROPOUT} --lr 1e-3 --train-iters 5"
    layouts = [(3, "--fsdp"), (4, TP), (3, ""), (4, "--fsdp --fsdp-shard-size 2"), (2, TP)]
    with on_gpus() if is_on_gpus else nullcontext():
        run(f"{line} --experiment-name one", prepare=_in_fp32).succeeded()
        for ranks, layout in layouts:
            flags = f"{line} {layout} --resume --exit-interval 1"
            run(flags, ranks=RANKS if is_on_gpus else ranks, prepare=_in_fp32).succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("one", "loss"), rel=1e-5)
    assert relative_error(moments("ck/glm/5"), moments("ck/one/5")) < 1e-4
    assert relative_error(_change("ck/glm/5"), _change("ck/one/5")) < 2e-3


@pytest.mark.parametrize("layout", ["--fp16", "--bf16 --fsdp", f"{TP} --lora-rank 2"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(layout):
    lines = f"{STEPS} {layout} --experiment-name whole", f"{STEPS} {layout} --load ck/whole/2"
    run(*lines, ranks=2).succeeded()
    assert_same_files("ck/glm/4", "ck/whole/4")


def test_with_deterministic_it_has_the_same_bits_on_any_number_of_ranks():
    experts = f"pretrain {pretrain_flags(f'{MUON} --train-iters 3', '')} --load-pretrained {zoo.save('mixtral')}"
    cases = {"glm": f"{STEPS} --bf16", "experts": experts}
    for ranks, layouts in ((1, [""]), (3, ["", "--fsdp"])):
        named = ((line, name, layout) for name, line in cases.items() for layout in layouts)
        lines = [
            f"{line} --deterministic {layout} --experiment-name {name}{ranks}{layout}" for line, name, layout in named
        ]
        run(*lines, ranks=ranks).succeeded()
    for name in cases:
        assert_same_runs(f"{name}3", f"{name}1")
        assert_same_runs(f"{name}3--fsdp", f"{name}1")
    kept = [name for name in moments("ck/experts1/3") if name.endswith(".momentum_buffer")]
    assert any("experts" in name for name in kept)
    assert not any(word in name for name in kept for word in ("norm", "embed", "lm_head", ".gate."))


def test_a_new_model_gets_a_rate_by_its_width_which_a_resume_keeps():
    line = f"pretrain {SHAPE} --train-data corpus.txt --seq-length 16 --train-iters 2 --save ck --eval-iters 0"
    wider = f"{line} --optimizer muon --hidden-size 80 --experiment-name wider"
    loaded = f"{line} --optimizer muon --load-pretrained ck/glm --experiment-name loaded"
    adam = f"{line} --load ck/glm/1 --optimizer adam --no-load-optim --experiment-name adam"
    back = f"{line} --load ck/adam/2 --optimizer muon --no-load-optim --experiment-name back"
    run(f"{line} --optimizer muon --exit-interval 1", f"{line} --resume", wider, loaded, adam, back).succeeded()
    rates = {path.name: manifest(path / "2")["record"]["flags"]["lr"] for path in Path("ck").glob("[a-z]*")}
    script = setup_model_and_optimizer(get_args(f"{SHAPE} --optimizer muon --train-iters 2".split()))
    assert script[2].start_lr == rates["back"] == rates["glm"]
    assert rates["adam"] == 1e-4
    assert rates["glm"] == pytest.approx(2 * rates["wider"], rel=0.05)
    assert rates["wider"] > 1e-3 > rates["loaded"] == 1e-4


def test_what_muon_cannot_do_is_refused():
    run(f"{STEPS} --zero-stage 1").refused("--optimizer muon", "--fsdp")
    run(f"finetune {finetune_flags(f'{MUON} --epochs 1 --freeze-transformer')}").refused("none is trained")
    run(f"{STEPS} --train-iters 1", f"{STEPS} --resume --optimizer adam").refused("--optimizer muon", "--no-load-optim")


def test_it_multiplies_in_bf16_only_where_that_is_fast(monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_FEATURES", {})
    monkeypatch.setattr(dispatch.device, "has_gpu", lambda: False)
    assert dispatch.rough_dtype() == torch.float32

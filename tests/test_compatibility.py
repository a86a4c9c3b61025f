"""The two promises: programs keep working, and stored data keeps opening."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from arguments import get_args
from fp16 import LossScaler
from mastercopy import MastercopyError
from pretrain_gpt2 import initialize_distributed
from tests.support import script_of_2021
from tests.support.launch import ROOT, launch
from tests.support.programs import NO_DROPOUT, SHAPE, assert_same_tensors, logged, manifest, run_program, tool, weights
from tests.support.reviews import predictions
from train_utils import setup_model_and_optimizer, train_step
from utils import load_checkpoint, save_checkpoint


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, ""), (2, "--model-parallel-size 2"), (2, "--zero-stage 3")])
def test_a_2021_style_script_trains_saves_and_reloads(ranks, flags):
    outcome = launch(script_of_2021.main, ranks, ["--fp16", *flags.split()]).succeeded()
    losses, unbroken, resumed = outcome.values[0]
    assert losses[-1] < losses[0] / 2
    assert resumed == unbroken
    assert_same_tensors(weights("ck/mine/release"), weights("ck/mine/20"))
    assert "('ck/mine', 'release', True, True)" in outcome.output


def test_a_format_1_checkpoint_opens_and_resumes():
    fixture = ROOT / "tests/fixtures/format-1"
    flags = f"--load '{fixture}/2' --train-data '{fixture}/corpus.txt' --split 1,0,0 --train-iters 4 --lr 1e-2 --fp16"
    launch(run_program, 1, "pretrain", f"{flags} --log-interval 1 {NO_DROPOUT}").succeeded()
    assert logged("glm", "loss") == pytest.approx([5.572488, 5.540480], abs=1e-3)  # of the run that saved it
    assert logged("glm", "loss_scale") == [64, 64]


@pytest.mark.parametrize("layout", ["--fsdp", "--zero-stage 3", "--zero-stage 1 --model-parallel-size 2"])
def test_a_released_checkpoint_is_saved_again_with_the_same_bytes(layout):
    fixture = ROOT / "tests/fixtures/format-1"
    flags = f"--load '{fixture}/2' --train-data '{fixture}/corpus.txt' --split 1,0,0 --train-iters 2 {layout}"
    launch(run_program, 2, "pretrain", f"{flags} --save ck --experiment-name glm").succeeded()
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert Path("ck/glm/2", name).read_bytes() == (fixture / "2" / name).read_bytes()


def test_a_format_1_llama_with_lora_and_a_prompt_opens_and_resumes():
    fixture = ROOT / "tests/fixtures/format-1-adapters"
    flags = f"--load '{fixture}/2' --task '{fixture}/task.json' --data-dir '{fixture}' --cloze-eval --epochs 4"
    launch(run_program, 1, "finetune", f"{flags} --lr 1e-2 --warmup 0 --log-interval 1 --no-validation").succeeded()
    assert logged("glm", "loss") == pytest.approx([0.691840, 0.691010], abs=1e-5)  # of the run that saved it


def _script(flags):
    args = get_args([*SHAPE.split(), "--save", "ck", "--load", "ck/glm", *flags])
    initialize_distributed(args)
    return args, *setup_model_and_optimizer(Namespace(**vars(args) | {"load": None}))


def _under_peft_with_pytorchs_scheduler():
    import peft

    def build():
        args, model, _, _ = _script([])
        model.score = torch.nn.Linear(20, 2)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["score"]))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1.0)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5), args

    first, second = build(), build()
    for _ in range(3):
        first[2].step()
    save_checkpoint(3, *first)
    iteration = load_checkpoint(*second)
    for _ in range(3):
        second[2].step()
    return iteration, second[1].param_groups[0]["lr"]


def test_a_script_may_wrap_the_model_in_peft_and_bring_its_own_scheduler():
    assert launch(_under_peft_with_pytorchs_scheduler, 1).succeeded().values == [(3, 0.25)]
    assert manifest("ck/glm/3")["record"]["model"]["hidden_size"] == 20


def _diverging_under_its_own_scaler():
    args, model, optimizer, schedule = _script(["--fp16"])
    optimizer.loss_scaler = LossScaler(8)

    def forward_step(*_):
        return model(torch.zeros(1, 4, dtype=torch.long))[0].sum() * torch.nan, [], None

    with pytest.raises(MastercopyError, match="5 steps in a row, at loss scale 8"):  # noqa: PT012
        for _ in range(5):
            train_step(None, model, optimizer, schedule, args, None, forward_step)


def test_a_script_may_replace_the_loss_scaler():
    launch(_diverging_under_its_own_scaler, 1).succeeded()


@pytest.mark.parametrize("model", ["bert", "roberta", "llama"])
def test_a_run_of_1cd4138_on_a_hugging_face_model_predicts_resumes_and_exports_on_its_own_ids(model):
    """The rows are overlong, blank or hold special tokens. Transformers would read the Llama's tokenizer otherwise."""
    fixture = ROOT / "tests/fixtures/format-1-huggingface"
    wanted = json.loads((fixture / "results.json").read_text())[model]  # of the release that saved it
    found = [row["probability_entailment"] for row in predictions(f"'{fixture}/{model}/1' '{fixture}/data/val.jsonl'")]
    assert found == pytest.approx(wanted["probabilities"], abs=1e-5)
    flags = f"--load '{fixture}/{model}/1' --data-dir '{fixture}/data' --no-save-rng --experiment-name glm"
    launch(run_program, 1, "finetune", flags).succeeded()
    assert logged("glm", "loss") == pytest.approx([wanted["next loss"]], abs=1e-5)
    assert tool("export", fixture / model / "1", "out", "--format", "hf")["path"] == "out"

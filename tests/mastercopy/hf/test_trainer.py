"""Five ways to lose fp32 weights: each shown with the stock tools, and gone with ours."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import mastercopy
from mastercopy.hf import TrainerMixin
from tests.support import hf
from tests.support.launch import launch
from tests.support.programs import assert_same_tensors, same_bits, tool, weights

everywhere = pytest.mark.parametrize(
    ("stage", "precision"),
    [
        (2, "fp16"),
        (3, "bf16"),
        pytest.param(2, "bf16", marks=pytest.mark.long),
        pytest.param(3, "fp16", marks=pytest.mark.long),
    ],
)
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}


def on(ranks, function, *args):
    return launch(function, ranks, *args).succeeded().values[0]


def _adapter_run(stage, precision, ours):
    trainer = hf.trainer_for(hf.lora, f"out-{ours}", stage, precision, ours)
    trainer.train()
    trainer.save_model()
    if ours:
        mastercopy.save("everything", trainer.model_wrapped)
    elif stage == 2 and dist.get_rank() == 0:
        # Safetensors has cured this in PEFT's own save; a pickle of a part of the adapter still shows it.
        torch.save({"weight": trainer.model.classifier.weight.data}, "part.bin")
    return hf.masters_of(trainer)


@everywhere
def test_a_adapters_on_a_frozen_bert(stage, precision):
    import peft

    hf.save_bert()
    on(2, _adapter_run, stage, precision, False)
    assert HALF[precision] in {tensor.dtype for tensor in load_file("out-False/adapter_model.safetensors").values()}
    tool("import", "out-False/checkpoint-4", "rescued")
    assert "true fp32" in tool("inspect", "rescued")["values_by_precision"]
    tool("export", "rescued", "adapter", "--format", "hf")
    assert tool("diff", "adapter", "out-False")["only_rounding"]
    if stage == 2:
        assert tool("inspect", "part.bin")["oversized_files"]

    masters = on(2, _adapter_run, stage, precision, True)
    tool("export", "out-True", "copy", "--format", "hf")
    for folder in ("out-True", "out-True/checkpoint-4", "copy"):
        loaded = peft.PeftModel.from_pretrained(hf.bert(), folder, is_trainable=True)
        assert_same_tensors({name: p for name, p in loaded.named_parameters() if p.requires_grad}, masters)
    data = Path("out-True/adapter_model.safetensors").read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    assert len(data) <= 1.05 * 4 * sum(master.numel() for master in masters.values()) + header
    difference = tool("diff", "base", "everything")
    assert (difference["changed"], difference["only_in_first"]) == ({}, [])
    assert difference["identical"] == len(weights("base"))


def _full_run(stage, precision, ours, fp32_modules=None):
    trainer = hf.trainer_for(hf.bert, f"out-{ours}", stage, precision, ours, fp32_modules)
    dtypes = {}
    for name in ("classifier", "bert.pooler.dense"):
        layer = trainer.model.get_submodule(name)
        layer.register_forward_hook(
            lambda m, _, out, name=name: dtypes.update({name: [str(m.weight.dtype), str(out.dtype)]})
        )
    trainer.train()
    trainer.save_model()
    if not ours and stage == 3:  # the stock Trainer saved no weights at all: ask DeepSpeed for them
        gathered = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
        if dist.get_rank() == 0:
            assert not Path("out-False/model.safetensors").exists()
            trainer.model.save_pretrained("out-False", state_dict=gathered)
    return hf.masters_of(trainer), dtypes


@everywhere
def test_b_and_c_the_saved_model_is_fp32_and_a_layer_can_stay_so(stage, precision):
    hf.save_bert()
    half = str(HALF[precision])
    _, dtypes = on(2, _full_run, stage, precision, False)
    assert dtypes["classifier"] == [half, half]
    assert {tensor.dtype for tensor in weights("out-False").values()} == {HALF[precision]}
    transformers.AutoModelForSequenceClassification.from_pretrained("out-False", dtype=torch.float32).save_pretrained(
        "widened"
    )
    assert json.loads(Path("widened/config.json").read_text())["dtype"] == "float32"
    assert tool("inspect", "widened")["values_by_precision"].keys() == {f"widened {precision}"}

    for fp32_modules in (None, ["classifier"]):
        masters, dtypes = on(2, _full_run, stage, precision, True, fp32_modules)
        assert dtypes["classifier"] == (["torch.float32"] * 2 if fp32_modules else [half, half])
        assert dtypes["bert.pooler.dense"][1] == half
        assert_same_tensors(
            transformers.AutoModelForSequenceClassification.from_pretrained("out-True").state_dict(), masters
        )
        assert tool("inspect", "out-True")["values_by_precision"].keys() == {"true fp32"}
        assert not same_bits(masters["classifier.weight"], weights("base")["classifier.weight"])


def _custom_run(stage, precision):
    trainer = hf.trainer_for(hf.TwoEncoders, "out", stage, precision)
    trainer.train()
    trainer.save_model()
    for folder in ("stock", "context"):
        os.makedirs(folder, exist_ok=True)
    if dist.get_rank() == 0:
        trainer.model.save_pretrained("stock")
    with mastercopy.whole_fp32(trainer.model_wrapped) as model:
        if dist.get_rank() == 0:
            model.save_pretrained("context")
    assert trainer.evaluate() is not None
    return hf.masters_of(trainer)


@everywhere
def test_d_a_custom_model_with_its_own_save_pretrained(stage, precision):
    hf.save_t5()
    masters = on(2, _custom_run, stage, precision)
    stock = tool("inspect", "stock/encoders.bin")
    assert bool(stock["placeholders"]) == (stage == 3)
    assert "true fp32" not in stock["values_by_precision"]
    for folder in ("out", "out/checkpoint-4", "context"):
        model = hf.TwoEncoders()
        frozen = {name: value.clone() for name, value in model.right.state_dict().items()}
        model.load_state_dict(torch.load(f"{folder}/encoders.bin", weights_only=True))
        assert_same_tensors({name: p for name, p in model.named_parameters() if p.requires_grad}, masters)
        assert_same_tensors(model.right.state_dict(), frozen)


def _resumed_run(output, stage, precision, ours, resume, arguments=None):
    trainer = hf.trainer_for(hf.bert, output, stage, precision, ours, **arguments or {})
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return hf.losses_of(trainer)


@pytest.mark.parametrize(
    ("stage", "precision"),
    [(3, "bf16"), *(pytest.param(*case, marks=pytest.mark.long) for case in ((2, "fp16"), (2, "bf16"), (3, "fp16")))],
)
def test_e_a_run_continues_under_another_stage_and_rank_count(stage, precision):
    hf.save_bert()
    on(2, _resumed_run, "stock", stage, precision, False, None)
    assert 0 not in launch(_resumed_run, 2, "stock", 5 - stage, precision, False, "stock/checkpoint-2").statuses

    on(2, _resumed_run, "taken-over", stage, precision, True, "stock/checkpoint-2")
    tool("import", "stock/checkpoint-4", "stock-masters")
    assert_same_tensors(weights("taken-over/checkpoint-4/mastercopy"), weights("stock-masters"))
    on(3, _resumed_run, "taken-elsewhere", 5 - stage, precision, True, "stock/checkpoint-2")
    os.truncate(next(Path("stock/checkpoint-4").rglob("*optim_states.pt")), 100)
    assert not tool("inspect", "stock/checkpoint-4")["whole"]

    unbroken = on(2, _resumed_run, "whole", stage, precision, True, None)
    for name, ranks, other in (("same", 2, stage), ("other", 3, 5 - stage)):
        losses = on(ranks, _resumed_run, name, other, precision, True, "whole/checkpoint-2")
        assert losses == pytest.approx(unbroken, abs=5e-3)
        assert {
            each["step"]
            for each in json.loads(Path(name, "checkpoint-4/mastercopy/manifest.json").read_text())[
                "optimizer_scalars"
            ].values()
        } == {4}
    assert_same_tensors(weights("same"), weights("whole"))
    end = hf.bert("whole").state_dict()
    moved, apart = (
        sum((end[n] - v).square().sum() for n, v in hf.bert(f).state_dict().items())
        for f in ("whole/checkpoint-2", "other")
    )
    assert apart < 0.01 * moved


@pytest.mark.parametrize(
    ("ranks", "stage", "arguments"),
    [(1, None, {"optim": "adafactor"}), (2, None, {}), (2, 0, {}), (2, 1, {"save_total_limit": 2})],
)
def test_resuming_skips_half_written_and_damaged_folders(ranks, stage, arguments):
    hf.save_bert()
    arguments = {"save_steps": 1, "save_total_limit": None} | arguments
    on(ranks, _resumed_run, "whole", stage, "bf16", True, None, arguments)
    shutil.copytree("whole", "broken")
    os.truncate("broken/checkpoint-4/model.safetensors", 100)
    Path("broken/checkpoint-5/mastercopy").mkdir(parents=True)
    outcome = launch(_resumed_run, ranks, "broken", stage, "bf16", True, True, arguments).succeeded()
    assert outcome.output.count("resuming skips the checkpoint") == 2
    assert_same_tensors(weights("broken"), weights("whole"))
    assert len(list(Path("whole").glob("checkpoint-*"))) == (arguments["save_total_limit"] or 4)
    assert tool("verify", "broken/checkpoint-4")["checksummed"]


@pytest.mark.parametrize("stage", [2, 3])
def test_rate_zero_keeps_the_bits_and_the_best_model_is_loaded_at_the_end(stage):
    hf.save_bert()
    on(2, _resumed_run, "still", stage, "bf16", True, None, {"learning_rate": 0.0})
    assert_same_tensors(hf.bert("still").state_dict(), hf.bert().state_dict())
    first_is_best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "greater_is_better": True,
        "metric_for_best_model": "earliness",
    }
    on(2, _resumed_run, "out", stage, "fp16", True, None, first_is_best)
    assert_same_tensors(weights("out"), weights("out/checkpoint-2"))


def _frozen_without_its_source():
    trainer = hf.trainer_for(hf.lora, "out", 3, "bf16")
    dist.barrier()
    if dist.get_rank() == 0:
        os.rename("base", "moved")
    dist.barrier()
    trainer.train()
    mastercopy.save("everything", trainer.model_wrapped)


def test_frozen_weights_whose_source_is_gone_are_marked():
    hf.save_bert()
    assert "only half-precision values exist" in launch(_frozen_without_its_source, 2).succeeded().output
    assert "widened bf16" in tool("inspect", "everything")["values_by_precision"]
    assert tool("diff", "moved", "everything")["only_rounding"]


def test_the_mixin_serves_a_subclass_and_its_files_need_none_of_our_code():
    class Mine(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    model = hf.save_bert()
    args = transformers.Seq2SeqTrainingArguments("out", max_steps=1, bf16=True, use_cpu=True)
    Mine(model, args, train_dataset=hf.ROWS, fp32_modules=["classifier"]).train()
    assert_same_tensors(weights("out/checkpoint-1"), model.state_dict())
    without_us = (
        "import sys; sys.modules['mastercopy'] = None; import transformers; "
        "print(transformers.AutoModelForSequenceClassification.from_pretrained('out/checkpoint-1').dtype); "
        "assert 'deepspeed' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", without_us], text=True) == "torch.float32\n"


def test_ranks_that_transformers_does_not_see_are_refused(monkeypatch):
    model, arguments = hf.save_bert(), transformers.TrainingArguments("out", use_cpu=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(mastercopy.MastercopyError, match="sees 1 of the 2 ranks"):
        mastercopy.hf.Trainer(model, arguments)

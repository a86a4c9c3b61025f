"""Checkpoints of the 2021 GLM codebase, read and written."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import commands
from data_utils.batching import pack
from mastercopy import CheckpointError
from mastercopy.formats.imports.pickles import read_pickle
from tasks.choices.row_task import choice_scores
from tasks.choices.task import summed_loss
from tests.support.launch import launch
from tests.support.models import packed, recorded_model, sample_of
from tests.support.programs import assert_same_tensors, finetune, manifest, moments, weights
from utils import open_source

FOLDERS = (
    "a_fp32 b_fp16 b2_fp16_aged c_mp2 c2_change_mp d_cloze_may2021 d2_cloze_2023 d3_classifier e_release f_zero2_bf16"
)


def recorded(shared, name):
    folder = shared / "glm2021/checkpoints" / name
    return folder, load_file(folder / "expected.safetensors"), json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", FOLDERS.split())
def test_each_folder_gives_its_logits_and_masters(shared, name):
    folder, tensors, _ = recorded(shared, name)
    commands.main(["import", str(folder), "imported", "--num-attention-heads", "4"])
    for path in (folder, "imported"):
        model = recorded_model(path, 3 if "classifier" in name else None)
        (logits,) = model(tensors["input_ids"], tensors["position_ids"], tensors["sep"])
        assert (logits - tensors.get("logits_master", tensors["logits"])).abs().max() < 1e-4
    if masters := {
        key.removeprefix("master.").removeprefix("model."): v for key, v in tensors.items() if key.startswith("master.")
    }:
        assert_same_tensors(weights("imported"), masters)
        assert len(moments("imported")) == 2 * len(masters)
        half = torch.bfloat16 if "bf16" in name else torch.float16
        (rounded,) = model.to(half).float()(tensors["input_ids"], tensors["position_ids"], tensors["sep"])
        assert (rounded - tensors["logits"]).abs().max() < 1e-4
    assert bool(manifest("imported")["widened"]) == (name == "d2_cloze_2023")


def test_the_classifier_head_gives_its_logits(shared):
    folder, tensors, _ = recorded(shared, "d3_classifier")
    rows = list(zip(tensors["cls_input_ids"], tensors["cls_position_ids"], tensors["cls_sep"].tolist(), strict=True))
    for pool, place in {"cls": lambda sep: 0, "start": lambda sep: sep, "pad": lambda sep: sep - 1}.items():
        batch = pack([sample_of(ids, positions, sep, [place(sep)], [0]) for ids, positions, sep in rows])
        torch.testing.assert_close(
            packed(recorded_model(folder, 3))(batch).logits, tensors[f"cls_logits_{pool}"], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("penalty", [0, 1])
def test_cloze_scores_and_all_four_losses(shared, penalty):
    folder, tensors, facts = recorded(shared, "d2_cloze_2023")
    fields = [
        tensors[f"cloze_{key}"].flatten(0, 1)
        for key in ("input_ids", "position_ids", "sep", "logit_mask", "target_ids")
    ]
    samples = [
        sample_of(ids, p, sep, mask.nonzero()[:, 0], targets[mask.bool()])
        for ids, p, sep, mask, targets in zip(*fields, strict=True)
    ]
    scores = choice_scores(
        packed(recorded_model(folder))(pack(samples)).log_probs,
        tensors["cloze_logit_mask"].sum(-1).long().tolist(),
        penalty,
    )
    torch.testing.assert_close(scores, tensors[f"cloze_scores_lp{penalty}"], atol=1e-4, rtol=0)
    for kind in ("cross_entropy", "hinge", "generative", "mix"):
        loss = summed_loss(scores, tensors["cloze_label"], kind).item() / 2
        assert loss == pytest.approx(facts["cloze_losses"][f"{kind}_lp{penalty}"], abs=1e-4)


def _continue(folder, flags, steps):
    from arguments import get_args
    from pretrain_gpt2 import initialize_distributed
    from train_utils import setup_model_and_optimizer, train_step
    from utils import load_checkpoint

    args = get_args([*flags, "--load", str(folder)])
    initialize_distributed(args)
    model, optimizer, schedule = setup_model_and_optimizer(args)
    iteration = load_checkpoint(model, optimizer, schedule, args)

    def forward_step(batch, model, args, timers, mems):
        logits, *mems = model(batch["input_ids"], batch["position_ids"], batch["sep"], *mems)
        counted = batch["loss_mask"].bool()
        return F.cross_entropy(logits[counted], batch["labels"][counted]), mems, "bert"

    batch = load_file(folder / "expected.safetensors", str(next(model.parameters()).device))
    trace = [
        (schedule.get_lr(), float(train_step(batch, model, optimizer, schedule, args, None, forward_step)[0]))
        for _ in range(steps)
    ]
    return iteration, trace, optimizer.loss_scale


@pytest.mark.parametrize("engine", [[], ["--zero-stage", "2"]])
def test_a_run_resumes_along_its_recorded_trace(shared, engine):
    folder, _, facts = recorded(shared, "a_fp32")
    ((iteration, trace, _),) = launch(_continue, 1, folder, facts["flags"] + engine, 4).succeeded().values
    assert iteration == 5
    assert [lr for lr, _ in trace] == pytest.approx([step["lr_used"] for step in facts["resumed_trace"]])
    assert [loss for _, loss in trace] == pytest.approx([step["loss"] for step in facts["resumed_trace"]], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "iteration", "scale"), [("d_cloze_may2021", 24, 2**14), ("e_release", 0, 1), ("f_zero2_bf16", 5, 1)]
)
def test_the_iteration_and_loss_scale_are_restored(shared, name, iteration, scale):
    folder, _, facts = recorded(shared, name)
    flags = [
        flag for flag in facts.get("flags", ["--num-attention-heads", "4"]) if flag not in ("--finetune", "--deepspeed")
    ]
    assert launch(_continue, 1, folder, flags, 0).succeeded().values == [(iteration, [], scale)]


class _Payload:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def test_a_foreign_object_beside_the_weights_is_not_run():
    Path("old/1").mkdir(parents=True)
    torch.save({"module": {"a.weight": torch.ones(2)}, "args": _Payload()}, "old/1/mp_rank_00_model_states.pt")
    assert open_source("old").read("a.weight").tolist() == [1, 1]
    assert not Path("was-run").exists()


@pytest.mark.parametrize(
    ("name", "missing", "message"),
    [
        ("c_mp2", "mp_rank_01*", "mp_rank_01"),
        ("c_mp2", "mp_rank_00*", "rank 0"),
        ("f_zero2_bf16", "*pp_rank_1*", "2 ranks saved"),
    ],
)
def test_a_missing_file_is_noticed(shared, name, missing, message):
    shutil.copytree(recorded(shared, name)[0], "old", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(CheckpointError, match=message):
        open_source("old")


@pytest.mark.parametrize("size", [1, 2])
def test_export_and_import_give_back_the_same_bits(size):
    finetune(
        "--epochs 1 --make-vocab-size-divisible-by 128",
        shape="--block-lm --tokenizer-type ByteTokenizer --num-layers 1 --hidden-size 8 --num-attention-heads 2",
    ).succeeded()
    commands.main(["export", "ck/glm", "old", "--format", "glm", "--model-parallel-size", str(size)])
    module = read_pickle(Path(f"old/release/mp_rank_0{size - 1}_model_states.pt"))["module"]
    assert module["model.word_embeddings.weight"].shape == (384 // size, 8)
    with pytest.raises(SystemExit, match="does not record --num-attention-heads"):
        commands.main(["import", "old", "new"])
    commands.main(["import", "old", "new", "--num-attention-heads", "2", "--tokenizer-type", "ByteTokenizer"])
    assert_same_tensors(weights("new"), weights("ck/glm/best"))
    with pytest.raises(SystemExit, match="not an empty folder"):
        commands.main(["export", "ck/glm", "new", "--format", "glm"])
    for source in ("new", "old --num-attention-heads 2 --tokenizer-type ByteTokenizer"):
        flags = "--epochs 0 --trust-head --experiment-name again --overwrite"
        finetune(f"{flags} --load-pretrained {source}", shape="").succeeded()
        assert Path("runs/again/cb-dev.jsonl").read_text() == Path("runs/glm/cb-dev.jsonl").read_text()


def test_masters_that_do_not_belong_to_the_weights_are_not_taken(capsys):
    names = {"a.weight": torch.ones(2, 2).half(), "a.bias": torch.ones(2).half()}
    inner = {"state": {}, "param_groups": [{"params": [0]}, {"params": [1]}]}
    Path("old").mkdir()
    for master, true in ((1.0001, True), (7.0, False)):
        optimizer = {"optimizer_state_dict": inner, "fp32_from_fp16": [[torch.full((2, 2), master)], [torch.ones(2)]]}
        torch.save(
            {"module": names, "optimizer": optimizer},
            "old/mp_rank_00_model_states.pt",
            _use_new_zipfile_serialization=False,
        )
        source = open_source("old")
        assert source.read("a.weight")[0, 0] == torch.tensor(master if true else 1.0)
        assert bool(source.widened) != true
    assert "does not belong" in capsys.readouterr().err

"""inspect, verify, diff, export and import."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import commands
import mastercopy
from mastercopy.live import zero
from mastercopy.storage import manifest as manifests
from tests.mastercopy.checkpoint.test_checkpoints import Tied, adam_for
from tests.support import architectures
from tests.support.launch import ROOT, on_ranks
from tests.support.models import pretrained
from tests.support.programs import SHAPE, assert_same_tensors, finetune, manifest, moments, pretrain, tool, weights
from tests.support.reviews import save_encoder


def refused(message, *arguments):
    with pytest.raises(SystemExit, match=message):
        commands.main(list(map(str, arguments)))


def _stock_deepspeed_run(stage, precision, without_frozen):
    model = Tied()
    mastercopy.save("base", model)
    partitioning = {"stage": stage, "reduce_bucket_size": 1000, "sub_group_size": 10}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": partitioning}
    config |= (
        {precision: {"enabled": True} | ({"initial_scale_power": 2} if precision == "fp16" else {})}
        if precision
        else {}
    )
    engine, *_ = zero.import_deepspeed().initialize(model=model, optimizer=adam_for(model), config=config)
    for _ in range(2):
        engine.backward(engine(torch.arange(11, device=engine.device)))
        engine.step()
    engine.save_checkpoint("theirs", exclude_frozen_parameters=without_frozen)
    mastercopy.save("live", engine, engine.optimizer)


@pytest.mark.parametrize("precision", ["", "fp16", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_import_rescues_a_deepspeed_folder(stage, precision):
    on_ranks(_stock_deepspeed_run, 3, stage, precision, False)
    result = tool("import", "theirs", "rescued")
    assert (result["kind"], bool(result["widened"])) == (f"DeepSpeed ZeRO-{stage} checkpoint", bool(precision))
    assert_same_tensors(weights("rescued"), weights("live"))
    assert manifest("rescued")["ties"] == {"head.weight": "words.weight"}
    trained = {name: value for name, value in weights("rescued").items() if name.startswith(("words", "norm", "head"))}
    if stage:
        zero.import_deepspeed()
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        theirs = get_fp32_state_dict_from_zero_checkpoint("theirs")
        assert_same_tensors(trained, {name: theirs[name] for name in trained})
        assert_same_tensors(moments("rescued"), moments("live"))
    assert tool("import", "theirs", "restored", "--base", "base")["widened"] == []
    assert_same_tensors(weights("restored"), weights("base") | trained)


@pytest.mark.parametrize("stage", [2, 3])
def test_import_needs_no_deepspeed_and_notices_a_missing_rank(stage):
    on_ranks(_stock_deepspeed_run, 2, stage, "bf16", True)
    script = (
        "import sys, commands; commands.main(['import', 'theirs', 'rescued']); assert 'deepspeed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same_tensors(weights("rescued"), {name: v for name, v in weights("live").items() if "frozen" not in name})
    next(Path("theirs").glob("*/*pp_rank_1*optim_states.pt")).unlink()
    refused("2 ranks saved", "verify", "theirs")


def test_inspect_tells_masters_from_widened_halves(capsys):
    values = torch.randn(50)
    tensors = {
        "a.0.w": values,
        "a.1.w": values + 1,
        "b": values.half().float(),
        "c": values.bfloat16().float(),
        "d": values.half(),
    }
    tensors |= {
        "e": torch.ones(3),
        "f": torch.empty(0),
        "g\x1b[2J": torch.tensor([math.nan, 0.1]),
        "h": torch.arange(3),
    }
    Path("hf").mkdir()
    save_file(tensors, "hf/model.safetensors")
    found = tool("inspect", "hf")
    precisions = {group["name"]: (group["tensors"], group["precision"]) for group in found["groups"]}
    assert precisions == precisions | {
        "a.*.w": (2, "true fp32"),
        "b": (1, "widened fp16"),
        "c": (1, "widened bf16"),
        "d": (1, "half"),
        "e": (1, "constant"),
    }
    assert (found["whole"], found["placeholders"], found["not_finite"]) == (False, ["f"], ["g\x1b[2J"])
    commands.main(["inspect", "hf"])
    assert "\x1b" not in capsys.readouterr().out
    refused("placeholders for f", "verify", "hf")
    refused("placeholders for f", "import", "hf", "new")


def test_verify_judges_the_checkpoint_that_the_path_names():
    pretrain("--train-iters 2 --save-interval 1").succeeded()
    each = [{"path": f"ck/glm/{n}", "kind": "mastercopy checkpoint", "whole": True, "checksummed": True} for n in "12"]
    assert tool("verify", "ck/glm") == each[1] | {"checkpoints": each}
    assert tool("inspect", "ck/glm")["step"] == 2
    os.truncate("ck/glm/2/rng.json", 9)
    refused("rng.json is damaged", "verify", "ck/glm")
    assert not tool("inspect", "ck/glm")["whole"]
    assert tool("verify", "ck/glm/1")["whole"]
    Path("ck/glm/1/manifest.json").unlink()
    refused("manifest.json is missing", "verify", "ck/glm/1")
    refused("holds no checkpoint", "verify", "cb")
    refused("2 of the 2 checkpoints in ck/glm failed. ck/glm/1/manifest.json is missing", "verify", "ck/glm")


def test_verify_misses_neither_a_lost_best_nor_a_renamed_checkpoint():
    finetune("--epochs 1").succeeded()
    os.truncate(shutil.copytree("ck/glm/best", "ck/glm/kept") + "/manifest.json", 9)
    refused("kept/manifest.json is damaged", "verify", "ck/glm")
    for name in ("kept", "best"):
        shutil.rmtree(f"ck/glm/{name}")
    refused("names the checkpoint 'best', which is not there", "verify", "ck/glm")


def test_verify_follows_a_run_that_prunes_what_is_being_checked(monkeypatch):
    flags = "--train-iters 3 --save-interval 1 --keep-last 1 --resume --exit-interval 1"
    pretrain(flags).succeeded()
    check_file, steps = manifests.check_file, [flags] * 2

    def overtaken(*arguments):
        if steps:
            pretrain(steps.pop()).succeeded()
        check_file(*arguments)

    monkeypatch.setattr(manifests, "check_file", overtaken)
    assert [each["path"] for each in tool("verify", "ck/glm")["checkpoints"]] == ["ck/glm/3"]


@pytest.mark.parametrize("claim", ["num_layers", "hidden_size", "vocab_size", "max_position_embeddings"])
def test_a_recorded_size_that_the_tensors_cannot_make_up_is_refused_at_once(claim):
    content = manifests.read(Path(shutil.copytree(ROOT / "tests/fixtures/format-1/2", "claims")))
    content["record"]["model"][claim] = 10_000_000
    Path("claims/manifest.json").write_bytes(manifests.encode(content))
    refused(f"records {claim} = 10000000", "export", "claims", "out", "--format", "hf")
    pretrain("--train-iters 1 --load-pretrained claims", shape="").refused(f"records {claim} = 10000000")


@pytest.mark.parametrize("model", ["llama", "bert", "gpt2"])
def test_so_is_a_config_json_that_claims_ten_million_layers(model):
    if model == "bert":
        save_encoder("bert")
        os.rename("tiny-bert", "base")
    else:
        architectures.save_base(model)
    config = json.loads(Path("base/config.json").read_text())
    config["n_layer" if model == "gpt2" else "num_hidden_layers"] = 10_000_000
    Path("base/config.json").write_text(json.dumps(config))
    words = "far larger model than its files hold" if model == "bert" else "num_layers = 10000000"
    pretrain("--train-iters 1 --load-pretrained base", shape="").refused(words)


def test_inspect_reads_2021_checkpoints(shared):
    for name, precision in (("b_fp16", "true fp32"), ("d2_cloze_2023", "widened fp16"), ("f_zero2_bf16", "true fp32")):
        found = tool("inspect", shared / "glm2021/checkpoints" / name)
        assert (found["kind"], list(found["values_by_precision"])) == ("2021 GLM checkpoint", [precision])


def test_diff_and_export_in_half_precision():
    model = Tied()
    mastercopy.save("before", model)
    tool("export", "before", "half", "--format", "safetensors", "--dtype", "fp16")
    assert json.loads(Path("half/config.json").read_text())["dtype"] == "float16"
    assert weights("half").keys() == model.state_dict().keys()
    assert tool("diff", "before", "half")["only_rounding"]

    model.norm.weight.data[0] = 70001.0
    mastercopy.save("after", model)
    difference = tool("diff", "before", "after")
    assert (list(difference["changed"]), difference["only_rounding"]) == (["norm.weight"], False)
    assert difference["changed"]["norm.weight"]["max_abs"] == 70000
    refused(
        "norm.weight holds 70001, which overflows float16",
        "export",
        "after",
        "new",
        "--format",
        "safetensors",
        "--dtype",
        "fp16",
    )
    assert not list(Path().glob("*new*"))
    tool("export", "after", "new", "--format", "safetensors", "--trainable-only")
    assert sorted(tool("diff", "after", "new")["only_in_first"]) == ["count", "frozen.bias", "frozen.weight"]
    refused("inside the source", "export", "after", "after/new", "--format", "safetensors")


@pytest.mark.parametrize("tokenizer", ["ByteTokenizer", "GPT2BPETokenizer"])
def test_a_tensor_parallel_model_exports_to_transformers(tokenizer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    pretrain(f"--train-iters 3 --model-parallel-size 2 --tokenizer-type {tokenizer}", 2, shape=SHAPE).succeeded()
    tool("export", "ck/glm", "hf", "--format", "hf")
    ours, text = pretrained("ck/glm"), "The caf\u00e9 rose.<|endoftext|>"
    ids = AutoTokenizer.from_pretrained("hf")(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == ours.tokenizer.encode(text)
    assert (AutoModelForCausalLM.from_pretrained("hf")(ids).logits - ours(ids)[0]).abs().max() < 1e-4
    assert tool("diff", "ck/glm", "hf")["changed"] == {}


def test_gpt2_loaded_and_exported_is_the_original():
    from transformers import GPT2LMHeadModel

    pretrain("--load-pretrained openai-community/gpt2 --fp16 --train-iters 0", shape="").succeeded()
    tool("export", "ck/glm", "hf", "--format", "hf")
    assert_same_tensors(
        *(GPT2LMHeadModel.from_pretrained(name).state_dict() for name in ("hf", "openai-community/gpt2"))
    )


def test_the_library_and_the_help_load_nothing_heavy():
    script = """import sys, contextlib, commands, mastercopy
for name in ("--help", "inspect", "verify", "diff", "import", "export", "grid", "demo"):
    with contextlib.suppress(SystemExit):
        commands.main([name, "--help"])
assert "torch" not in sys.modules
mastercopy.save
assert not {"deepspeed", "transformers"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)

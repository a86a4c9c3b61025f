"""`mastercopy average`, against exact arithmetic."""

import json
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import commands
import mastercopy
from mastercopy.checkpoint import saving
from mastercopy.tools import averaging
from tests.support import hf, llamas
from tests.support.launch import launch
from tests.support.programs import (
    SHAPE,
    assert_same_tensors,
    finetune,
    finetune_flags,
    manifest,
    pretrain,
    run_program,
    same_bits,
    tool,
    weights,
)

PROMPT = "--cloze-eval --continuous-prompt --num-prompt-tokens 3 --prompt-func mlp"


def refused(line, message):
    with pytest.raises(SystemExit, match=message):
        commands.main(["average", *line.split()])
    assert not list(Path().glob("*out*"))


def save(path, **tensors):
    model = nn.Module()
    for name, value in tensors.items():
        model.register_buffer(name, value) if name.startswith("b") else setattr(model, name, nn.Parameter(value, False))
    mastercopy.save(path, model)


@pytest.mark.parametrize("shares", [["1"] * 5, ["3", "0.1", "0", "7", "2.5"]])
def test_the_mean_is_the_exact_one_rounded_once(shares, monkeypatch):
    monkeypatch.setattr(averaging, "_VALUES_AT_ONCE", 7)
    monkeypatch.setattr(averaging, "_PIECE_VALUES", 16)
    values = [torch.randn(10, 30) * 10.0 ** torch.randint(-3, 3, (10, 30)) for _ in shares]
    same = torch.tensor([0.1, -0.0, 3e38, 1e-45])
    for number, value in enumerate(values):
        monkeypatch.setattr(saving, "MAX_FILE_BYTES", random.Random(number).choice([100, 1 << 30]))
        extras = {"same": same, "b_count": torch.tensor(number), "b_mask": torch.tensor(-torch.inf), "b_none": same[:0]}
        save(f"ck{number}", **({"w": value} | extras if number % 2 else extras | {"w": value}))
    tool("average", *(f"ck{number}" for number in range(5)), "--output", "out", "--weights", *shares)
    exact = [
        sum(Fraction(share) * Fraction(x) for share, x in zip(shares, column, strict=True)) / sum(map(Fraction, shares))
        for column in torch.stack(values).flatten(1).T.tolist()
    ]
    found = weights("out")
    assert same_bits(found["w"].flatten(), torch.from_numpy(np.array(list(map(float, exact)), np.float32)))
    assert same_bits(found["same"], same)
    assert (found["b_count"], found["b_mask"]) == (4, -torch.inf)


def test_the_last_checkpoints_of_a_run_start_another():
    pretrain("--train-iters 11 --save-interval 1 --keep-last 4 --fp16 --initial-loss-scale 8").succeeded()
    Path("ck/glm/favourite").symlink_to("8")
    result = tool("average", "ck/glm", "--last", 3, "--weights", "1,1,2", "--output", "ck/glm/mean")
    parts = [weights(f"ck/glm/{tag}") for tag in (9, 10, 11, 11)]
    mean = {name: torch.stack([part[name] for part in parts]).double().mean(0).float() for name in parts[0]}
    assert_same_tensors(weights("ck/glm/mean"), mean)
    listed = manifest("ck/glm/mean")["record"]["averaged"]
    assert listed == result["sources"]
    assert [(Path(each["path"]).name, each["weight"]) for each in listed] == [("9", 0.25), ("10", 0.25), ("11", 0.5)]
    pretrain("--load-pretrained ck/glm/mean --train-iters 0 --experiment-name next", 2, shape="").succeeded()
    assert_same_tensors(weights("ck/next/0"), mean)
    assert "after iteration 11." in pretrain("--train-iters 12 --resume --fp16").succeeded().output
    refused("ck/glm --last 9 --output out", "has 5 numbered")
    refused("ck/glm --last 2 --output ck/glm/best", "a checkpoint of that run")
    refused("ck/glm ck/glm/12 --output out", "named twice")


def test_a_finetuned_average_predicts_with_no_flags():
    finetune("--epochs 2", shape=f"--block-lm {SHAPE}").succeeded()
    tool("average", "ck/glm", "--last", 2, "--output", "mean")
    launch(commands.main, 1, ["predict", "mean", "cb/val.jsonl", "--output", "labels.csv"]).succeeded()
    assert len(Path("labels.csv").read_text().splitlines()) == 11


def assert_is_mean(found, parts, shares):
    for name, value in found.items():
        wanted = sum(share * part[name].double() for part, share in zip(parts, shares, strict=True))
        torch.testing.assert_close(value, wanted.float(), rtol=0, atol=1e-6, msg=name)


def merged_by_peft(base, adapter):
    return peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()


def _train_and_use_an_average(base):
    for seed in (1, 2):
        flags = f"--epochs 1 --seed {seed} --experiment-name s{seed} --lora-rank 2 --lora-alpha 6 {PROMPT}"
        run_program("finetune", finetune_flags(flags, f"--load-pretrained {base}"))
    tool("average", "ck/s1", "ck/s2", "--weights", 1, 3, "--output", "mean")
    commands.main(["predict", "mean", "cb/val.jsonl", "--output", "labels.csv"])
    run_program("finetune", finetune_flags("--epochs 1 --lr 0 --cloze-eval", "--load-pretrained mean"))


def test_an_average_of_lora_runs_with_prompts_is_the_mean_of_their_models():
    base = llamas.save("smollm2")
    launch(_train_and_use_an_average, 1, base).succeeded()
    assert_same_tensors(weights("ck/glm/best"), weights("mean"))
    merged, prompts = [], []
    for name, source in {"one": "ck/s1", "two": "ck/s2", "both": "mean"}.items():
        tool("export", source, f"{name}-adapter", "--format", "hf", "--adapter")
        tool("export", source, name, "--format", "hf")
        merged.append(merged_by_peft(transformers.AutoModelForCausalLM.from_pretrained(base), f"{name}-adapter"))
        prompts.append(load_file(f"{name}/prompt.safetensors"))
    assert_is_mean(merged.pop(), merged, [0.25, 0.75])
    assert_is_mean(weights("both"), merged, [0.25, 0.75])
    assert_is_mean(prompts.pop(), prompts, [0.25, 0.75])


def import_adapters(config, *names):
    for name in names:
        model = peft.get_peft_model(hf.bert(), config)
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(f"peft-{name}", save_embedding_layers=False)
        tool("import", f"peft-{name}", name)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"task_type": "SEQ_CLS", "target_modules": ["query", "value"], "lora_bias": True},
        {"target_modules": ["query", "word_embeddings"], "use_rslora": True, "rank_pattern": {"query": 3}},
        {"target_modules": ["query", "key"], "alpha_pattern": {"key": 5}},
    ],
)
def test_an_average_of_pefts_adapters_is_the_mean_of_their_models(settings):
    hf.save_bert()
    import_adapters(peft.LoraConfig(r=2, **settings), *"abc")
    tool("average", *"abc", "--weights", 3, 0, 1, "--output", "mean")
    tool("export", "mean", "adapter", "--format", "hf")
    parts = [merged_by_peft(hf.bert(), f"peft-{name}") for name in "ac"]
    assert_is_mean(merged_by_peft(hf.bert(), "adapter"), parts, [0.75, 0.25])


def test_adapters_that_cannot_be_stacked_are_refused():
    hf.save_bert()
    configs = {
        "use_dora": peft.LoraConfig(target_modules=["query"], use_dora=True),
        "pissa": peft.LoraConfig(target_modules=["query"], init_lora_weights="pissa"),
        "LOHA": peft.LoHaConfig(target_modules=["query"]),
    }
    for cause, config in configs.items():
        import_adapters(config, f"{cause}1", f"{cause}2")
        refused(f"{cause}1 {cause}2 --output out", f"{cause} cannot be averaged")
    for name in "ab":
        mastercopy.save(name, hf.lora())
    refused("a b --output out", "no adapter_config.json")


def test_models_and_tokenizers_that_differ_are_refused_even_at_one_shape():
    for name, words in (("one", "a b"), ("two", "b a")):
        Path(name).mkdir()
        Path(name, "vocab.txt").write_text("\n".join(f"[PAD] [UNK] [CLS] [SEP] [MASK] {words}".split()))
    flags = "--train-iters 0 --tokenizer-type BertWordPieceTokenizer --tokenizer-model-type"
    for name, own in {"a": "one", "b": "two", "c": "one --num-attention-heads 4", "d": "./one --seed 2"}.items():
        pretrain(f"{flags} {own} --experiment-name {name}").succeeded()
    refused("ck/a ck/b --output out", "another tokenizer")
    refused("ck/a ck/c --output out", "num_attention_heads is 2, and not 4")
    assert tool("average", "ck/a", "ck/d", "--output", "mean")["tensors"]


def test_imported_models_are_compared_by_their_configurations(caplog):
    for name, config in {"a": {"n_head": 2}, "b": {"n_head": 4}, "c": {"n_head": 2, "_name_or_path": "c"}}.items():
        Path(f"hf-{name}").mkdir()
        Path(f"hf-{name}/config.json").write_text(json.dumps(config))
        save_file({"w": torch.randn(3)}, f"hf-{name}/model.safetensors")
        tool("import", f"hf-{name}", name)
    refused("a b --output out", "n_head is 2, and not 4")
    tool("average", "a", "c", "--output", "mean")
    assert "record no tokenizer" in caplog.text


def test_bad_sources_and_flags_are_refused():
    for name, size in (("a", 3), ("b", 3), ("wide", 4)):
        save(name, w=torch.randn(size))
    save("i", w=torch.tensor([1, 2, 3]))
    save("j", w=torch.tensor([1, 2, 4]))
    refused("a wide --output out", r"w is \[3\] there and \[4\] here")
    refused("a i --output out", "another dtype")
    refused("i j --output out", "cannot be averaged")
    refused("a --output out", "two checkpoints or more")
    refused("a missing --output out", "missing does not exist")
    refused("a b --last 2 --output out", "Give the folder of a run")
    refused("a b --output wide", "not an empty folder")
    for shares in ("1", "1 -1", "1 nan", "0 0", "1 x"):
        refused(f"a b --output out --weights {shares}", "--weights")
    data = Path("b/model.safetensors").read_bytes()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:-4] + b"\xff" * 4, data[:-1], b"\0" + data[1:]):
        Path("b/model.safetensors").write_bytes(damaged)
        refused("a b --output out", r"b/model.safetensors is (damaged|not a whole)")

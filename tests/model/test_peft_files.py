"""PEFT's adapters as starting points, and tokens that a run adds."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from mastercopy import MastercopyError
from tests.support import llamas, zoo
from tests.support.llamas import assert_close, our_logits, ours, their_logits, theirs
from tests.support.programs import (
    NO_DROPOUT,
    assert_same_files,
    logged,
    moments,
    pretrain,
    same_bits,
    tool,
    weights,
)


def save_base(name):
    return llamas.save(name) if name in llamas.MODELS else zoo.save(name)


def save_adapter(base, folder="adapter", **settings):
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | settings
    adapted = peft.get_peft_model(theirs(base), peft.LoraConfig(**settings)).eval()
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * ("modules_to_save" in name) * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "folder", "settings"),
    [
        ("llama2", "llama2", {}),
        ("llama2", "adapter", {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("qwen2", "adapter", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
        ("gpt2", "adapter", {}),
        ("openai-gpt", "adapter", {}),
        ("phi3", "adapter", {}),
    ],
)
def test_an_adapter_alone_or_beside_its_model_is_trained_further(name, folder, settings):
    wanted = their_logits(save_adapter(save_base(name), folder, **settings))
    assert_close(our_logits(ours(f"--load-pretrained {folder}")[0]), wanted)
    pretrain(f"--load-pretrained {folder} --train-iters 2 --eval-iters 0", shape="").succeeded()
    assert all(".lora_" in key for key in moments("ck/glm/2"))
    tool("export", "ck/glm", "merged", "--format", "hf")
    tool("export", "ck/glm", "further", "--format", "hf", "--adapter")
    assert_close(their_logits(theirs("merged")), their_logits(theirs("further")))
    assert not torch.allclose(their_logits(theirs("merged")), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_is_more_than_lora_is_refused_by_name(settings, words):
    save_adapter(llamas.save("llama2"), **settings)
    with pytest.raises(MastercopyError, match=f"{words}.*merge_and_unload"):
        ours("--load-pretrained adapter")


@pytest.mark.parametrize("variant", ["kasa_config", "monteclora_config", "velora_config"])
def test_so_is_each_variant_that_cannot_be_averaged(variant):
    save_adapter(llamas.save("llama2"))
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {variant: {"set": True}}))
    with pytest.raises(MastercopyError, match=f"{variant}.*merge_and_unload"):
        ours("--load-pretrained adapter")


def test_an_adapter_for_a_layer_that_the_model_lacks_is_not_merged_into_nothing():
    save_adapter(llamas.save("llama2"))
    llamas.save("llama2", num_hidden_layers=1)
    with pytest.raises(MastercopyError, match=r"adapts model\.layers\.1\..*which its model lacks"):
        ours("--load-pretrained adapter --lora-rank 0")


def test_an_adapter_whose_base_is_gone_says_where_to_name_it():
    save_adapter(llamas.save("llama2"))
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone/model"}))
    with pytest.raises(MastercopyError, match=r"/gone/model.*base_model_name_or_path"):
        ours("--load-pretrained adapter")


@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama2", "--model-parallel-size 2"), ("smollm2", "--zero-stage 3"), ("gemma3_text", "--zero-stage 3")],
)
def test_lora_trains_the_rows_of_added_tokens_and_no_others(name, layout):
    rows = len(llamas.tokenizer_of(llamas.MODELS.get(name, (0, "bytes"))[1]))
    base = llamas.save(name, vocab_size=rows) if name in llamas.MODELS else zoo.save(name, vocab_size=rows)
    Path("corpus.txt").write_text(Path("corpus.txt").read_text().replace(".", "<stop>").replace("the", "<the>"))
    flags = f"--load-pretrained {base} --add-tokens <stop> <the> --lora-rank 2 --train-iters 2 --global-batch-size 4"
    flags += " --eval-iters 0 --resume " + NO_DROPOUT * (name in llamas.MODELS)
    assert "frozen" not in pretrain(f"{flags} --experiment-name plain", shape="").succeeded().output
    pretrain(f"{flags} {layout} --experiment-name whole", 2, shape="").succeeded()
    for _ in range(2):
        pretrain(f"{flags} {layout} --exit-interval 1", 2, shape="").succeeded()
    assert_same_files("ck/glm/2", "ck/whole/2")
    for field in ("loss", "grad_norm"):
        assert logged("glm", field) == pytest.approx(logged("plain", field), rel=1e-4)

    tool("export", "ck/glm", "out", "--format", "hf")
    tokens = transformers.AutoTokenizer.from_pretrained("out")("<the><stop>", add_special_tokens=False).input_ids
    assert tokens == [rows + 1, rows]
    tables = [key for key, value in weights(base).items() if len(value) == rows]
    for key in tables:
        assert same_bits(weights("out")[key][:rows], weights(base)[key])
        assert (weights("out")[key][rows:] - weights("ck/glm/2")[key][rows:]).abs().min() > 0
    texts = [[5, rows, 7, rows + 1, 9]]
    assert_close(our_logits(ours("--load-pretrained ck/glm")[0], texts), their_logits(theirs("out"), texts))
    tool("average", "ck/glm/1", "ck/glm/2", "--output", "mean")
    for key in (key for key in weights("mean") if "lora_rows" in key):
        torch.testing.assert_close(weights("mean")[key], (weights("ck/glm/1")[key] + weights("ck/glm/2")[key]) / 2)
    pretrain(f"{flags} --train-iters 3 --add-tokens <more>", shape="").refused("--add-tokens", "contradicts")

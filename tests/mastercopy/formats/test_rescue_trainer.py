"""Importing our Trainer's folders, and exporting the adapters in the stock Trainer's."""

import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import mastercopy
import mastercopy.hf
from mastercopy.live import zero
from mastercopy.storage import manifest as manifests
from tests.support.launch import launch
from tests.support.programs import assert_same_tensors, manifest, moments, tool

ROWS = [{"input_ids": (ids := torch.arange(8) * (n + 1) % 50), "labels": ids} for n in range(8)]
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
ON_QUERIES = {"target_modules": ["q_proj"]}
ADAPTERS = {
    "lora": (peft.LoraConfig, {}),
    "added-tokens": (peft.LoraConfig, {}),
    "named": (peft.LoraConfig, {"modules_to_save": ["norm"]}),
    "trainable-tokens": (peft.LoraConfig, {"trainable_token_indices": [2, 3]}),
    "tied": (peft.LoraConfig, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora": (peft.LoraConfig, {"use_dora": True}),
    "embeddings": (peft.LoraConfig, {"target_modules": ["embed_tokens", "q_proj"]}),
    "bias": (peft.LoraConfig, {"bias": "all", "lora_bias": True}),
    "ia3": (peft.IA3Config, {}),
    "loha": (peft.LoHaConfig, ON_QUERIES),
    "lokr": (peft.LoKrConfig, ON_QUERIES),
    "oft": (peft.OFTConfig, ON_QUERIES | {"oft_block_size": 4}),
    "norms": (peft.LNTuningConfig, {}),
    "tokens-only": (peft.TrainableTokensConfig, {"token_indices": [2, 3]}),
    "prompt": (peft.PromptTuningConfig, {"num_virtual_tokens": 3}),
    "prefix": (peft.PrefixTuningConfig, {"num_virtual_tokens": 3}),
    "vera": (peft.VeraConfig, ON_QUERIES | {"r": 4}),
    "p-tuning": (peft.PromptEncoderConfig, {"num_virtual_tokens": 3, "encoder_hidden_size": 4}),
}
FULL = ("llama", "llama-embed_tokens", "mixtral", "mixtral-experts", "mixtral-mlp")  # after the dash, what is frozen
OURS = ("added-tokens", "named", "prompt")


def base_model(folder, case=""):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    if case == "added-tokens":
        torch.manual_seed(0)
        model.resize_token_embeddings(53, mean_resizing=False)
    return model


def adapted(folder, case):
    kind, settings = ADAPTERS[case]
    name = "mine" if case == "named" else "default"
    return peft.get_peft_model(base_model(folder, case), kind(task_type="CAUSAL_LM", **settings), adapter_name=name)


def full_model(case):
    """Transformers saves Mixtral's experts under other names."""
    torch.manual_seed(len(case))
    if "mixtral" in case:
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    else:
        config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(case.partition("-")[2] not in name.split("."))
    return model


def _train(trainer_class, model, output, stage=None):
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 9999},
    }
    args = transformers.TrainingArguments(
        output, deepspeed=config if stage else None, use_cpu=True, max_steps=1, learning_rate=0.1, disable_tqdm=True
    )
    trainer = trainer_class(model, args, train_dataset=ROWS)
    trainer.train()
    return trainer


def _save_stock(folder):
    os.chdir(folder)
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    zero.import_deepspeed()
    for number, case in enumerate(ADAPTERS):
        model = adapted(folder, case)
        trainer = _train(transformers.Trainer, model, f"stock-{case}", 1 + number % 2)
        trainer.deepspeed.save_checkpoint(f"engine-{case}")  # with the frozen base, and without PEFT's file
        model.active_peft_config.save_pretrained(f"engine-{case}")
    model = base_model(folder)
    model.add_adapter(peft.LoraConfig())
    _train(transformers.Trainer, model, "stock-unwrapped", 2)


def _save_ours(folder):
    os.chdir(folder)
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    models = {case: full_model(case) for case in FULL}
    for case, model in (models | {case: adapted(folder, case) for case in OURS}).items():
        optimizer = _train(mastercopy.hf.Trainer, model, case).optimizer
        state = {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}
        held = {f"{name}.{key}": each[key] for name, each in state.items() for key in each if key != "step"}
        torch.save((model.state_dict(), held), f"{case}.pt")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_bias=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    for save in (_save_stock, _save_ours):
        launch(save, 1, folder).succeeded()
    return folder


def copy_of(folder, lists_frozen):
    """Earlier releases did not list the frozen tensors."""
    shutil.copytree(folder, "copy")
    if not lists_frozen:
        content = manifests.read(Path("copy/mastercopy"))
        content["record"].pop("left_out", None)
        Path("copy/mastercopy/manifest.json").write_bytes(manifests.encode(content))
    return "copy"


@pytest.mark.parametrize("lists_frozen", [True, False])
@pytest.mark.parametrize("case", FULL)
def test_our_trainers_folder_is_imported_whole_with_its_moments(saved, case, lists_frozen):
    tool("import", copy_of(saved / case / "checkpoint-1", lists_frozen), "rescued")
    state, held = torch.load(saved / f"{case}.pt")
    assert_same_tensors(moments("rescued"), held)
    assert manifest("rescued")["optimizer"] == manifest("copy/mastercopy")["optimizer"]
    model = full_model(case)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW([{"params": [p for n, p in trained if ("norm" in n) == x]} for x in (False, True)])
    mastercopy.load("rescued", model, optimizer)
    assert_same_tensors(model.state_dict(), state)
    for number, source in enumerate(("rescued", "copy")):
        tool("export", source, f"hf-{number}", "--format", "hf")
        assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(f"hf-{number}").state_dict(), state)


def test_renamed_frozen_tensors_of_an_unknown_class_are_refused(saved, monkeypatch):
    monkeypatch.setattr("mastercopy.formats.imports.trainer.model_class", lambda folder: None)
    with pytest.raises(SystemExit, match="cannot be imported whole"):
        tool("import", saved / "mixtral-experts/checkpoint-1", "rescued")


def adapter_file(folder):
    return next(Path(folder).glob("**/adapter_model.safetensors"))


@pytest.mark.parametrize("case", OURS)
def test_our_trainers_adapter_is_imported_with_its_moments(saved, case):
    folder = saved / case / "checkpoint-1"
    tool("import", folder, "rescued")
    assert_same_tensors(moments("rescued"), torch.load(saved / f"{case}.pt")[1])
    for number, source in enumerate(("rescued", folder)):
        tool("export", source, f"hf-{number}", "--format", "hf")
        assert_same_tensors(load_file(adapter_file(f"hf-{number}")), load_file(adapter_file(folder)))


def test_an_optimizer_that_the_stock_code_saved_is_named_as_not_imported():
    _train(transformers.Trainer, full_model("llama"), "stock")
    assert tool("import", "stock/checkpoint-1", "rescued")["unread_state"] == ["optimizer.pt"]
    with pytest.raises(mastercopy.CheckpointError, match=r"Trainer's folder.*mastercopy import"):
        mastercopy.load("stock/checkpoint-1", full_model("llama"))


@pytest.mark.parametrize("case", ["unwrapped", *(case for case in ADAPTERS if case != "p-tuning")])
def test_an_exported_adapter_is_pefts_own(saved, case):
    folder = saved / f"stock-{case}/checkpoint-1"
    tool("import", folder, "rescued")
    for number, source in enumerate((folder, "rescued")):
        tool("export", source, f"hf-{number}", "--format", "hf", "--trainable-only")
        assert_same_tensors(load_file(adapter_file(f"hf-{number}")), load_file(adapter_file(folder)))


@pytest.mark.parametrize("case", [case for case in ADAPTERS if case not in ("vera", "p-tuning")])
def test_an_adapter_is_exported_without_pefts_file(saved, case):
    tool("export", saved / f"engine-{case}", "hf", "--format", "hf")
    models = []
    for path in ("hf", adapter_file(saved / f"stock-{case}").parent):
        base = base_model(saved, case)
        base.get_input_embeddings().weight.data[50:] = len(models)  # only the adapter can give the added rows
        models.append(peft.PeftModel.from_pretrained(base, path).state_dict())
    assert_same_tensors(*models)
    assert not any("mlp.up_proj.weight" in name for name in load_file(adapter_file("hf")))


@pytest.mark.parametrize(
    ("folder", "message"), [("stock-p-tuning/checkpoint-1", "has prompt_embeddings"), ("engine-p-tuning", "P_TUNING")]
)
def test_a_prompt_that_a_network_computes_is_refused(saved, folder, message):
    with pytest.raises(SystemExit, match=message):
        tool("export", saved / folder, "hf", "--format", "hf")

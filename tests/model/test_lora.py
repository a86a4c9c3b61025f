"""LoRA against PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import commands
from mastercopy import MastercopyError
from mastercopy.live.masters import master_of
from tests.support import llamas
from tests.support.llamas import assert_close, our_logits, ours, their_logits, theirs
from tests.support.programs import (
    NO_DROPOUT,
    SHAPE,
    assert_same_tensors,
    finetune,
    logged,
    manifest,
    moments,
    pretrain,
    same_bits,
    tool,
    weights,
)

LORA = f"--lora-rank 4 --lora-alpha 12 --lr-decay-style constant {NO_DROPOUT}"


def base_of(family):
    if family != "gpt2":
        return llamas.save(family)
    shape = f"{SHAPE} --max-position-embeddings 128 --make-vocab-size-divisible-by 384"
    pretrain("--train-iters 3 --experiment-name base", shape=shape).succeeded()
    tool("export", "ck/base", "gpt2-base", "--format", "hf")
    return "gpt2-base"


def without_adapters(tensors):
    return {name: value for name, value in tensors.items() if ".lora_" not in name}


def _texts():
    from training import pretraining

    steps, original = [], pretraining.token_microbatch

    def noting(samples):
        steps.append([[*sample.tokens.tolist(), int(sample.targets[-1])] for sample in samples])
        return original(samples)

    pretraining.token_microbatch = noting
    return steps


@pytest.mark.parametrize(
    ("family", "modules", "ranks"),
    [("qwen3", "", 1), ("llama2", "", 2), ("qwen2", "--lora-modules V_PROJ,q_proj", 1), ("gpt2", "", 2)],
)
def test_ten_steps_follow_peft_and_both_exports_give_our_logits(family, modules, ranks):
    base = base_of(family)
    flags = f"--load-pretrained {base} {LORA} {modules} --model-parallel-size {ranks} --eval-iters 0"
    pretrain(f"{flags} --train-iters 0 --experiment-name start", ranks, shape="").succeeded()
    steps = pretrain(f"{flags} --train-iters 10", ranks, _texts, shape="").succeeded().values[0]

    tool("export", "ck/start", "start", "--format", "hf", "--adapter")
    witness = peft.PeftModel.from_pretrained(theirs(base), "start", is_trainable=True).eval()
    trained = [parameter for parameter in witness.parameters() if parameter.requires_grad]
    assert len(trained) == len(moments("ck/glm/10")) / 2 == {"qwen2": 8, "gpt2": 16}.get(family, 28)
    adam, losses = torch.optim.AdamW(trained, lr=1e-2, weight_decay=0.01), []
    for texts in steps:
        loss = F.cross_entropy(their_logits(witness, texts), torch.tensor([id for text in texts for id in text[1:]]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        adam.zero_grad()
        losses.append(loss.item())
    assert logged("glm", "loss") == pytest.approx(losses, abs=1e-4)
    assert_same_tensors(without_adapters(weights("ck/glm/10")), weights("ck/base/3" if family == "gpt2" else base))

    wanted = our_logits(ours("--load-pretrained ck/glm")[0])
    assert (wanted - their_logits(theirs(base))).abs().max() > 0.1
    tool("export", "ck/glm", "merged", "--format", "hf")
    tool("export", "ck/glm", "adapter", "--format", "hf", "--adapter")
    assert_close(wanted, their_logits(theirs("merged")))
    assert_close(wanted, their_logits(peft.PeftModel.from_pretrained(theirs(base), "adapter")))
    Path("adapter").rename("moved")
    assert_close(wanted, their_logits(theirs("moved")))
    assert json.loads(Path("moved/adapter_config.json").read_text())["base_model_name_or_path"] is None


def test_an_adapter_on_a_changed_base_brings_that_base():
    flags = f"--load-pretrained {llamas.save('llama2')} {LORA} --max-position-embeddings 256 --rope-scaling yarn"
    pretrain(f"{flags} --train-iters 2", shape="").succeeded()
    tool("export", "ck/glm", "adapter", "--format", "hf", "--adapter")
    exported = theirs("adapter")
    assert exported.config.rope_parameters["rope_type"] == "yarn"
    assert_close(our_logits(ours("--load-pretrained ck/glm")[0]), their_logits(exported))


def test_a_base_that_has_changed_or_gone_since_is_not_named():
    pretrain(f"--load-pretrained {llamas.save('llama2')} {LORA} --train-iters 2", shape="").succeeded()
    wanted = our_logits(ours("--load-pretrained ck/glm")[0])
    shutil.rmtree("llama2")
    tool("export", "ck/glm", "gone", "--format", "hf", "--adapter")
    tool("export", "ck/glm", "llama2", "--format", "hf")
    tool("export", "ck/glm", "replaced", "--format", "hf", "--adapter")
    llamas.change_config(llamas.save("llama2"), rms_norm_eps=0.5)
    tool("export", "ck/glm", "edited", "--format", "hf", "--adapter")
    for folder in ("gone", "replaced", "edited"):
        assert_close(wanted, their_logits(theirs(folder)))
    assert_close(wanted, our_logits(ours("--load-pretrained gone")[0]))


def test_a_new_run_keeps_the_adapters_or_merges_them_and_a_continued_one_cannot_change_them():
    pretrain(f"--load-pretrained {llamas.save('qwen2')} {LORA} --train-iters 3", shape="").succeeded()
    wanted = our_logits(ours("--load-pretrained ck/glm")[0])
    for name, flags, rank in (("kept", "", 4), ("full", "--lora-rank 0", None), ("other", "--lora-rank 2", 2)):
        output = (
            pretrain(f"--load-pretrained ck/glm {flags} --train-iters 0 --experiment-name {name}", shape="")
            .succeeded()
            .output
        )
        record = manifest(f"ck/{name}/0")["record"]
        assert record["model"].get("lora", {}).get("rank") == rank
        assert ("merged its LoRA adapters" in output) == ("base_model" not in record) == (name != "kept")
        assert_close(our_logits(ours(f"--load-pretrained ck/{name}")[0]), wanted)
    for flags in ("--lora-rank 2", "--lora-alpha 1", "--lora-modules q_proj", "--lora-rank 0"):
        pretrain(f"--resume --train-iters 4 {flags}", shape="").refused(flags, "contradicts")
    pretrain("--load ck/full --lora-rank 2 --train-iters 4 --experiment-name x", shape="").refused("which has none")


def test_a_glm_and_a_bert_train_only_their_adapters_and_heads():
    pretrain("--train-iters 2 --experiment-name base").succeeded()
    finetune(f"--load-pretrained ck/base {LORA} --lora-dropout 0.1 --epochs 1 --cloze-eval", shape="").succeeded()
    assert_same_tensors(without_adapters(weights("ck/glm/6")), weights("ck/base/2"))
    tool("export", "ck/glm/6", "merged", "--format", "glm")
    flags = "--num-attention-heads 2 --tokenizer-type ByteTokenizer --make-vocab-size-divisible-by 1"
    merged, _ = ours(f"--load-pretrained merged {flags}")
    texts = [list(b"the river rose")]
    assert_close(our_logits(merged, texts), our_logits(ours("--load-pretrained ck/glm/6")[0], texts))

    config = transformers.BertConfig(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    transformers.BertModel(config).save_pretrained("bert")
    flags = f"--load-pretrained bert {LORA} --lora-modules query value --epochs 1 --experiment-name bert"
    finetune(f"{flags} --fp16 --zero-stage 3 --checkpoint-activations", 2, shape="").succeeded()
    trained = {name.rpartition(".")[0] for name in moments("ck/bert/3")}
    assert len(trained) == 8 + 4
    assert all(value.abs().max() > 0 for value in moments("ck/bert/3").values())
    name = "encoder.layer.0.attention.self.query.weight"
    assert same_bits(weights("ck/bert/3")[f"bert.{name}"], weights("bert")[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_have_no_master_or_gradient_and_a_backup_only_if_it_adds_bits(dtype):
    model, _ = ours(f"--load-pretrained {llamas.save('llama2', dtype=dtype)} --lora-rank 2 --bf16", trains=True)
    model(llamas.batch_of().to(next(model.parameters()).device)).log_probs.sum().backward()
    for name, parameter in model.named_parameters():
        master = master_of(parameter)
        if ".lora_" in name:
            assert master.requires_grad
            assert parameter.grad is not None
        else:
            assert parameter.grad is None
            assert master is None if dtype == torch.bfloat16 else master.is_cpu and not master.requires_grad


def test_dropout_falls_on_the_adapters_input_alone():
    model, _ = ours(f"--load-pretrained {llamas.save('llama2')} --lora-rank 2 --lora-dropout 0.5")
    layer, seen = model.model.layers[0].mlp.up_proj, []
    layer.lora_A.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert torch.equal(our_logits(model.train()), our_logits(model))  # B is zero, so other masks change nothing
    torch.testing.assert_close(our_logits(model), our_logits(model.eval()))
    assert [float((rows == 0).float().mean()) for rows in seen] == pytest.approx([0.5] * 3, abs=0.05)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-modules qproj", "Did you mean q_proj"),
        ("--lora-modules lm_head", "not a layer that a Llama adapts"),
        ("--freeze-transformer --tune-prefix-layers 1", "weights that LoRA freezes"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    with pytest.raises(MastercopyError, match=words):
        ours(f"--load-pretrained {llamas.save('llama2')} --lora-rank 2 {flags}")


def test_only_a_lora_checkpoint_has_an_adapter_to_export():
    pretrain("--train-iters 0", shape=SHAPE).succeeded()
    with pytest.raises(SystemExit, match="was not trained with --lora-rank"):
        commands.main(["export", "ck/glm", "out", "--format", "hf", "--adapter"])
    assert not Path("out").exists()

"""What a run starts from, and what it does with a used folder."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from mastercopy.runs.folder import RunFolder
from mastercopy.storage import manifest as manifests
from tests.support import spies
from tests.support.models import pretrained
from tests.support.programs import (
    SHAPE,
    assert_same_files,
    assert_same_tensors,
    finetune,
    json_lines,
    logged,
    manifest,
    pretrain,
    same_bits,
    weights,
)

TABLES = ["transformer.position_embeddings.weight", "transformer.block_position_embeddings.weight"]


@pytest.fixture
def base():
    pretrain("--train-iters 4 --save-interval 2 --experiment-name base").succeeded()
    return "ck/base"


def test_pretraining_learns_and_writes_its_logs():
    outcome = pretrain("--train-iters 40 --log-interval 10 --eval-interval 20 --batch-size 8").succeeded()
    lines = json_lines("runs/glm/metrics.jsonl")
    assert [line["iteration"] for line in lines] == [10, 20, 30, 40]
    speeds = ["tokens_per_second", "model_flops_per_second", "peak_memory_bytes"]
    assert list(lines[0]) == ["iteration", "loss", "lr", "grad_norm", "loss_scale", "skipped", "retries", *speeds]
    assert all(lines[0][name] > 0 for name in speeds)
    assert [line["iteration"] for line in json_lines("runs/glm/validation.jsonl")] == [20, 40]
    assert json_lines("runs/glm/validation.jsonl")[-1]["loss"] < 3.2 < lines[0]["loss"]
    events = next(Path("runs/glm").glob("events.out.tfevents.*")).read_bytes()
    assert all(
        f"Train/{tag}".encode() in events for tag in ("lr", "train_loss", "elapsed_time", "valid_loss", "valid_ppl")
    )
    assert "iteration 40/40 | loss" in outcome.output
    assert Path("ck/glm/latest_checkpointed_iteration.txt").read_text() == "40"


def test_finetuning_in_fp16_at_rate_zero_saves_the_bits_it_loaded(base):
    outcome = finetune(
        f"--load-pretrained {base} --fp16 --initial-loss-scale 8 --lr 0 --epochs 1", 2, shape="--cloze-eval"
    ).succeeded()
    assert "ck/base/4" in outcome.output
    assert "optimizer state is unused" in outcome.output
    assert logged("glm", "skipped") == [0, 0, 0]
    assert_same_tensors(weights("ck/glm/best"), weights("ck/base/4"))


@pytest.mark.parametrize("init", ["random", "copy"])
def test_new_positions_leave_short_inputs_alone_and_train(base, init):
    grow = f"--load-pretrained {base} --max-position-embeddings 140 --seq-length 140 "
    grow += f"--position-init {init} --weight-decay 0"
    pretrain(f"{grow} --train-iters 0 --experiment-name grown", shape="").succeeded()
    pretrain(
        f"{grow} --train-iters 2 --fp16 --loss-scale 64 --bert-prob 0 --gpt-min-ratio 0.8 --experiment-name long",
        shape="",
    ).succeeded()
    pretrain(f"{grow} --train-iters 2 --fp16 --loss-scale 64 --bert-prob 1", shape="").succeeded()
    ids, positions = torch.randint(256, (2, 30)), torch.randint(65, (2, 2, 30))
    assert same_bits(*(pretrained(path)(ids, positions, 9)[0] for path in (base, "ck/grown")))
    grown = weights("ck/grown/0")
    for table, run in zip(TABLES, ("glm", "long"), strict=True):
        assert same_bits(grown[table][65:130], grown[table][:65]) == (init == "copy")
        assert (weights(f"ck/{run}/2")[table][65:90] != grown[table][65:90]).any(1).all()


def test_fewer_positions_leave_the_tables(base):
    pretrain(f"--load-pretrained {base} --max-position-embeddings 50 --train-iters 0", shape="").succeeded()
    assert_same_tensors(weights("ck/glm/0"), weights("ck/base/4"))


def test_a_hugging_face_gpt2_becomes_a_glm():
    from transformers import GPT2Config, GPT2LMHeadModel

    original = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, n_positions=64)).eval()
    original.save_pretrained("hf", max_shard_size="1MB")
    pretrain("--load-pretrained hf --block-lm --task-mask --train-iters 0", shape="").succeeded()
    saved = weights("ck/glm/0")
    assert saved["word_embeddings.weight"].shape == (50265, 8)
    assert same_bits(saved["word_embeddings.weight"][:50257], original.transformer.wte.weight)
    assert saved[TABLES[1]].shape == (65, 8)
    assert not saved[TABLES[1]].any()
    shutil.rmtree("hf")
    model = pretrained("ck/glm")
    ids = torch.tensor([model.tokenizer.encode("The tokenizer came along")])
    torch.testing.assert_close(model(ids)[0][..., :50257], original(ids).logits)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--load-pretrained ck/bsae", ["ck/bsae does not exist"]),
        ("--load ./nowhere", ["./nowhere does not exist"]),
        ("--load-pretrained ck", ["no checkpoint", "ck/base"]),
        ("--load-pretrained corpus.txt", ["is a file"]),
        ("--load-pretrained ck/base --num-attention-heads 4", ["--num-attention-heads 4 contradicts"]),
        ("--load-pretrained ck/base --task-mask", ["--task-mask contradicts"]),
        ("--load-pretrained ck/base --tokenizer-type GPT2BPETokenizer", ["--tokenizer-type", "ByteTokenizer"]),
        ("--experiment-name base", ["ck/base holds an earlier run", "--resume", "--overwrite"]),
        ("--experiment-name base --resume --hidden-size 40", ["--hidden-size 40 contradicts"]),
        ("--experiment-name base --resume --max-position-embeddings 99", ["--max-position-embeddings 99"]),
        ("--experiment-name base --resume --split 8,2,0", ["--train-data", "changed"]),
        ("--seq-length 65", ["--seq-length 65", "64 positions"]),
        ("--hidden-size 21", ["does not divide", "Try"]),
        ("--compile --zero-stage 3", ["--compile does not go with"]),
        ("--fp16 --bf16", ["--fp16 and --bf16"]),
        ("--fp16 --fp32-modules nothing", ["'nothing' matches no layer"]),
        ("--train-data wikibook", ["wikibook", "Give the path"]),
        ("--model-parallel-size 3", ["--model-parallel-size 3"]),
        ("--freeze-transformer", ["nothing to train"]),
        ("--save corpus.txt/ck", ["cannot write to corpus.txt/ck"]),
        ("--lr-decya-style cosine", ["Did you mean --lr-decay-style?"]),
    ],
)
def test_bad_starts_stop_every_rank_with_one_line(base, flags, words):
    pretrain(f"--train-iters 6 {flags}", 2).refused(*words)
    assert RunFolder(base).tags() == ["2", "4"]


def test_a_mismatched_name_stops_the_run(base):
    from mastercopy.checkpoint.reading import NativeCheckpoint
    from mastercopy.checkpoint.saving import save_to

    source = NativeCheckpoint(Path("ck/base/4"))
    tensors, name = weights("ck/base/4"), "transformer.final_layernorm.bias"
    source.tensors = {f"model.{each}" if each == name else each: info for each, info in source.tensors.items()}
    source.read = lambda each: tensors[each.removeprefix("model.")]
    save_to(Path("renamed"), source, source.record, {}, with_optimizer=False)
    pretrain("--load-pretrained renamed --train-iters 1").refused(f"missing: {name}", f"unexpected: model.{name}")


def test_load_continues_and_with_finetune_takes_only_weights(base):
    pretrain(f"--load {base}/2 --train-iters 4").succeeded()
    assert_same_files("ck/glm/4", "ck/base/4")
    assert logged("glm", "iteration") == [3, 4]
    pretrain(f"--load {base} --finetune --train-iters 1 --lr 0 --experiment-name new").succeeded()
    assert_same_tensors(weights("ck/new/1"), weights("ck/base/4"))


def test_a_checkpoint_without_optimizer_state_continues_only_on_request():
    pretrain("--train-iters 2 --no-save-optim --no-save-rng").succeeded()
    assert sorted(manifest("ck/glm/2")["files"]) == ["model.safetensors"]
    pretrain("--train-iters 3 --resume").refused("no optimizer state", "--no-load-optim")
    assert "--train-iters 2 -> 3" in pretrain("--train-iters 3 --resume --no-load-optim").succeeded().output


def test_overwrite_moves_the_earlier_run_aside_after_loading_from_it(base):
    before = weights("ck/base/4")
    outcome = pretrain(
        f"--load-pretrained {base} --experiment-name base --overwrite --train-iters 1 --lr 0"
    ).succeeded()
    assert "ck/base/superseded-1" in outcome.output
    assert (RunFolder(base).tags(), RunFolder("ck/base/superseded-1").tags()) == (["1"], ["2", "4"])
    assert_same_tensors(weights("ck/base/1"), before)
    assert len(json_lines("runs/base/superseded-1/metrics.jsonl")) == 4


def test_going_back_to_an_earlier_tag_sets_the_later_ones_aside(base):
    pretrain(f"--load {base}/2 --experiment-name base --train-iters 3").succeeded()
    assert (RunFolder(base).tags(), RunFolder("ck/base/superseded-1").tags()) == (["2", "3"], ["4"])
    assert logged("base", "iteration") == [1, 2, 3]
    assert logged("base/superseded-1", "iteration") == [1, 2, 3, 4]


def test_resume_passes_over_a_damaged_checkpoint_and_load_names_it(base):
    shutil.copytree("ck/base/4", "whole")
    Path("ck/base/4/optimizer.safetensors").write_bytes(b"")
    pretrain(f"--train-iters 4 --load {base}", 2).refused("ck/base/4/optimizer.safetensors is damaged")
    outcome = pretrain("--train-iters 4 --resume --experiment-name base").succeeded()
    assert "WARNING: resuming skips the checkpoint ck/base/4" in outcome.output
    assert Path("ck/base/damaged-1/4").is_dir()
    assert_same_files("ck/base/4", "whole")
    assert logged("base", "iteration") == [1, 2, 3, 4]


def test_resume_stops_if_no_checkpoint_is_usable(base):
    Path("ck/base/2/manifest.json").unlink()
    Path("ck/base/4/model.safetensors").unlink()
    pretrain("--train-iters 6 --resume --experiment-name base").refused("none of the 2", "model.safetensors is missing")
    assert RunFolder(base).tags() == ["2", "4"]


def test_resume_does_not_take_a_newer_format_for_damage(base):
    Path("ck/base/4/manifest.json").write_bytes(manifests.encode({"format_version": 99}))
    pretrain("--train-iters 6 --resume --experiment-name base").refused("format version 99", "Upgrade")
    assert RunFolder(base).tags() == ["2", "4"]


@pytest.mark.parametrize(("ranks", "more"), [(1, ""), (2, "--async-save")])
def test_finetuning_resumes_bit_exactly_in_the_middle_of_an_epoch(ranks, more):
    flags = f"--epochs 3 --batch-size {4 // ranks} --fp16 --initial-loss-scale 64 --hysteresis 1 --on-overflow skip"
    flags += f" --save-epoch 100 --resume {more}"
    overflow = partial(spies.poison, "word_embeddings.weight", {4, 5})
    finetune(f"{flags} --experiment-name whole", ranks, overflow).succeeded()
    assert sorted(RunFolder("ck/whole").tags()) == ["18", "best"], "one rolling checkpoint is left"
    for _ in range(5):
        assert not Path("runs/glm/test_results.json").exists()
        finetune(f"{flags} --exit-interval 4", ranks, overflow).succeeded()
    for tag in ("18", "best"):
        assert_same_files(f"ck/glm/{tag}", f"ck/whole/{tag}")
    for name in ("results.json", "test_results.json", "cb-dev.jsonl", "validation.jsonl"):
        assert Path("runs/glm", name).read_text() == Path("runs/whole", name).read_text()
    assert logged("glm", "loss") == logged("whole", "loss")


@pytest.mark.parametrize(
    "layout",
    [
        "--fp16 --initial-loss-scale 4",
        "--fp16 --loss-scale 8",
        "--bf16",
        "",
        "--zero-stage 0",
        "--zero-stage 2 --bf16",
        "--zero-stage 3 --fp16 --initial-loss-scale 2",
    ],
)
def test_lasting_overflow_stops_the_run_and_leaves_the_last_good_checkpoint(layout):
    name = "transformer.layers.0.attention.dense.weight"
    outcome = pretrain(
        f"--train-iters 30 --save-interval 3 --keep-last 1 {layout}", 2, partial(spies.poison, name, range(4, 31), 1)
    )
    outcome.refused(f"first parameter affected is {name}", "--bf16" if "--fp16" in layout else "--lr")
    (tag,) = RunFolder("ck/glm").tags()
    pretrain(f"--train-iters 30 --exit-interval 3 --experiment-name good {layout}", 2).succeeded()
    assert_same_tensors(weights(f"ck/glm/{tag}"), weights("ck/good/3"))


def test_a_real_overflow_is_cured_by_keeping_its_layer_in_fp32(base):
    import mastercopy

    model = pretrained(base)
    model.transformer.layers[1].mlp.dense_h_to_4h.weight.data *= 1e6
    mastercopy.save("large", model)
    flags = f"{SHAPE} --load-pretrained large --train-iters 8 --fp16 --loss-scale 1 --lr 1e-5"
    pretrain(flags).refused("not finite")
    pretrain(f"{flags} --fp32-modules layers.1.mlp").succeeded()
    assert logged("glm", "skipped") == [0] * 8


def test_a_run_that_ends_diverged_or_has_nothing_to_learn_fails():
    pretrain("--train-iters 4 --bf16 --lr 1e12").refused("not finite")
    pretrain("--train-iters 2 --avg-block-length 30 --seq-length 8 --bert-prob 1").refused("no token to learn from")
    assert RunFolder("ck/glm").tags() == []


def test_finetuning_continues_only_the_same_finetuning(base):
    finetune(f"--epochs 1 --load {base}").refused("not a finetuning run", "--load-pretrained")
    finetune("--epochs 2 --resume").succeeded()
    finetune("--epochs 2 --resume --pattern-id 3").refused("--task (or its pattern) changed")
    finetune("--epochs 0 --load-pretrained ck/glm --cloze-eval=false --experiment-name head", shape="").refused(
        "no trained classifier head"
    )

    finetune("--epochs 3 --lr 0 --load ck/glm --no-validation --experiment-name longer").succeeded()
    assert_same_files("ck/longer/best", "ck/glm/best")
    finetune("--epochs 3 --resume --exit-interval 1").succeeded()
    assert not Path("runs/glm/test_results.json").exists()
    assert Path("runs/glm/superseded-1/test_results.json").exists()


def test_a_resumed_run_does_not_adopt_the_logs_of_another_of_its_name():
    flags = "--train-iters 2 --exit-interval 1 --resume"
    pretrain(flags).succeeded()
    pretrain("--train-iters 1 --save elsewhere").succeeded()
    pretrain(flags).succeeded()
    assert logged("glm", "iteration") == [2]

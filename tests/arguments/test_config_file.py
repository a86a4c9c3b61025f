"""`--config`, switches with a value, and the suggestions for an unknown flag."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from arguments import FINETUNE, GENERATE, PRETRAIN, get_args, parse
from mastercopy import MastercopyError
from tests.support import llamas
from tests.support.launch import ROOT, launch
from tests.support.programs import (
    assert_same_files,
    finetune_flags,
    manifest,
    pretrain_flags,
    run_program,
)

FLAGS = (
    "--task CB --lr 1e-5 --fp16 --experiment-name 001 --fp32-modules a b --top-k 3 --length-penalty=-1 --zero-stage 2"
)
FORMS = {
    "plain.yaml": "task: CB\nlr: 1e-5\nfp16: true\nexperiment_name: 001\nfp32_modules: [a, b]\ntop_k: 3\n"
    "length_penalty: -1\nzero_stage: 2\n",
    "typed.YML": "\ufeff# mine\r\n---\r\n--task: 'CB'\r\n\r\nLR: 0.00001  # low\r\nFP16: Yes\r\nbf16: off\r\nsave:\r\n"
    "experiment-name: '001'\r\nfp32-modules:\r\n- a\r\n- b\r\ntop-k: 3\r\nlength-penalty: -1.0\r\nzero-stage: 2",
    "flags.json": '{"task": "CB", "lr": 1e-5, "fp16": true, "experiment_name": "001", "fp32_modules": ["a", "b"],\n'
    '\t"top_k": 3, "length_penalty": -1, "zero_stage": 2, "load": null, "valid_data": [], "local_rank": 3}',
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_means_what_its_flags_mean(name):
    Path(name).write_bytes(FORMS[name].encode())
    assert parse(FINETUNE, ["--config", name]) == parse(
        FINETUNE, FLAGS.split() + ["--bf16=off"] * ("bf16" in FORMS[name])
    )
    assert get_args([f"--config={name}"]).lr == 1e-5


def test_the_command_line_wins_wherever_it_stands_and_a_later_file_over_an_earlier():
    Path("a.yaml").write_text("lr: 1\nseed: 1\nepochs: 1\nfp16: true\ncloze_eval: true\nfp32_modules: [a, b]")
    Path("b.yaml").write_text("seed: 2\nepochs: 2")
    args = parse(
        FINETUNE, shlex.split("--epochs 3 --config a.yaml --config b.yaml --bf16 --cloze-eval=false --fp32-modules c")
    )
    assert (args.lr, args.seed, args.epochs, args.fp32_modules) == (1, 2, 3, ("c",))
    assert (args.fp16, args.bf16, args.cloze_eval) == (False, True, False)
    assert parse(FINETUNE, ["--fp16=false", "--fp16"]).fp16
    Path("b.yaml").write_text("bf16: true")
    for later in ("--config=b.yaml", "--bf16=true"):
        assert not parse(FINETUNE, ["--config", "a.yaml", later]).fp16


@given(st.text(st.characters(codec="utf-8", exclude_characters="~")), st.sampled_from(["a.json", "a.yaml"]))
def test_any_text_survives_a_file(text, name):
    Path(name).write_text((json.dumps if name == "a.json" else yaml.safe_dump)({"prompt": text, "load": "x"}))
    assert parse(GENERATE, ["--config", name]).prompt == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nepocs: 3", "a.yaml, line 2: --epocs=3 is not a flag. Did you mean --epochs?"),
        ("output: a.csv", "--output=a.csv is not a flag"),
        ("lr: fast", "a.yaml, line 1: --lr: invalid float value: 'fast'"),
        ("lr: [1, 2]", "a.yaml, line 1: lr takes one value"),
        ("fp16: maybe", "a.yaml, line 1: --fp16 is a switch"),
        ("fp16: [true]", "a.yaml, line 1: fp16 takes one value"),
        ("lr: 1\nLR: 2", "a.yaml, line 2: LR is there twice"),
        ("training:\n  lr: 1", "a.yaml, line 1: training must be one value or a list"),
        ("lr: 1\n  epochs: 3", "a.yaml, line 2: not valid YAML"),
        ("--lr 1", "a.yaml holds no flags"),
        ("config: a.yaml", "a file cannot name another"),
        ("help: true", "a.yaml, line 1"),
        ("encoder-decoder: true", "--encoder-decoder is refused"),
        ("lr: " + "[" * 5000, "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(MastercopyError) as error:
        parse(FINETUNE, ["--config", "a.yaml"])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        *[
            ("--num_layers", "--num-layers"),
            ("--epocs", "--epochs"),
            ("--LR", "--lr"),
            ("--max-seq-length", "--seq-length"),
        ],
        *[
            (flag, None)
            for flag in ("--learning-rate", "--output-dir", "--num-gpus", "--num-heads", "--gpu", "--eval-itrs")
        ],
    ],
)
def test_a_suggestion_is_a_close_flag_of_the_program_or_none(typed, suggested):
    with pytest.raises(MastercopyError) as error:
        parse(FINETUNE, [typed, "1"])
    assert str(error.value).endswith(f"Did you mean {suggested}?" if suggested else "See --help-all.")


RUNS = {
    "a new GLM": ("pretrain", pretrain_flags("--train-iters 3 --fp16 --global-batch-size 6 --bert-prob 0.9"), 2),
    "a Llama with dropout": (
        "finetune",
        finetune_flags("--epochs 1 --lora-rank 2 --hidden-dropout 0.1 --zero-stage 2", "--load-pretrained llama3"),
        1,
    ),
    "a Llama without": ("finetune", finetune_flags("--epochs 1 --cloze-eval", "--load-pretrained llama3"), 1),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_own_config_repeats_it_to_the_last_bit(name):
    program, flags, ranks = RUNS[name]
    llamas.save("llama3")
    first = launch(run_program, ranks, program, flags).succeeded()
    again = launch(run_program, ranks, program, "--config runs/glm/config.json --experiment-name again").succeeded()
    tag = Path("ck/glm/latest_checkpointed_iteration.txt").read_text().strip()
    assert_same_files(f"ck/glm/{tag}", f"ck/again/{tag}")
    assert again.output.count("no effect") == first.output.count("no effect")
    configs = [json.loads(Path("runs", each, "config.json").read_text()) for each in ("glm", "again")]
    assert {key for key in configs[0] if configs[0][key] != configs[1][key]} <= {"experiment_name", "_origin"}


def test_a_copy_of_a_runs_config_can_be_edited_and_what_was_worked_out_is_worked_out_again(monkeypatch):
    launch(run_program, 1, "pretrain", pretrain_flags("--train-iters 1 --global-batch-size 8")).succeeded()
    config = json.loads(Path("runs/glm/config.json").read_text())
    assert config["gradient_accumulation_steps"] == 2
    Path("copy.json").write_text(json.dumps(config | {"hidden_dropout": 0.3, "lr": 0.5}))
    monkeypatch.setenv("WORLD_SIZE", "2")
    args = parse(PRETRAIN, ["--config", "copy.json"])
    assert (args.hidden_dropout, args.lr, args.gradient_accumulation_steps) == (0.3, 0.5, 1)


def test_on_another_number_of_ranks_a_runs_config_keeps_its_global_batch(capsys):
    flags = pretrain_flags("--train-iters 1 --batch-size 3 --gradient-accumulation-steps 2")
    launch(run_program, 2, "pretrain", flags).succeeded()
    args = parse(PRETRAIN, ["--config", "runs/glm/config.json"])
    assert (args.global_batch_size, args.batch_size, args.gradient_accumulation_steps) == (12, 3, 4)
    assert "on 2 rank(s), so it now means --global-batch-size 12" in capsys.readouterr().out


def test_the_config_of_the_first_release_is_read():
    flags = manifest(ROOT / "tests/fixtures/format-1/2")["record"]["flags"]
    Path("config.json").write_text(json.dumps(flags | {"text_key": "body"}))  # it held one name, and no list
    found = parse(PRETRAIN, ["--config", "config.json"]).flag_values()
    flags["text_key"] = ["body"]
    assert {name for name, value in flags.items() if found[name] != value} <= {
        "vocab_size",
        "local_rank",
        "select_topk",
    }

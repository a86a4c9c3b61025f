import json
from pathlib import Path

import pytest

from arguments import FINETUNE, GENERATE, PRETRAIN, Settings, as_settings, get_args, parse
from arguments.legacy import LEGACY_FLAGS
from arguments.no_effect import report_unused_flags
from arguments.settings import FLAGS, flag_name
from mastercopy import MastercopyError
from tests.support.programs import pretrain

OUR_DEFAULTS = {"text_key": (), "train_data": (), "valid_data": (), "test_data": ()}


def test_every_2021_flag_is_implemented_with_its_default_or_in_the_table(shared):
    recorded = json.loads((shared / "glm2021/flags.json").read_text())
    fields = {name: field for field, flag in FLAGS.items() for name in flag.names or [flag_name(field)]}
    assert not fields.keys() & LEGACY_FLAGS.keys()
    assert recorded["passed_by_scripts_but_not_defined"].keys() <= LEGACY_FLAGS.keys()
    for flag in recorded["flags"]:
        if flag["name"] in LEGACY_FLAGS:
            unused = LEGACY_FLAGS[flag["name"]]
            assert bool(unused.nargs) == (flag["type"] != "switch"), flag["name"]
            may_be_refused = ("Transformer-XL", "sentinel", "language filtering", "prompts")
            assert not (unused.refused and flag["used_by_shipped_scripts"]) or any(
                w in unused.reason for w in may_be_refused
            )
        else:
            field = fields[flag["name"]]
            assert getattr(Settings(), field) == OUR_DEFAULTS.get(field, flag["default"]), field


def test_every_2021_command_parses_or_is_refused_for_a_listed_reason(shared):
    recorded = json.loads((shared / "glm2021/commands.json").read_text())
    refusals = []
    for command in recorded["commands"]:
        for name, config in recorded["deepspeed_configs"][command["commit"]].items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(json.dumps(config))
        program = {"pre": PRETRAIN, "fin": FINETUNE, "gen": GENERATE}[command["program"][:3]]
        try:
            args = parse(program, command["argv"])
        except MastercopyError as error:
            refusals.append((str(error), command))
            continue
        for name, value in (command["parsed_non_default"] or {}).items():
            if name in args.explicit and not args.deepspeed_config:
                assert args.flag_values()[name] == value
    for message, command in refusals:
        flag = message.split()[0]
        listed = flag in LEGACY_FLAGS and LEGACY_FLAGS[flag].reason in message
        assert listed or "without a value" in (command["rejected_by_original"] or ""), (message, command["script"])
    assert len(refusals) < len(recorded["commands"]) / 4


def test_the_2021_deepspeed_files_train(shared):
    configs = json.loads((shared / "glm2021/commands.json").read_text())["deepspeed_configs"]
    by_partitioning = {json.dumps(c.get("zero_optimization")): c for files in configs.values() for c in files.values()}
    for number, config in enumerate(by_partitioning.values()):
        Path("ds.json").write_text(json.dumps(config))
        pretrain(f"--train-iters 1 --deepspeed --deepspeed_config ds.json --experiment-name {number}", 2).succeeded()
        flags = json.loads(Path(f"runs/{number}/config.json").read_text())
        assert (flags["fp16"], flags["batch_size"]) == (True, config["train_micro_batch_size_per_gpu"])
        assert flags["cpu_optimizer"] == config.get("zero_optimization", {}).get("cpu_offload", False)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"scheduler": {"type": "WarmupLR"}}, ["scheduler is not supported"]),
        ({"optimizer": {"type": "Lamb"}}, ["must be Adam"]),
        ({"bf16": {"enabled": True}}, ["contradicts --fp16"]),
        ({"train_batch_size": 7}, ["train_batch_size 7", "2 data-parallel"]),
        ({"gradient_clipping": "one"}, ["must be a number"]),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, ["overlap_com"]),
    ],
)
def test_bad_deepspeed_files_are_refused(config, words):
    Path("ds.json").write_text(json.dumps(config))
    pretrain("--train-iters 1 --fp16 --deepspeed --deepspeed_config ds.json", 2).refused("ds.json", *words)


def test_the_last_of_a_repeated_flag_wins_and_abbreviations_work():
    args = parse("", ["--lr", "1", "--lr", "2", "--num-lay", "3", "--local-rank=1", "--top_k", "4"])
    assert (args.lr, args.num_layers, args.local_rank, args.top_k) == (2, 3, 1, 4)


def test_no_flag_is_ignored_in_silence(capsys):
    args = parse(FINETUNE, ["--lazy-loader", "--mem-length", "0", "--eval-iters", "3", "--loss-scale", "8"])
    report_unused_flags(FINETUNE, args.explicit, args.flag_values())
    said = capsys.readouterr().out
    assert all(
        flag in said
        for flag in ("--lazy-loader", "--mem-length", "--eval-iters", "--loss-scale has no effect without --fp16")
    )
    for flags, message in (
        ("--mem-length 10", "Transformer-XL"),
        ("--compile --reference-kernels", "Drop one"),
        ("--lr nan", "--lr must be"),
        ("--epochs", "--epochs: expected one"),
    ):
        with pytest.raises(MastercopyError, match=message):
            parse(FINETUNE, flags.split())


@pytest.mark.parametrize(
    ("flags", "notices"),
    [
        ("--eval-iters 3 --split 1", ["--split, --eval-iters have no effect on `finetune`"]),
        ("--num-beams 2 --pattern-id 1 --cloze-eval", ["--num-beams has no effect on this task"]),
        ("--pattern-id 1", ["--pattern-id has no effect without --cloze-eval"]),
        ("--fp32-layernorm", ["--fp32-layernorm has no effect without --fp16 or --bf16"]),
        ("--fp16 --hysteresis 3", ["--hysteresis has no effect without --on-overflow skip"]),
        ("--fp16 --hysteresis 3 --on-overflow skip --task-mask", []),  # the checkpoint has said --block-lm
    ],
)
def test_a_flag_without_effect_gets_one_notice_with_the_reason(flags, notices, capsys):
    args = parse(FINETUNE, ["--epochs", "1", *flags.split()])
    report_unused_flags(FINETUNE, args.explicit, args.flag_values() | {"block_lm": True}, ["cloze_eval", "pattern_id"])
    assert capsys.readouterr().out.splitlines() == [f"Notice: {notice}." for notice in notices]


@pytest.mark.parametrize("program", [PRETRAIN, FINETUNE])
def test_help_is_short(program, capsys):
    with pytest.raises(SystemExit):
        parse(program, ["--help"])
    assert 30 < len(capsys.readouterr().out.splitlines()) < 100


def test_a_script_may_change_its_arguments_in_place():
    args = get_args([])
    args.hidden_size, args.fp32_modules = 8, ["mlp"]
    assert (as_settings(args).hidden_size, as_settings(args).fp32_modules) == (8, ("mlp",))
    assert "hidden_size" in as_settings(args).explicit


@pytest.mark.parametrize(("ranks", "batch_and_passes"), [(1, (6, 4)), (2, (6, 2)), (3, (4, 2)), (4, (6, 1))])
def test_a_script_gets_even_passes_that_add_up_to_the_global_batch(monkeypatch, ranks, batch_and_passes):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    args = get_args(["--global-batch-size", "24", "--batch-size", "7"])
    assert (args.batch_size, args.gradient_accumulation_steps) == batch_and_passes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--global-batch-size 7", "Choose a multiple of 2"),
        ("--global-batch-size 32 --batch-size 4 --gradient-accumulation-steps 2", "Leave the accumulation out"),
        ("--global-batch-size 8 --deepspeed --deepspeed_config ds.json", "contradicts --global-batch-size 8"),
        ("--global-batch-size 0", "--global-batch-size"),
    ],
)
def test_a_global_batch_that_cannot_be_had_is_refused(monkeypatch, flags, words):
    monkeypatch.setenv("WORLD_SIZE", "2")
    Path("ds.json").write_text('{"train_batch_size": 16}')
    with pytest.raises(MastercopyError, match=words):
        get_args(flags.split())


def test_a_global_batch_replaces_the_accumulation_of_a_deepspeed_file():
    Path("ds.json").write_text('{"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}')
    args = get_args(["--global-batch-size", "16", "--deepspeed", "--deepspeed_config", "ds.json"])
    assert (args.batch_size, args.gradient_accumulation_steps) == (4, 4)

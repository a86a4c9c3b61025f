"""The shipped shell scripts and configurations."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from arguments import FINETUNE, GENERATE, PRETRAIN, parse, report_unused_flags
from arguments.inheriting import with_fitted_schedule
from mastercopy.storage import manifest
from tasks.recorded import TASK_FLAGS
from tasks.registry import find_task
from tests.support.launch import HIDDEN_GPUS, ROOT, at_terminal, launch
from tests.support.programs import SHAPE, json_lines, pretrain, run_program, tool, write_lines

SMALL_MODEL = "--block-lm --num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 512"
CONFIGS = ROOT / "config_tasks"


def script(name, *arguments, **variables):
    environment = {**os.environ, **HIDDEN_GPUS, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **variables}
    command = ["bash", ROOT / "scripts" / name, *arguments]
    return subprocess.run(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        text=True,
        timeout=900,
    )


def executable(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/usr/bin/env bash\n{text}\n")
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


def flags_from(name, *arguments, **variables):
    """What a script passes to its program."""
    show = f"""[[ $1 != */describe.py ]] || exec {sys.executable} "$@"
printf '%s\n' "$@" """
    done = script(name, *arguments, PYTHON=executable("show", show), MASTER_PORT="1", **variables)
    assert done.returncode == 0, done.stdout
    words = done.stdout.splitlines()
    return words[next(index for index, word in enumerate(words) if word.endswith(("_gpt2.py", "_samples.py"))) + 1 :]


def test_with_deterministic_the_microbatch_does_not_follow_the_ranks():
    for count in ("1", "2"):
        flags = flags_from("finetune_superglue.sh", "model_gpt2.sh", "task_cb.sh", "--deterministic", N_GPU=count)
        assert "--batch-size" not in flags
        assert flags[flags.index("--global-batch-size") + 1] == "16"


@pytest.mark.parametrize(
    ("name", "presets", "recomputes"),
    [
        ("finetune_superglue.sh", "model_blocklm_base.sh task_cb.sh", False),
        ("finetune_superglue.sh", "model_gpt2.sh task_cb.sh", False),
        ("finetune_superglue.sh", "model_blocklm_2B.sh task_cb.sh", True),
        ("finetune_seq2seq.sh", "model_blocklm_1.5_generation.sh seq_xsum.sh", False),
        ("ds_finetune_seq2seq.sh", "model_blocklm_10B.sh seq_xsum.sh", True),
        ("ds_finetune_superglue.sh", "model_blocklm_base.sh task_cb.sh", False),
        ("ds_finetune_superglue.sh", "model_smollm2_135m.sh task_cb.sh", True),
    ],
)
def test_only_a_model_that_may_be_large_recomputes_its_activations(name, presets, recomputes):
    assert ("--checkpoint-activations" in flags_from(name, *presets.split())) == recomputes


def write_manifest(folder, record):
    empty = {"files": {}, "ties": {}, "buffers": [], "frozen": [], "widened": [], "optimizer_scalars": {}}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "manifest.json").write_bytes(manifest.encode(empty | {"record": record}))


@pytest.fixture
def model_file():
    Path("model.sh").write_text(f'MODEL_TYPE=small\nMODEL_ARGS="{SMALL_MODEL}"\n')
    return "model.sh"


def test_the_scripts_find_their_programs_through_a_link_to_their_folder(model_file):
    Path("linked").symlink_to(ROOT / "scripts")
    name, show = Path("linked/finetune_superglue.sh").absolute(), executable("show", 'echo "$@"')
    done = script(name, model_file, CONFIGS / "task_cb.sh", PYTHON=show, MASTER_PORT="1")
    assert f"{ROOT.resolve()}/finetune_gpt2.py" in done.stdout


def test_every_configuration_parses_even_with_spaces_in_its_paths():
    paths = {"CHECKPOINT_PATH": "my m\u00f6dels", "DATA_ROOT": "my $data"}
    for model in CONFIGS.glob("model_*.sh"):
        args = parse(FINETUNE, flags_from("finetune_superglue.sh", model, CONFIGS / "task_rte.sh", N_GPU="4", **paths))
        assert (args.data_dir, args.batch_size, args.epochs, args.cloze_eval) == (
            "my $data/RTE",
            4,
            50,
            not args.pretrained_bert,
        )
        assert not args.block_lm or args.load_pretrained.startswith("my m\u00f6dels/")
    for task in CONFIGS.glob("task_*.sh"):
        args = parse(FINETUNE, flags_from("ds_finetune_superglue.sh", task))
        assert (args.zero_stage, args.lr, args.num_layers) == (2, 5e-6, 48)
    for config in CONFIGS.glob("pretrain_*.sh"):
        args = parse(PRETRAIN, flags_from("ds_pretrain_nvidia.sh", config, **paths))
        assert (args.train_data, args.zero_stage) == (("my $data/corpus.jsonl",), 2)


@pytest.mark.parametrize(
    ("more", "ranks", "wanted"),
    [
        ("", 3, (16, 6, 1)),
        ("--global-batch-size 64", 2, (64, 8, 4)),
        ("--batch-size 2", 2, (None, 2, 1)),
        ("--gradient-accumulation-steps 2", 4, (None, 4, 2)),
    ],
)
def test_a_task_presets_batch_is_global_unless_flags_say_otherwise(model_file, monkeypatch, more, ranks, wanted):
    flags = flags_from("finetune_superglue.sh", model_file, CONFIGS / "task_cb.sh", *more.split(), N_GPU=str(ranks))
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    args = parse(FINETUNE, flags)
    assert (args.global_batch_size, args.batch_size, args.gradient_accumulation_steps) == wanted


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(path.stem, marks=[pytest.mark.long] * (path.stem in ("task_boolq", "task_rte", "task_wic")))
        for path in sorted(CONFIGS.glob("task_*.sh"))
    ],
)
@pytest.mark.parametrize("rows", [3, pytest.param(None, marks=pytest.mark.long)], ids=["few rows", "all rows"])
def test_each_task_trains_and_predicts_alike_under_every_layout(shared, model_file, task, rows):
    flags = flags_from("finetune_superglue.sh", model_file, CONFIGS / f"{task}.sh", DATA_ROOT="data")
    args = parse(FINETUNE, flags)
    extra = {"candidates": [{"text": "the river"}, {"text": "a boat"}]} if args.wsc_negative else {}
    for split in ("train", "val"):
        official = json_lines(shared / "data/superglue" / args.task / f"{split}.jsonl")
        write_lines(
            f"{args.data_dir}/{split}.jsonl", [row | extra for row in official[:: len(official) // rows if rows else 1]]
        )
    more = ["--epochs", "1", "--lr", "1e-2", "--initial-loss-scale", "64", "--experiment-name", "trained"]
    if rows:  # the same flags, without the launcher's seconds of imports
        launch(run_program, 1, "finetune", shlex.join(flags + more)).succeeded()
    else:
        done = script("finetune_superglue.sh", model_file, CONFIGS / f"{task}.sh", *more, DATA_ROOT="data", N_GPU="2")
        assert done.returncode == 0, done.stdout
    assert json.loads(Path("runs/trained/results.json").read_text())["type"] == "validation"
    evaluate = (
        shlex.join(flag for flag in flags if flag != "--fp16") + " --epochs 0 --load-pretrained checkpoints/trained"
    )
    outputs = set()
    for number, (ranks, layout) in enumerate([(1, ""), (3, ""), (2, "--model-parallel-size 2"), (2, "--zero-stage 3")]):
        launch(run_program, ranks, "finetune", f"{evaluate} {layout} --experiment-name {number}").succeeded()
        outputs.add(
            tuple(
                Path(f"runs/{number}", name).read_text()
                for name in (f"{args.task.lower()}-dev.jsonl", "test_results.json")
            )
        )
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("name", "more", "cell"),
    [
        ("finetune_superglue.sh", "", ""),
        pytest.param("ds_finetune_superglue.sh", "", "", marks=pytest.mark.long),
        pytest.param("finetune_superglue_grid.sh", "--lr 1e-3 --seed 7", "1e-3-7", marks=pytest.mark.long),
    ],
)
def test_the_finetuning_scripts_run(model_file, name, more, cell):
    Path("my data").mkdir()
    Path("cb").rename("my data/CB")
    done = script(
        name, model_file, CONFIGS / "task_cb.sh", "--epochs", "1", *more.split(), DATA_ROOT="my data", N_GPU="2"
    )
    assert done.returncode == 0, done.stdout
    assert Path("runs/small-cb", cell, "test_results.json").exists()
    assert "accuracy" in Path("logs/small-cb.txt").read_text()


def test_failures_exit_non_zero(model_file):
    for variables, message in (
        ({"DATA_ROOT": "nowhere"}, "nowhere/CB is not a folder"),
        ({"N_GPU": "3", "MP_SIZE": "2"}, "does not divide"),
    ):
        done = script("finetune_superglue.sh", model_file, CONFIGS / "task_cb.sh", **variables)
        assert done.returncode != 0
        assert message in done.stdout.splitlines()[-1]


def test_the_slurm_script_gives_each_task_its_rank():
    """Against stand-ins for Slurm's two commands."""
    executable("bin/scontrol", "echo 127.0.0.1")
    executable(
        "bin/srun", 'shift; SLURM_PROCID=1 SLURM_LOCALID=1 "$@" & SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!'
    )
    Path("config.sh").write_text(f'gpt_options="{SHAPE} --train-data corpus.txt --train-iters 2 --eval-iters 0"')
    slurm = {"SLURM_SUBMIT_DIR": str(ROOT), "SLURM_NTASKS": "2", "SLURM_JOB_ID": str(os.getpid())}
    done = script("pretrain_slurm.sh", "config.sh", PATH=f"{Path('bin').absolute()}:{os.environ['PATH']}", **slurm)
    assert done.returncode == 0, done.stdout
    assert json.loads(Path("checkpoints/pretrain/2/rng.json").read_text())["layout"][0] == 2


@pytest.mark.long
def test_the_seq2seq_evaluation_and_generation_scripts_run(model_file):
    for name, pattern in (
        ("ds_finetune_seq2seq.sh", "seq_*.sh"),
        ("finetune_blank.sh", "seq_blank.sh"),
        ("evaluate_lm.sh", "zero_*.sh"),
    ):
        for config in CONFIGS.glob(pattern):
            assert find_task(parse(FINETUNE, flags_from(name, config)).task)
    Path("customization").mkdir()
    for name in ("train.source", "train.target", "val.source", "val.target"):
        Path("customization", name).write_text("the river rose\n")
    Path("model.sh").write_text(f'MODEL_TYPE=small\nMODEL_ARGS="{SMALL_MODEL} --tokenizer-type ByteTokenizer"\n')
    done = script("finetune_seq2seq.sh", model_file, CONFIGS / "seq_customization.sh", "--epochs", "1", DATA_ROOT=".")
    assert "rouge-1" in done.stdout.partition("Final evaluation")[2], done.stdout
    trained = "--load-pretrained", "checkpoints/small-customization"
    done = script("evaluate_lm.sh", model_file, CONFIGS / "zero_lm.sh", *trained, "--valid-data", "corpus.txt")
    assert "adjusted ppl" in done.stdout, done.stdout
    done = script("generate_block.sh", model_file, *trained, "--prompt", "a [MASK] rose", "--tgt-seq-length", "3")
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith(" rose\n")


SLOW_SAVE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep({seconds}), print("saved", flush=True), os._exit(0)))
signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGTERM))
print("training", flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize(
    ("name", "number", "to_group", "seconds"),
    [
        ("finetune_superglue.sh", signal.SIGTERM, True, 1),
        ("ds_finetune_superglue.sh", signal.SIGUSR1, False, 1),
        pytest.param("finetune_superglue.sh", signal.SIGTERM, False, 35, marks=pytest.mark.long),
    ],
)
def test_a_signal_to_the_script_lets_the_ranks_save(model_file, name, number, to_group, seconds):
    """The ranks run a program that only takes its time to stop."""
    Path("slow.py").write_text(SLOW_SAVE.format(seconds=seconds))
    ranks = executable("rank", f'echo "grace $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"; exec {sys.executable} slow.py')
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHON_EXEC": ranks}
    command = ["bash", ROOT / "scripts" / name, model_file, CONFIGS / "task_cb.sh"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        before = list(takewhile(lambda line: line != "training\n", process.stdout))
        (os.killpg if to_group else os.kill)(process.pid, number)
        assert "saved\n" in process.stdout.readlines()
    assert "grace 600\n" in before
    assert "saved" in Path("logs/small-cb.txt").read_text()


def test_the_prompt_script_trains_three_vectors_in_the_task_presets_pattern(model_file):
    flags = flags_from("ds_finetune_superglue_prompt.sh", model_file, CONFIGS / "task_cb.sh")
    more = "--data-dir cb --epochs 1 --tokenizer-type ByteTokenizer"
    launch(run_program, 2, "finetune", f"{shlex.join(flags)} {more}").succeeded()
    record = json.loads(Path("checkpoints/small-cb/best/manifest.json").read_text())["record"]
    assert record["model"]["prompt"] == {"prefix": 0, "in_slots": 3, "encoder": "lstm"}
    assert (record["flags"]["pattern_id"], record["flags"]["deepspeed"], record["flags"]["fp16"]) == (3, True, True)


def test_every_script_answers_help():
    for path in ROOT.glob("scripts/*_*.sh"):
        done = script(path.name, "task.sh", "--help")
        assert (done.returncode, "N_GPU=1" in done.stdout) == (0, True), done.stdout
        assert f"scripts/{path.name}" in done.stdout.splitlines()[0]
    assert not Path("logs").exists()


def test_the_log_has_the_final_experiment_name(model_file):
    for flags in (["--experiment-name", "a", "--experiment-name", "my/run"], ["--experiment=other"]):
        flags_from("finetune_superglue.sh", model_file, "task_cb.sh", *flags)
    assert sorted(path.name for path in Path("logs").iterdir()) == ["my_run.txt", "other.txt"]


def test_ones_own_checkpoint_needs_no_model_file_and_others_still_get_the_default():
    pretrain("--train-iters 0 --max-position-embeddings 256 --experiment-name mine").succeeded()
    flags = flags_from("finetune_superglue.sh", "config_tasks/task_cb.sh", "--load-pretrained", "ck/mine/0/")
    launch(run_program, 1, "finetune", f"{shlex.join(flags)} --data-dir cb --epochs 1").succeeded()
    assert Path("runs/mine-cb/test_results.json").exists()
    assert not parse(GENERATE, flags_from("generate_block.sh", "--load-pretrained", "ck/mine")).block_lm

    tool("export", "ck/mine", "of-2021", "--format", "glm")
    write_manifest("encoder/mastercopy", {})  # as our Trainer leaves it
    for name, model in (("encoder", {"model_type": "bert"}), ("google-bert/bert-base-uncased", None)):
        if model:
            write_lines(f"{name}/config.json", [model])
        assert not parse(
            FINETUNE, flags_from("finetune_superglue.sh", "task_cb.sh", "--load-pretrained", name)
        ).cloze_eval
    shape = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12}
    write_manifest("base/5", {"model": shape, "tokenizer": {"type": "BertWordPieceTokenizer"}})
    for checkpoint in ("of-2021", "base"):
        args = parse(FINETUNE, flags_from("finetune_superglue.sh", "task_cb.sh", f"--load-pretrained={checkpoint}"))
        assert (args.num_layers, args.experiment_name, args.load_pretrained) == (12, "blank-base-cb", checkpoint)


def test_a_terminal_gets_the_progress_bar_and_the_log_plain_lines():
    Path("config.sh").write_text(f'gpt_options="{SHAPE} --train-data corpus.txt --train-iters 8 --eval-iters 0"')
    shown = at_terminal(["bash", ROOT / "scripts/pretrain_gpt2.sh", "config.sh"], PYTHON=sys.executable)
    assert "\u2501" in shown
    log = Path("logs/pretrain.txt").read_text()
    assert not {"\x1b", "\r"} & set(log)
    assert re.findall(r"^iteration (\d)/8 .* GiB", log, re.M) == ["1", "6", "8"]
    assert "Saved checkpoints/pretrain/8\n" in log


@pytest.mark.parametrize(
    ("name", "preset", "more"),
    [
        ("finetune_superglue.sh", "task_cb.sh", ""),
        ("finetune_superglue.sh", "task_cb.sh", "--resume"),
        ("finetune_seq2seq.sh", "seq_xsum.sh", ""),
        ("evaluate_lm.sh", "zero_wikitext.sh", ""),
    ],
)
def test_a_script_adds_no_flag_that_has_no_effect(name, preset, more, capsys):
    args = parse(FINETUNE, flags_from(name, preset, *more.split()))
    report_unused_flags(FINETUNE, args.explicit, args.flag_values())
    assert "no effect" not in capsys.readouterr().out
    assert args.resume != args.resume_if_same


def test_a_script_takes_only_the_weights_of_a_loaded_checkpoint():
    assert parse(FINETUNE, flags_from("finetune_superglue.sh", "task_cb.sh", "--load", "other")).finetune


def test_a_presets_schedule_shrinks_with_a_shorter_run():
    for more, wanted in (
        ("--train-iters=100", 80),
        ("--train-iters 200000", 120000),
        ("--lr-decay-iters 7 --train-iters 9", 7),
    ):
        args = parse(PRETRAIN, flags_from("pretrain_gpt2.sh", "pretrain_block_base.sh", *more.split()))
        assert (with_fitted_schedule(args, {}).lr_decay_iters, args.resume_if_same) == (wanted, True)


def test_the_preset_for_ones_own_task_limits_no_text():
    args = parse(FINETUNE, flags_from("finetune_seq2seq.sh", "seq_customization.sh", "--no-save"))
    assert args.explicit.isdisjoint(
        {"min_tgt_length", "no_repeat_ngram_size", "src_seq_length", "tgt_seq_length", "save"}
    )
    assert not args.samples


def test_a_script_scores_a_finetuned_model_with_its_own_pattern_and_lengths():
    write_manifest("tuned/best", {"flags": {"task": "cb"}})
    for preset, epochs, has_pattern in (
        ("task_cb.sh", "0", False),
        ("task_cb.sh", "1", True),
        ("task_rte.sh", "0", True),
    ):
        flags = flags_from("ds_finetune_superglue.sh", preset, "--load-pretrained", "tuned", "--epochs", epochs)
        given = parse(FINETUNE, flags).explicit
        assert {name in given for name in ("pattern_id", "seq_length", "cloze_eval")} == {has_pattern}

    write_manifest("tuned/best", {"flags": {"task": "cnn_dm"}})
    typed = ["--load-pretrained", "tuned", "--epochs", "0", "--num-beams", "2"]
    given = parse(FINETUNE, flags_from("finetune_seq2seq.sh", "seq_cnndm.sh", *typed)).explicit
    assert given.intersection(TASK_FLAGS) == {"task", "num_beams"}

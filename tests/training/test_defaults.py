"""A flag that is left out costs neither the model, nor a recorded setting, nor a true score."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mastercopy.storage import manifest as manifests
from tests.support import spies
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.programs import (
    SHAPE,
    assert_same_files,
    assert_same_tensors,
    finetune,
    logged,
    manifest,
    pretrain,
    run_program,
    weights,
    write_lines,
)

NEW = f"{SHAPE} --train-data corpus.txt --eval-iters 1 --log-interval 1"
CB = "--task CB --data-dir cb --cloze-eval --pattern-id 1"


def run(program, flags, ranks=1, prepare=None):
    return launch(run_program, ranks, program, flags, prepare)


def read(path):
    return json.loads(Path(path).read_text())


def tags(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


def as_of_1cd4138(folder):
    content = manifests.read(Path(folder))
    for name in ("asked", "blend", "started_from"):
        content["record"].pop(name, None)
    for name in ("fold_quotes", "split_by", "document_end", "no_save", "resume_if_same", "trust_head"):
        del content["record"]["flags"][name]
    Path(folder, "manifest.json").write_bytes(manifests.encode(content))


def test_without_save_every_model_is_kept_and_with_no_save_none():
    run("pretrain", f"{NEW} --train-iters 2").succeeded()
    first = weights("checkpoints/glm/2")
    run("pretrain", f"{NEW} --train-iters 3").succeeded()
    assert_same_tensors(weights("checkpoints/glm/superseded-1/2"), first)
    run("pretrain", f"{NEW} --train-iters 3 --save checkpoints").refused("holds an earlier run")

    tuning = f"{CB} --epochs 2 --load-pretrained checkpoints/glm"
    run("finetune", tuning).succeeded()
    assert tags("checkpoints/glm") == ["3", "superseded-1"]
    assert "best" in tags("checkpoints/glm-finetuned")
    run("finetune", f"{tuning} --experiment-name glm").refused("the model that it starts from")

    run("finetune", f"{tuning} --load-pretrained checkpoints/glm-finetuned/best").succeeded()
    assert (tags("checkpoints/glm"), "best" in tags("checkpoints/glm-finetuned-finetuned")) == (
        ["3", "superseded-1"],
        True,
    )

    before = set(Path().rglob("*.safetensors"))
    run("finetune", f"{tuning} --no-save").succeeded()
    assert set(Path().rglob("*.safetensors")) == before
    run("finetune", "--config runs/glm/config.json --save kept --experiment-name real").succeeded()
    assert "best" in tags("kept/real")


def test_an_earlier_runs_predictions_and_settings_stay_with_its_results():
    finetune("--epochs 1").succeeded()
    Path("runs/glm/cb-dev.jsonl").write_text("first")
    finetune("--epochs 1 --overwrite").succeeded()
    Path("runs/glm/cb-dev.jsonl").write_text("second")
    finetune("--epochs 2 --resume").succeeded()
    assert [Path(f"runs/glm/superseded-{number}/cb-dev.jsonl").read_text() for number in (1, 2)] == ["first", "second"]

    finetune("--epochs 1 --resume").succeeded()
    assert read("runs/glm/config.json")["epochs"] == 2


def test_an_evaluation_under_a_runs_name_leaves_nothing_among_its_later_logs():
    run("pretrain", f"{NEW} --block-lm --train-iters 2 --exit-interval 1").succeeded()
    run("finetune", f"{CB} --epochs 0 --load-pretrained checkpoints/glm").succeeded()
    run("pretrain", "--resume").succeeded()
    assert {"provenance.json", "cb-dev.jsonl"}.isdisjoint(os.listdir("runs/glm"))


def test_a_corpus_that_the_default_vocabulary_cannot_spell_is_refused():
    Path(".pytorch_pretrained_bert").mkdir()
    Path(".pytorch_pretrained_bert/bert-base-uncased-vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    Path("zh.txt").write_text(("a a a \u997a " * 25 + "\n") * 20, "utf-8")
    Path("en.txt").write_text(("a " * 100 + "\u997a\n") * 20, "utf-8")
    flags = f"{SHAPE.replace('--tokenizer-type ByteTokenizer', '')} --block-lm --train-iters 1 --split 1,0,0"
    run("pretrain", f"{flags} --train-data 1 en.txt 1 zh.txt", 2).refused("25% of the tokens of zh.txt are [UNK]")
    assert "[UNK]" not in run("pretrain", f"{flags} --train-data en.txt").succeeded().output
    chosen = f"{flags} --train-data zh.txt --tokenizer-type BertWordPieceTokenizer"
    assert "are [UNK]" in run("pretrain", chosen).succeeded().output


def test_resume_and_the_name_are_enough_to_pretrain_on():
    flags = (
        f"{NEW} --block-lm --train-iters 6 --lr 3e-3 --lr-decay-style cosine --seed 7 --weight-decay 0.2 --bf16 "
        "--seq-length 40 --split 9,1,0 --shuffle --bert-prob 0.2 --gap-sentence-prob 0.7 --hidden-dropout 0.3 "
        "--freeze-transformer --tune-prefix-layers 1 --batch-size 3 --gradient-accumulation-steps 2"
    )
    with on_gpus():
        flags += " --deterministic" * HAS_REAL_GPU
        run("pretrain", f"{flags} --experiment-name whole").succeeded()
        run("pretrain", f"{flags} --experiment-name cut --exit-interval 2").succeeded()
        run("pretrain", "--resume --experiment-name cut --exit-interval 4").succeeded()
        assert "Notice" not in run("pretrain", "--resume --experiment-name cut").succeeded().output
        run("pretrain", "--load checkpoints/cut/2 --experiment-name fork").succeeded()
        run("pretrain", "--config runs/cut/config.json --experiment-name again").succeeded()
    for name in ("cut", "fork", "again"):
        assert_same_files("checkpoints/whole/6", f"checkpoints/{name}/6")

    run("pretrain", "--load checkpoints/cut/4 --experiment-name wide --fp16", 3).succeeded()
    record = manifest("checkpoints/wide/6")["record"]
    assert (record["progress"]["samples"], record["flags"]["bf16"]) == (36, False)
    run("pretrain", "--resume --experiment-name typo").refused("--train-data is missing", "holds no run to resume")
    run("pretrain", "--resume --experiment-name cut --lr 1").refused("no step left", "--lr 0.003 -> 1.0")

    run("finetune", f"{CB} --epochs 1 --load-pretrained checkpoints/cut --experiment-name tuned").succeeded()
    for name in ("cut", "tuned"):
        run("pretrain", f"--load-pretrained checkpoints/{name} --train-data corpus.txt --train-iters 1").succeeded()
        config = read("runs/glm/config.json")
        assert (config["bert_prob"], config["gap_sentence_prob"], config["lr"]) == (0.2, 0.7, 1e-4)


def test_resume_and_the_name_are_enough_to_finetune_on_without_the_task_file():
    write_lines(
        "task.json",
        [{"pattern": "{premise} [MASK]", "labels": {"entailment": "e", "contradiction": "c", "neutral": "n"}}],
    )
    flags = f"{SHAPE} --model-family llama --task task.json --data-dir cb --cloze-eval --epochs 2 --lr 1e-2"
    flags += " --lora-rank 2 --lora-modules q_proj --lora-dropout 0.2 --hidden-dropout 0.1 --batch-size 8"
    run("finetune", f"{flags} --experiment-name whole").succeeded()
    run("finetune", f"{flags} --exit-interval 2").succeeded()
    os.remove("task.json")
    run("finetune", "--resume --experiment-name typo").refused("--task is missing", "holds no run to resume")
    run("finetune", "--resume").succeeded()
    assert_same_files("checkpoints/whole/6", "checkpoints/glm/6")


def test_another_runs_checkpoint_chooses_no_place_to_write():
    pretrain("--train-iters 2 --exit-interval 1 --summary-dir theirs").succeeded()
    run("pretrain", "--load ck/glm").succeeded()
    run("pretrain", "--resume --save ck").succeeded()
    assert logged("glm", "iteration") == [2]
    assert len(Path("theirs/runs/glm/metrics.jsonl").read_text().splitlines()) == 2


def test_a_run_of_an_earlier_release_goes_on_with_its_tokens_and_its_blend():
    for name in "ab":
        lines = (f"\u201c{name}{n}\u201d<|endoftext|>{name * (n % 40)}\n" for n in range(200))
        Path(f"{name}.txt").write_text("".join(lines), "utf-8")
    flags = "--train-data 1 a.txt 1 b.txt --sample-one-document --train-iters 4 --save-interval 2 --split 3,1,0"
    old = "--fold-quotes --split-by documents --document-end token"
    (whole,) = pretrain(f"{flags} {old} --experiment-name old", 1, spies.samples_seen, SHAPE).succeeded().values
    (today,) = pretrain(flags, 1, spies.samples_seen, SHAPE).succeeded().values
    as_of_1cd4138("ck/old/2")
    (resumed,) = run("pretrain", "--load ck/old/2", 1, spies.samples_seen).succeeded().values
    assert resumed == {step: whole[step] for step in (3, 4)}
    assert ord('"') in whole[1][1] + whole[1][0] + whole[1][2]
    assert not any(ord('"') in sample for samples in today.values() for sample in samples)

    as_of_1cd4138("ck/old/4")
    assert "Continuing" in pretrain(f"{flags} --experiment-name old --resume-if-same", shape=SHAPE).succeeded().output
    shutil.copytree("ck/old", "ck/other")
    fewer = f"{flags.replace('--sample-one-document', '')} --experiment-name other --resume-if-same"
    assert "had another --sample-one-document" in pretrain(fewer, shape=SHAPE).succeeded().output

    run("pretrain", "--load ck/old/2 --train-data 3 a.txt 1 b.txt --exit-interval 3").succeeded()
    run("pretrain", "--resume --train-data 0 a.txt 1 b.txt").succeeded()
    blend = manifest("checkpoints/glm/4")["record"]["blend"]
    assert (blend["since"], sorted(blend["before"].values())) == (12, [5, 7])


def test_a_command_that_is_run_again_continues_only_its_own_run():
    pretrain("--train-iters 1 --experiment-name base").succeeded()

    def again(flags="", ranks=1):
        flags = f"--load-pretrained ck/base --epochs 1 --global-batch-size 8 --resume-if-same {flags}"
        return "Continuing" in finetune(flags, ranks).succeeded().output

    assert not again("--weight-decay 0.5 --exit-interval 1")
    assert again("--weight-decay 0.5 --exit-interval 2 --batch-size 2 --log-interval 9", 2)
    run("finetune", "--resume --save ck").succeeded()
    assert again("--weight-decay 0.5")
    assert not again()
    assert not again("--epochs 2")
    Path("cb/train.jsonl").write_text("".join(Path("cb/train.jsonl").read_text().splitlines(True)[1:]))
    assert not again("--epochs 2")
    shutil.move("ck/base", "moved")
    assert again("--epochs 2")
    assert again("--epochs 2 --load-pretrained moved --data-dir ./cb")
    pretrain("--train-iters 1 --experiment-name base --seed 2").succeeded()
    finetune("--epochs 2 --resume --load-pretrained ck/base").refused("did not start from")
    finetune("--epochs 2 --resume --loss-func hinge").refused("no step left")
    finetune("--epochs 1 --resume-if-same --load-pretrained ck/glm --experiment-name glm").refused(
        "the model that it starts from"
    )
    assert not again("--epochs 2")
    assert sum(name.startswith("superseded") for name in tags("ck/glm")) == 4


def test_a_restart_by_torchrun_continues_with_no_flag(monkeypatch):
    run("pretrain", f"{NEW} --train-iters 3 --exit-interval 2").succeeded()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    run("pretrain", f"{NEW} --train-iters 3 --exit-interval 2").succeeded()
    assert tags("checkpoints/glm") == ["2", "3"]
    run("pretrain", f"{NEW} --train-iters 3 --lr 1 --save checkpoints").refused("holds an earlier run")
    fork = "--load checkpoints/glm/2 --experiment-name fork --train-iters 9 --exit-interval 4"
    run("pretrain", fork).succeeded()
    assert "Continuing checkpoints/fork/4" in run("pretrain", fork).succeeded().output


def test_an_evaluation_uses_the_recorded_task_and_refuses_another_tasks_head():
    finetune("--epochs 1 --pattern-id 3 --experiment-name cb").succeeded()
    for flags in ("--load-pretrained ck/cb", "--load ck/cb/best --task cb --data-dir cb"):
        assert "was trained" not in run("finetune", f"{flags} --epochs 0").succeeded().output
        assert read("runs/glm/config.json")["pattern_id"] == 3
        assert read("runs/glm/test_results.json") == read("runs/cb/test_results.json")
    run("finetune", "--load-pretrained ck/cb --epochs 0 --test-data train").succeeded()
    assert read("runs/glm/test_results.json")["split"] == "training"

    row = {"passage": "a", "question": "b", "word": "c", "sentence1": "d", "sentence2": "e", "label": True}
    for split in ("train", "val"):
        write_lines(f"rows/{split}.jsonl", [row])
    finetune("--task BoolQ --data-dir rows --epochs 1 --experiment-name head", shape=SHAPE).succeeded()
    for task, words in (("WiC", "trained on BoolQ"), ("RTE", "trained on the labels")):
        run("finetune", f"--load-pretrained ck/head --epochs 0 --task {task} --data-dir rows").refused(words)


def test_a_result_names_its_split_and_a_score_that_is_no_better_than_the_commonest_label():
    Path("held-out.jsonl").write_text(Path("cb/val.jsonl").read_text() * 2)
    cases = {"": "validation", "--test-data dev": "validation", "--test-data held-out.jsonl": "test"}
    for flags, split in (cases | {"--test-data train": "training"}).items():
        output = finetune(f"--epochs 1 --lr 0 --overwrite {flags}").succeeded().output
        assert read("runs/glm/test_results.json")["split"] == split
        assert f"Final evaluation on the {split} split" in output
        assert "no better than always answering the commonest label" in output
        run("finetune", "--epochs 0 --load-pretrained ck/glm --experiment-name again").succeeded()
        assert read("runs/again/test_results.json")["split"] == split
    os.remove("cb/val.jsonl")
    finetune("--epochs 1 --overwrite").refused("there is no validation split", "--valid-data", "--no-validation")
    finetune("--epochs 1 --no-validation --experiment-name blind").succeeded()
    assert (read("runs/blind/test_results.json")["split"], tags("ck/blind")) == (None, ["6"])
    os.rename("held-out.jsonl", "cb/test.jsonl")
    finetune("--epochs 1 --overwrite --valid-data test").succeeded()
    assert read("runs/glm/test_results.json")["split"] == "validation"


@pytest.mark.parametrize(
    ("program", "flags"),
    [("finetune", f"{CB} --epochs 1"), ("pretrain", "--lora-rank 2 --train-data corpus.txt --train-iters 1")],
)
def test_a_forgotten_model_is_refused(program, flags):
    run(program, flags, 2).refused("--load-pretrained is missing")


def test_a_run_of_one_step_learns_and_a_files_schedule_shrinks_with_its_run():
    run("pretrain", f"{NEW} --train-iters 1").succeeded()
    assert logged("glm", "lr") == [1e-4]
    Path("long.yaml").write_text("train-iters: 100000\nlr-decay-iters: 80000\nwarmup: 0.25\n")
    run("pretrain", f"{NEW} --config long.yaml --train-iters 5").succeeded()
    assert logged("glm", "lr") == pytest.approx([0, 1e-4, 7e-5, 4e-5, 1e-5])

    run("pretrain", f"{NEW} --config long.yaml --exit-interval 2").succeeded()
    run("pretrain", f"{NEW} --config long.yaml --train-iters 5 --resume").succeeded()
    assert logged("glm", "lr")[2:] == pytest.approx([7e-5, 4e-5, 1e-5])

    # As 0.1.0 began it, with the whole schedule.
    run("pretrain", f"{NEW} --config long.yaml --train-iters 5 --lr-decay-iters 80000 --exit-interval 2").succeeded()
    run("pretrain", f"{NEW} --config long.yaml --train-iters 5 --resume-if-same").succeeded()
    assert logged("glm", "lr") == pytest.approx([step * 1e-4 / 20000 for step in range(5)])

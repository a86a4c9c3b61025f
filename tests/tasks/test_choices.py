import json
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score

from arguments import FINETUNE, Settings, parse
from data_utils.readers.row import Row
from mastercopy import MastercopyError
from mastercopy.runs.record import Progress
from model.spec import resolve_model_spec
from tasks import metrics
from tasks.choices.pattern import shortened
from tasks.evaluation import compare_with_majority
from tasks.registry import find_task
from tasks.superglue.multirc import MultiRC
from tasks.superglue.record import ReCoRD
from tasks.superglue.wsc import WSC
from tests.data_utils.test_corpus import bytes_tokenizer
from tests.support import spies
from tests.support.launch import ROOT
from tests.support.models import packed, pretrained, spec_of
from tests.support.programs import (
    SHAPE,
    assert_same_tensors,
    finetune,
    json_lines,
    logged,
    manifest,
    pretrain,
    same_bits,
    weights,
    write_lines,
)
from tests.support.tables import loaded
from training.finetuning import Finetuning
from utils import open_source


def result(name, file="test_results.json"):
    return json.loads(Path("runs", name, file).read_text())


def task_of(name, flags, block_lm=True):
    args = parse(FINETUNE, f"{'--block-lm' * block_lm} --cloze-eval {flags}".split())
    return find_task(name)(args, spec_of(args, bytes_tokenizer(block_lm)))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1))
def test_metrics_agree_with_scikit_learn(pairs):
    gold, predicted = map(list, zip(*pairs, strict=True))
    tally = Counter(pairs)
    assert metrics.accuracy(tally) == pytest.approx(100 * accuracy_score(gold, predicted))
    assert metrics.macro_f1(tally) == pytest.approx(f1_score(gold, predicted, average="macro", zero_division=0))
    assert metrics.f1(tally, 1) == pytest.approx(
        f1_score(gold, predicted, labels=[1], average="micro", zero_division=0)
    )


def test_hand_worked_multirc_and_record():
    questions = [
        {"question": "?", "answers": [{"text": "a", "label": label} for label in labels]}
        for labels in ([1, 0], [1, 1, 0])
    ]
    dataset = MultiRC(Settings())
    examples = list(dataset.examples([Row.of({"passage": {"text": "p", "questions": questions}}, "")], False))
    assert dataset.metrics(examples, [1, 0, 1, 0, 1]) == pytest.approx({"f1a": 2 / 3, "em": 0.5, "acc": 60.0})

    passage = {"text": "The Red Se\u00e1, Red Hill", "entities": [{"start": 0, "end": 10}, {"start": 13, "end": 20}]}
    queries = [{"query": "@placeholder", "answers": [{"text": "red sea!"}, {"text": "x"}]}] * 2
    dataset = ReCoRD(Settings())
    examples = list(dataset.examples([Row.of({"passage": passage, "qas": queries}, "")], False))
    assert dataset.metrics(examples, [0, 1]) == {"EM": 50.0, "F1": 75.0}


def test_wsc_marks_a_pronoun_that_is_off_by_one_and_deals_out_candidates():
    target = {"span1_text": "Cats", "span2_text": "them", "span2_index": 3}
    row = {
        "text": "Cats  like them.",
        "target": target,
        "label": True,
        "candidates": [{"text": str(n)} for n in range(11)],
    }
    dataset = WSC(parse(FINETUNE, ["--cloze-eval", "--wsc-negative"]))
    first, second = dataset.examples([Row.of(row, "")], training=True)
    assert first.fields["p"] == "Cats like *them* ."
    assert (first.choices, second.choices) == (("Cats", *"012345678"), ("Cats", "9", "10", *"0123456"))
    (example,) = dataset.examples([Row.of(row, "")], training=False)
    assert [dataset.prediction(example, dataset.label_index(choice)) for choice in (0, 4)] == ["True", "False"]


def test_the_question_survives_truncation():
    write_lines("data/val.jsonl", [{"passage": "word " * 50, "question": "is it so", "label": True}])
    for rule, survives in (("longest", True), ("glm", False)):
        task = task_of("BoolQ", f"--data-dir data --seq-length 64 --truncation {rule}")
        task.load("dev")
        sample = task.encoding.sample(task.texts["dev"][0][1])
        assert len(sample.tokens) == 64
        assert ("is it so" in task.tokenizer.decode(sample.tokens.tolist())) == survives
    assert shortened([5, 9, 2], [(0, 0), (1, 0)], 10, "longest") == [4, 4, 2]
    assert shortened([5, 9, 2], [(0, 0), (1, 0)], 1, "longest") is None


def test_a_dataset_needs_a_word_for_each_label(monkeypatch):
    monkeypatch.setattr("tasks.superglue.cb.CB.label_words", lambda _: (" a", " b"))
    with pytest.raises(MastercopyError, match="CB has 3 labels, but 2 label words"):
        task_of("CB", "--data-dir cb")


def test_a_left_to_right_model_scores_the_text_from_the_blank_onward():
    pretrain("--train-iters 3", shape=SHAPE).succeeded()
    write_lines("data/val.jsonl", [{"premise": "It rose.", "hypothesis": "Up!", "label": "neutral"}])
    model, task = pretrained("ck/glm"), task_of("CB", "--data-dir data --pattern-id 1", block_lm=False)
    task.load("dev")
    wanted = []
    for word in ("Yes", "No", "Maybe"):
        ids = torch.tensor(list(f"Up? {word}, It rose.".encode()))
        wanted.append(model(ids[None, :-1])[0][0].log_softmax(1).gather(1, ids[1:, None])[2:].sum())
    torch.testing.assert_close(
        task.scores(packed(model).to(torch.accelerator.current_accelerator() or "cpu"), task.texts["dev"])[0].cpu(),
        torch.stack(wanted),
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--block-lm --cloze-eval",
        "--cloze-eval",
        "--block-lm",
        "--block-lm --pool-token start",
        "",
        "--block-lm --cloze-eval --loss-func hinge",
    ],
)
def test_a_users_own_task_needs_only_a_file(flags):
    rows = [
        {"Title": "{A}", "review": f"{word} {n}", "sentiment": label}
        for n in range(6)
        for word, label in (("zzzzzzz", "Positive"), ("qq", "negative"))
    ]
    for split in ("train", "val", "test"):
        write_lines(f"mine/{split}.jsonl", rows)
    task = f"--task '{ROOT}/config_tasks/example_task.json' --data-dir mine --pattern-id 0"
    finetune(f"{task} --epochs 15 --lr 5e-3 --save-epoch 99", shape=f"{SHAPE} {flags}").succeeded()
    assert result("glm") == {"accuracy": 100.0, "f1-macro": 1.0, "type": "test", "split": "test"}
    assert json_lines("runs/glm/example_task-test.jsonl")[:2] == [
        {"idx": 0, "label": "positive"},
        {"idx": 1, "label": "negative"},
    ]


def test_multichoice_scores_each_rows_own_choices():
    pretrain("--train-iters 60 --batch-size 8").succeeded()
    rows = [
        {"inputs_pretokenized": text, "choices_pretokenized": ["QXZ", "the", "ZZZZ"][:n], "label": 1}
        for n, text in ((2, "a [MASK] boat."), (3, "by "))
    ]
    write_lines("rows.jsonl", rows)
    finetune(
        "--task multichoice --test-data rows.jsonl --pattern-id 0 --load-pretrained ck/glm --experiment-name mc",
        shape="",
    ).succeeded()
    assert result("mc") == {"accuracy": 100.0, "type": "test", "split": "test"}


def test_the_final_evaluation_uses_the_best_weights_even_without_save():
    flags = "--epochs 5 --lr 3e-2 --validation-metric f1-macro"
    finetune(flags).succeeded()
    scores = [line["f1-macro"] for line in json_lines("runs/glm/validation.jsonl")]
    best = scores.index(max(scores))
    assert best < 4
    assert (result("glm", "results.json")["epoch"], result("glm")["f1-macro"]) == (best, scores[best])
    assert Path("ck/glm/best_checkpointed_iteration.txt").read_text() == str(6 * (best + 1))
    assert_same_tensors(weights("ck/glm/best"), weights(f"ck/glm/{6 * (best + 1)}"))
    finetune(f"{flags} --experiment-name unsaved", prepare=_without_save).succeeded()
    assert result("unsaved") == result("glm")
    assert not Path("ck/unsaved").exists()


def _noting_the_report():
    seen, report = {}, Finetuning.report
    Finetuning.report = lambda *args: seen.update(report(*args))
    return seen


def test_the_report_returns_the_best_validation_and_the_test():
    def scores(file, prefix=""):
        return {prefix + name: result("glm", file)[name] for name in ("accuracy", "f1-macro")}

    write_lines("cb/test.jsonl", json_lines("cb/val.jsonl")[:7])
    reports = finetune("--epochs 1", ranks=2, prepare=_noting_the_report).succeeded().values
    assert reports == [scores("results.json") | scores("test_results.json", "test_")] * 2
    reports = finetune("--epochs 0 --eval-valid --overwrite", prepare=_noting_the_report).succeeded().values
    assert reports == [scores("test_results.json")]


def test_a_metric_for_which_lower_is_better_turns_every_comparison_round(monkeypatch, caplog):
    monkeypatch.setattr(metrics.Metric.ACCURACY, "lower_is_better", True)
    args = parse(FINETUNE, ["--block-lm", "--cloze-eval", "--task", "CB", "--data-dir", "cb", "--epochs", "1"])
    job = Finetuning(args, spec_of(args, bytes_tokenizer()), find_task("CB"), [])
    progress = Progress(best={"metrics": {"accuracy": 50.0}, "epoch": 0, "iteration": 1})
    assert [bool(job.new_best({"accuracy": each}, progress, False)) for each in (40, 50, 60)] == [True, False, False]
    for score in (40, 50, 60):
        caplog.clear()
        compare_with_majority("accuracy", {"accuracy": score}, {"accuracy": 50})
        assert ("no better than" in caplog.text) == (score >= 50)


def _without_save():
    import finetune_gpt2

    finetune_gpt2.parse = lambda *args: replace(parse(*args), save=None)


def test_a_head_is_added_and_left_out_with_a_report():
    pretrain("--train-iters 1 --experiment-name base").succeeded()
    outcome = finetune("--load-pretrained ck/base --freeze-transformer --bf16 --epochs 1", shape="").succeeded()
    assert "started a new head: pool_layer.weight" in outcome.output
    before, after = weights("ck/base/1"), weights("ck/glm/best")
    assert all(same_bits(before[name], after[name]) for name in before)
    assert (
        "left out the old head"
        in finetune("--load-pretrained ck/glm --epochs 0 --experiment-name x", shape="--cloze-eval").succeeded().output
    )


def test_few_superglue_validates_on_dev32_and_tests_on_val():
    write_lines("cb/dev32.jsonl", json_lines("cb/train.jsonl")[:3])
    outcome = finetune("--epochs 1 --few-superglue").succeeded()
    assert "dev32.jsonl: 3 examples" in outcome.output
    assert len(json_lines("runs/glm/cb-test.jsonl")) == 10


def test_every_layout_predicts_each_example_once_and_alike():
    finetune("--epochs 25 --lr 5e-3 --save-epoch 99 --eval-epoch 25").succeeded()
    wanted = Path("runs/glm/cb-dev.jsonl").read_text()
    assert len({line["label"] for line in json_lines("runs/glm/cb-dev.jsonl")}) > 1
    for ranks, layout in ((3, ""), (2, "--model-parallel-size 2"), (4, "--zero-stage 3")):
        finetune(f"--load-pretrained ck/glm --epochs 0 --experiment-name {ranks} {layout}", ranks).succeeded()
        assert (Path(f"runs/{ranks}/cb-dev.jsonl").read_text(), result(str(ranks))) == (wanted, result("glm"))


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        ([{"label": "maybe"}], "", ["cb/train.jsonl, line 1", "'maybe' is not one of"]),
        ([{}, {"label": None}], "", ["line 2", "label is missing"]),
        ([{"premise": None}], "", ["'premise' is missing"]),
        ([], "", ["no examples"]),
        ([{}], "--seq-length 8", ["too long for --seq-length 8"]),
        ([{}], "--task rtee", ["Did you mean rte?"]),
        ([{}], "--pattern-id 5", ["from 0 to 4"]),
        ([{}], "--validation-metric f1", ["accuracy, f1-macro"]),
        ([{}], "--data-dir nowhere", ["nowhere is not a folder"]),
    ],
)
def test_bad_data_is_refused_before_training(rows, flags, words):
    write_lines("cb/train.jsonl", [{"premise": "p", "hypothesis": "h", "label": "neutral", **row} for row in rows])
    finetune(f"--epochs 1 {flags}", 2).refused(*words)


def _tiny_encoder(kind):
    import transformers

    config = transformers.AutoConfig.for_model(
        kind, hidden_size=12, num_hidden_layers=2, num_attention_heads=2, intermediate_size=20
    )
    config.update(
        {"vocab_size": 50265, "max_position_embeddings": 66, "type_vocab_size": 1} if kind == "roberta" else {}
    )
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(f"tiny-{kind}")
    return model


@pytest.mark.parametrize(
    ("kind", "tokenizer"), [("bert", "google-bert/bert-base-uncased"), ("roberta", "FacebookAI/roberta-base")]
)
def test_an_encoder_sees_what_transformers_would_show_it(kind, tokenizer):
    from transformers import AutoTokenizer

    original = _tiny_encoder(kind)
    finetune(f"--pretrained-bert --tokenizer-model-type tiny-{kind} --epochs 1 --lr 0", shape="").succeeded()
    from train_utils import get_model, load_pretrained

    args = parse(FINETUNE, ["--load-pretrained", "ck/glm", "--pretrained-bert", "--data-dir", "cb"])
    model = get_model(args, "classification", num_labels=3).eval()
    load_pretrained(model, "ck/glm", args)
    task = find_task("CB")(args, resolve_model_spec(args, [open_source("ck/glm")]))
    task.load("dev")
    rows = json_lines("cb/val.jsonl")
    inputs = AutoTokenizer.from_pretrained(tokenizer)(
        [r["premise"] for r in rows], [r["hypothesis"] for r in rows], padding=True, return_tensors="pt"
    )
    found = task.scores(model, task.texts["dev"]).cpu()
    output = original(**inputs)  # RoBERTa's head has no use for the pooler
    read = output.pooler_output if kind == "bert" else output.last_hidden_state
    torch.testing.assert_close(found, model.cpu().network.classifier(read))


@pytest.mark.parametrize(
    "layout", ["--fp16 --loss-scale 64 --checkpoint-activations --fp32-layernorm", "--bf16 --zero-stage 3"]
)
def test_an_encoder_trains_on_masters_and_resumes(layout):
    _tiny_encoder("bert")
    flags = f"--pretrained-bert --tokenizer-model-type tiny-bert --epochs 1 --resume {layout}"
    masters, _ = finetune(f"{flags} --experiment-name whole", 2, spies.live_masters, shape="").succeeded().values
    assert_same_tensors(weights("ck/whole/3"), masters)
    for _ in range(2):
        finetune(f"{flags} --exit-interval 2", 2, shape="").succeeded()
    assert_same_tensors(weights("ck/glm/3"), masters)
    assert (logged("glm", "skipped"), manifest("ck/glm/3")["widened"]) == ([0, 0, 0], [])


def test_the_memory_of_a_cloze_tasks_rows_does_not_grow_with_its_labels():
    used = {}
    for count in (2, 200):
        labels = {f"c{number}": f"w{number}" for number in range(count)}
        Path("task.json").write_text(json.dumps({"pattern": "{text} is [MASK].", "labels": labels}))
        write_lines("train.jsonl", [{"text": f"row number {number}", "label": "c1"} for number in range(500)])
        tracemalloc.start()
        task = loaded("--task task.json --data-dir . --cloze-eval --block-lm", splits=["train"])
        used[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(task.texts["train"][0]) == count
    assert used[200] < 1.3 * used[2]

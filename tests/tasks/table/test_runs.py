"""`--task classify`, `regress` and `multilabel` from a table to an export, on tiny models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import mastercopy
from ops import dispatch
from tests.support import llamas
from tests.support.launch import launch
from tests.support.programs import (
    NO_DROPOUT,
    QUICK,
    SHAPE,
    assert_same_files,
    json_lines,
    logged,
    manifest,
    run_program,
    weights,
)
from tests.support.reviews import read_csv, write_csv
from tests.support.tables import LABEL_KEYS, run, tickets

ROWS, NEW = tickets(64), tickets(12, seed=1)
WORDS = sorted({word for row in ROWS for word in row["message"].split()})
MODELS = {"encoder": "--load-pretrained encoder", "GLM": f"--block-lm {SHAPE}", "Llama": "--load-pretrained llama"}
PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}


@pytest.fixture(autouse=True)
def _table_and_encoder():
    write_csv("tickets.csv", ROWS)
    write_csv("new.csv", NEW)
    vocabulary = {word: id for id, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained("encoder")
    shape = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 16}
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(vocabulary), initializer_range=0.2, num_labels=3, **shape)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("encoder")


def finetune(task, more="", model="encoder"):
    keys = f"--text-key message --label-key {LABEL_KEYS[task]}"
    return f"finetune --task {task} --train-data tickets.csv {keys} {MODELS[model]} --experiment-name {task} {more}"


def their_outputs(folder, inputs, **more):
    found = transformers.pipeline("text-classification", folder, device="cpu", **more)(inputs, top_k=None)
    return [{each["label"]: each["score"] for each in row} for row in found]


def our_outputs(task, rows):
    if task == "regress":
        return [pytest.approx({"price": row["prediction"]}, abs=5) for row in rows]  # of some hundred thousands
    shares = [{name[12:]: each for name, each in row.items() if name.startswith("probability_")} for row in rows]
    return [pytest.approx(each, abs=1e-4) for each in shares]


def witness(task, rows):
    true, predicted = ([row[key] for row in rows] for key in (LABEL_KEYS[task], "prediction"))
    if task == "regress":
        return "rmse", metrics.root_mean_squared_error(true, predicted)
    if task == "multilabel":
        labels = ("=stone", "boat", "water")
        true, predicted = ([[label in each for label in labels] for each in side] for side in (true, predicted))
    return "f1-macro", metrics.f1_score(true, predicted, average="macro")


@pytest.mark.parametrize("task", LABEL_KEYS)
def test_an_encoder_learns_a_table_and_its_stock_export_gives_predicts_outputs(task):
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in NEW))
    output = run(
        finetune(task, "--lr 1e-2 --test-data new.csv"),
        f"predict checkpoints/{task} new.jsonl --output out.jsonl",
        f"predict checkpoints/{task} new.csv --output out.parquet",
        f"predict checkpoints/{task} new.csv --output out.csv",
        f"export checkpoints/{task} out --format hf",
        f"finetune --load-pretrained checkpoints/{task} --epochs 0 --eval-valid --experiment-name again",
    ).succeeded()
    assert "no effect" not in output.output
    assert "Transformers loads the export, and gives the checkpoint's ids and outputs" in output.output
    flags = manifest(f"checkpoints/{task}/best")["record"]["flags"]
    assert (flags["epochs"], flags["global_batch_size"]) == (21, 16)
    assert {path.name for path in Path(f"checkpoints/{task}").glob("*/")} == {"28", "56", "84", "best"}

    rows = json_lines("out.jsonl")
    name, score = witness(task, rows)
    report = json.loads(Path(f"runs/{task}/report.json").read_text())
    assert report["metrics"][name] == pytest.approx(score, rel=1e-3)
    assert score < report["baseline"][name] / 4 if task == "regress" else score > 0.9
    assert f"Scores of the 12 that have labels: {name} {score:.4f}" in output.output
    assert Path(f"runs/{task}/report.png").read_bytes().startswith(b"\x89PNG")
    assert json_lines(f"runs/{task}/{task}-test.jsonl")[1]["row"] == "new.csv, line 3"
    best, again = (
        json.loads(Path("runs", each).read_text()) for each in (f"{task}/results.json", "again/test_results.json")
    )
    assert (again["loss"], again["split"]) == (pytest.approx(best["loss"], rel=1e-3), "validation")
    if task == "regress":
        assert [float(line[-1]) for line in read_csv("out.csv")[1:]] == [row["prediction"] for row in rows]

    config = json.loads(Path("out/config.json").read_text())
    assert config["architectures"] == ["DistilBertForSequenceClassification"]
    assert (config["problem_type"], list(Path("out").glob("*.py"))) == (PROBLEM_TYPES[task], [])
    assert their_outputs("out", [row["message"] for row in NEW]) == our_outputs(task, rows)
    exec(Path("out/README.md").read_text().partition("```python")[2].partition("```")[0], {})
    from_python = mastercopy.predict(f"checkpoints/{task}", NEW)
    assert [row["prediction"] for row in from_python] == [row["prediction"] for row in rows]


@pytest.mark.parametrize(("model", "more"), [("GLM", ""), ("Llama", "--lora-rank 2"), ("encoder", "--lora-rank 2")])
def test_every_family_takes_a_pair_and_exports_each_task(model, more):
    llamas.save("smollm2", "llama")
    lines = []
    for task in LABEL_KEYS:
        lines.append(finetune(task, f"{QUICK} --epochs 1 --text-key message note {more}", model))
        lines.append(f"predict ck/{task} new.csv --output {task}.jsonl")
        lines.append(f"export ck/{task} {task} --format hf {'--adapter' * (model == 'encoder')}")
    assert run(*lines).succeeded().output.count("gives the checkpoint's ids and outputs") == 3
    pairs = [{"text": row["message"], "text_pair": row["note"]} for row in NEW]
    for task in LABEL_KEYS:
        found = their_outputs(task, pairs, trust_remote_code=model != "encoder")
        assert found == our_outputs(task, json_lines(f"{task}.jsonl"))


@pytest.mark.parametrize("task", LABEL_KEYS)
def test_steps_follow_a_plain_transformers_loop(task):
    plain = f"{QUICK} {NO_DROPOUT} --output-dropout 0 --lr 1e-3 --lr-decay-style constant --weight-decay 0"
    plain += " --no-validation --global-batch-size 64"
    # The first run draws the head and changes nothing, so that Transformers can start from the same one.
    start = finetune(task, f"{plain} --epochs 1 --lr 0 --experiment-name start")
    run(start, "export ck/start start --format hf", finetune(task, f"{plain} --epochs 5")).succeeded()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("start").eval()
    inputs = transformers.AutoTokenizer.from_pretrained("start")([row["message"] for row in ROWS], return_tensors="pt")
    prices = np.array([row["price"] for row in ROWS])
    names = [model.config.id2label[index] for index in range(model.num_labels)]
    if task == "regress":
        labels = torch.tensor((prices - prices.mean()) / prices.std()).float()
        model.classifier.weight.data /= prices.std()
        model.classifier.bias.data = (model.classifier.bias.data - prices.mean()) / prices.std()
    elif task == "multilabel":
        labels = torch.tensor([[float(name in row["tags"]) for name in names] for row in ROWS])
    else:
        labels = torch.tensor([names.index(row["queue"]) for row in ROWS])
    optimizer, wanted = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for _ in range(5):
        loss = model(**inputs, labels=labels).loss
        wanted.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert logged(task, "loss") == pytest.approx(wanted, abs=1e-4)


def test_a_run_resumes_to_the_same_bits_trains_alike_on_two_ranks_and_refuses_other_columns():
    flags = f"{QUICK} {NO_DROPOUT} --output-dropout 0 --epochs 2 --lr 1e-3 --class-weights balanced"
    resume = "finetune --resume --save ck --experiment-name broken"
    run(
        finetune("classify", flags), finetune("classify", f"{flags} --class-weights none --experiment-name even")
    ).succeeded()
    run(finetune("classify", f"{flags} --experiment-name broken --exit-interval 3")).succeeded()
    run(f"{resume} --text-key note").refused("the train rows (their columns, length or split)")
    run(resume).succeeded()
    assert_same_files("ck/classify/8", "ck/broken/8")
    run(finetune("classify", f"{flags} --experiment-name two --zero-stage 2"), ranks=2).succeeded()
    assert logged("two", "loss") == pytest.approx(logged("classify", "loss"), abs=1e-4)
    assert logged("even", "loss") != pytest.approx(logged("classify", "loss"), abs=1e-2)


def test_a_head_is_trained_further_only_on_the_labels_that_it_had():
    idle = f"{QUICK} --epochs 1 --lr 0"
    later = f"{idle} --load-pretrained ck/classify --seed 1"
    output = run(
        finetune("classify", idle),
        finetune("classify", f"{later} --experiment-name same"),
        finetune("multilabel", later),
    ).succeeded()
    first, same, other = (weights(f"ck/{name}/best") for name in ("classify", "same", "multilabel"))
    given = weights("encoder")
    (pooling,) = (name for name in first if name.startswith("pool_layer") and name.endswith("weight"))
    assert torch.equal(first[pooling], given["pre_classifier.weight"])
    assert not torch.equal(first["multichoice_head.weight"], given["classifier.weight"])
    assert torch.equal(same["multichoice_head.weight"], first["multichoice_head.weight"])
    assert not torch.equal(other["multichoice_head.weight"], first["multichoice_head.weight"])
    assert "no better than always answering the commonest label: f1-macro" in output.output


def test_predict_takes_other_columns_and_names_what_it_cannot_read():
    run(finetune("regress", f"{QUICK} --epochs 1")).succeeded()
    Path("bare.csv").write_text("river boat,high\nnight,-7\n")
    output = run("predict ck/regress bare.csv --columns body price --text-key body -o out.csv").succeeded().output
    assert "1 label(s) are not" in output
    assert "Scores of the 1 that have labels" in output
    assert read_csv("out.csv")[0] == ["body", "price", "prediction"]
    Path("commas.csv").write_text('message,price\nriver,"1,234"\n')
    output = run("predict ck/regress commas.csv").succeeded().output
    assert "the rows are not scored" in output
    assert "Scores of" not in output
    run("predict ck/regress bare.csv").refused("no column 'message'", "'river boat', 'high'", "--columns")
    run("predict ck/regress new.csv --text-key message note").refused("reads 1 text column(s)")
    run("predict encoder new.csv --task classify").refused("does not record a training with --task classify")
    with pytest.raises(
        mastercopy.MastercopyError, match=r"row 1: there is no column 'message'\. The columns are 'text'"
    ):
        list(mastercopy.predict("ck/regress", [{"text": "river"}]))


def test_a_regression_is_not_exported_in_a_dtype_that_is_too_coarse_for_it():
    write_csv("tickets.csv", [row | {"price": 2018 + number % 5} for number, row in enumerate(ROWS)])
    run(finetune("regress", f"{QUICK} --epochs 1"), "export ck/regress fine --format hf").succeeded()
    for dtype in ("bf16", "fp16"):
        run(f"export ck/regress out --format hf --dtype {dtype}").refused("finely enough", "--dtype fp32")


def test_a_run_says_what_it_cannot_read_or_score():
    write_csv("tickets.csv", [row | {"message": f"\u597d {row['message']}"} for row in ROWS])
    write_csv("new.csv", [{"message": "river", "category": "water"}])
    output = run(finetune("classify", "--epochs 1 --test-data new.csv")).succeeded().output
    assert "20% of the tokens of tickets.csv are unknown to this model" in output
    assert "new.csv has no labels under 'queue'" in output
    assert "the report is on the validation rows" in output
    assert Path("runs/classify/report.png").exists()
    run(finetune("classify", "--epochs 0 --trust-head")).refused("does not record a training with --task classify")


def _from_python():
    keys = {"text_key": ["message", "note"], "label_key": "tags", "epochs": 1}
    result = mastercopy.finetune(task="multilabel", train_data="tickets.csv", load_pretrained="encoder", **keys)
    return list(result.metrics), next(mastercopy.predict(result.checkpoint, NEW))["prediction"]


def test_the_python_functions_and_the_grid():
    ((names, prediction),) = launch(_from_python, 1).succeeded().values
    assert (names, type(prediction)) == (["f1-macro", "f1-micro", "accuracy", "loss"], list)
    run(finetune("regress", "--seed 1 --epochs 1").replace("finetune", "grid", 1)).succeeded()
    header, *rows = read_csv("runs/regress/grid.csv")
    assert header[:4] == ["run", "lr", "seed", "rmse"]
    assert [row[0] for row in rows] == ["2.5e-05-1", "5e-05-1", "0.0001-1"]


def _product_sizes():
    sizes, linear = [], dispatch.linear
    dispatch.linear = lambda rows, *more: sizes.append(len(rows)) or linear(rows, *more)
    return sizes


def test_after_the_last_attention_an_encoder_computes_only_the_rows_that_its_head_reads():
    flags = finetune("classify", "--train-iters 1 --no-validation --no-save").removeprefix("finetune")
    (sizes,) = launch(run_program, 1, "finetune", flags, _product_sizes).succeeded().values
    assert sizes[-8:] == [16 * 6] * 3 + [16] * 5  # query, key and value; then the output, the MLP and the head


@pytest.mark.parametrize(("model", "layout", "ranks"), [("encoder", "--zero-stage 3 --bf16", 2), ("GLM", "", 1)])
def test_a_multilabel_head_learns_at_its_own_rate_also_after_a_resume(model, layout, ranks):
    flags = f"--save ck --train-iters 2 --warmup 0 --weight-decay 0 --no-validation --save-interval 1 {layout}"
    run(
        finetune("multilabel", f"{flags} --lr 0 --experiment-name start", model),
        finetune("multilabel", flags, model),
        f"finetune --load ck/multilabel/1 --save ck --experiment-name resumed {layout}",
        ranks=ranks,
    ).succeeded()
    before, after = weights("ck/start/1"), weights("ck/multilabel/1")
    for is_head, rate in ((True, 1e-3), (False, 5e-5)):  # Adam's first step moves a weight by the rate
        names = [name for name in before if name.startswith(("pool_layer", "multichoice_head")) == is_head]
        assert max((after[name] - before[name]).abs().max() for name in names) == pytest.approx(rate, rel=0.01)
    assert_same_files("ck/multilabel/2", "ck/resumed/2")

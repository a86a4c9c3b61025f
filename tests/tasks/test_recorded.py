"""The tasks against what the 2021 GLM codebase made of the same rows."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from arguments import FINETUNE, parse
from model.spec import resolve_model_spec
from tasks.registry import find_task
from tests.support.launch import launch
from tests.support.models import spec_of
from tests.support.programs import json_lines, logged, run_program, write_lines

TASKS = ["BoolQ", "CB", "COPA", "MultiRC", "ReCoRD", "RTE", "WiC", "WSC"]
TOKENIZERS = {"bert": [], "roberta": ["--tokenizer-type", "GPT2BPETokenizer", "--tokenizer-model-type", "roberta"]}


@cache
def tokenizer_named(name):
    return resolve_model_spec(parse("", ["--block-lm", *TOKENIZERS[name]])).tokenizer


def fewglue(shared, task):
    return json_lines(shared / "data/fewglue" / task / "train.jsonl")


def as_recorded(sample, single_token):
    mask, targets = np.zeros((2, len(sample.tokens)), dtype=int)
    mask[sample.scored], targets[sample.scored] = 1, sample.targets
    fields = {
        "input_ids": sample.tokens,
        "position_ids": sample.positions,
        "block_position_ids": sample.block_positions,
    }
    fields |= {"logit_mask": mask} | ({} if single_token else {"target_ids": targets})
    return {name: values.tolist() for name, values in fields.items()} | {"sep": sample.sep}


@pytest.mark.parametrize("name", TASKS)
def test_cloze_inputs_match_token_for_token(shared, name):
    from dataclasses import replace

    recorded = json.loads((shared / f"glm2021/cloze/{name}.json").read_text())
    extra = {"candidates": [{"text": text} for text in recorded.get("candidates_added_for_negative_variant", [])]}
    rows = {row["idx"]: fewglue(shared, name)[row["line"] - 1] | extra for row in recorded["rows"]}
    for case in recorded["cases"]:
        write_lines(f"data/{'train' if case['split'] == 'train' else 'val'}.jsonl", [rows[case["row_idx"]]])
        flags = "--block-lm --cloze-eval --truncation glm --data-dir data"
        flags += f" --pattern-id {case['pattern_id']} --seq-length {case['seq_length']}"
        args = parse(FINETUNE, flags.split() + case["extra_flags"])
        task = find_task(name)(args, spec_of(args, tokenizer_named(case["tokenizer"])))
        task.load(case["split"])
        examples, uid = task.examples[case["split"]], case["uid"]
        if name == "MultiRC":
            (example,) = [e for e in examples if uid.endswith("-p{}-q{}-a{}".format(*e.idx))]
        elif name == "ReCoRD" and case["split"] == "train":  # 2021 ordered the candidates by their hashes
            choices = tuple(choice[1:] for choice in case["choices"])
            example = next(e for e in examples if f"-q{e.idx}-" in uid and e.choices[0] == choices[0])
            assert len(example.choices) == len(choices)
            assert len(choices) == 10 or set(example.choices) == set(choices)
            example = replace(example, choices=choices)
        elif name == "ReCoRD":
            (example,) = [e for e in examples if f"-q{e.idx}" in uid]
        else:
            example = examples[uid.endswith("m")]
        (texts,) = task.encoding.encode([example])
        found = [as_recorded(task.encoding.sample(text), case["kind"] == "single_token") for text in texts]
        assert found == case["sequences"], (uid, case["pattern_id"], case["tokenizer"])
        assert list(task.dataset.answers(example)) == case["choices"]
        assert task.encoding.label_ids == case.get("choice_token_ids")
        assert example.label == case["label"] or (name, case["split"]) == ("ReCoRD", "dev")  # which has no one label


def _scores():
    from tasks.choices.task import ChoiceTask

    seen, scores = [], ChoiceTask.scores
    ChoiceTask.scores = lambda *args: seen.append(scores(*args)) or seen[-1]
    return seen


def without_labels(value):
    if isinstance(value, dict):
        return {key: without_labels(each) for key, each in value.items() if key != "label"}
    return list(map(without_labels, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    "name", [*(f"eval-{task}" for task in TASKS), "train-CB", "train-COPA", "train-RTE", "train-WSC"]
)
def test_whole_runs_match(shared, name):
    folder = shared / "glm2021/end_to_end"
    recorded = json.loads((folder / "expected.json").read_text())
    (run,) = [run for run in recorded["runs"] if run["name"] == name]
    for file, (first, last) in recorded["fewglue_train_lines"].items():
        rows = fewglue(shared, run["task"])[first - 1 : last]
        write_lines(f"data/{file}", without_labels(rows) if file == "test.jsonl" else rows)
    flags = f"{' '.join(run['flags'])} --load-pretrained '{folder}/pretrained' --data-dir data"
    flags += " --save ck --truncation glm --log-interval 1"
    (scores,) = launch(run_program, 1, "finetune", flags, _scores).succeeded().values

    # 2021 scored unlabelled test rows as if they had label 0.
    files = run["files"] | ({"test_results.json": '{"type": "test"}\n'} if "steps" in run else {})
    split = f', "split": "{"test" if "steps" in run else "validation"}"}}'  # which 2021 did not name
    files["test_results.json"] = files["test_results.json"].replace("}", split)
    assert {file: Path("runs", name, file).read_text() for file in files} == files
    assert {str(p.relative_to("ck")) for p in Path("ck").glob("*/[a-z0-9]*")} == {
        "/".join(p.split("/")[:2]) for p in run["save_dir_files"]
    }
    if run.get("scores"):
        torch.testing.assert_close([s[0] for s in scores], [torch.tensor(s) for s in run["scores"]], atol=1e-4, rtol=0)
    if "steps" in run:
        assert logged(name, "loss") == pytest.approx([step["loss"] for step in run["steps"]], abs=1e-4)
        assert logged(name, "lr") == pytest.approx([step["lr_used"] for step in run["steps"]])

"""A user's own task, tiny models of every family to finetune on it, and `mastercopy predict`."""

import csv
import json
import random
import shlex
from pathlib import Path

import torch

import commands
import model.family
import model.huggingface.family
from tests.conftest import sentence
from tests.support.launch import launch
from tests.support.programs import QUICK, SHAPE, json_lines, run_program

TASK = {
    "pattern": "{title}: {review} It was [MASK].",
    "labels": {"pos": "a", "neg": "the", "=mixed": "in"},
    "label_field": "mood",
}
ODD_REVIEWS = [
    "\u201cCaf\u00e9\u201d \u2013 it\u2019s \u597d",
    "a [SEP] b [MASK] <s>c</s> <|startofpiece|>",
    "",
    " \n",
    "the river rose, " * 30,
]
GLM = f"--block-lm {SHAPE}"


def reviews(count, seed=0):
    rng = random.Random(seed)
    moods = rng.choices(list(TASK["labels"]), k=count)
    titles = {"pos": "river", "neg": "night", "=mixed": "boat"}
    return [
        {"id": f"{n:03}", "title": titles[mood], "review": sentence(rng), "mood": mood} for n, mood in enumerate(moods)
    ]


def write_csv(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def read_csv(path, delimiter=","):
    with open(path, newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def write_task():
    Path("task.json").write_text(json.dumps(TASK))
    write_csv("reviews/train.csv", reviews(24))
    write_csv("reviews/val.csv", reviews(9, seed=1))


def save_encoder(kind):
    """A tiny BERT or RoBERTa, with the real vocabulary."""
    import transformers

    rows = {"bert": {"vocab_size": 30522}, "roberta": {"vocab_size": 50265, "type_vocab_size": 1}}[kind]
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=66, initializer_range=0.4, **shape, **rows)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(f"tiny-{kind}")


def _with_large_weights():
    """A tiny model's usual ones give every text the same scores, which would hide a wrong input."""
    model.family.INIT_STD = model.huggingface.family.INIT_STD = 0.3


def train(name, flags, ranks=1):
    usual = f"{QUICK} --task task.json --data-dir reviews --seq-length 56 --epochs 2 --experiment-name {name}"
    return launch(run_program, ranks, "finetune", f"{usual} {flags}", _with_large_weights).succeeded()


def _predict(arguments):
    commands.main(["predict", *shlex.split(arguments)])


def predict(arguments, ranks=1):
    return launch(_predict, ranks, arguments)


def predictions(arguments, ranks=1):
    predict(f"{arguments} --output predicted.jsonl --overwrite", ranks).succeeded()
    return json_lines("predicted.jsonl")

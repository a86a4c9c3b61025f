"""A table that a tiny model can learn, and ways to run commands on it."""

import random
import shlex

import commands
import mastercopy
from arguments import FINETUNE, parse
from model.spec import resolve_model_spec
from tasks.registry import find_task
from tests.support.forking import fork_our_commands
from tests.support.launch import launch
from tests.support.programs import SHAPE

QUEUES = {"river": "water", "night": "dark", "church": "=stone"}
PRICES = {"river": -250_000.5, "night": 40_000.25, "church": 900_000.0}
_FILLERS = ["the", "a", "boat", "village", "field", "rose", "in", "and"]
LABEL_KEYS = {"classify": "queue", "multilabel": "tags", "regress": "price"}


def tickets(count, seed=0):
    """The first word decides the queue and the price. Half the rows are of the commonest queue."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        word = ["river", "night", "river", "church"][number % 4]
        filler = rng.sample(_FILLERS, 3)
        tags = [QUEUES[word]] * (word != "night") + ["boat"] * ("boat" in filler)
        texts = {"message": " ".join([word, *filler]), "note": " ".join(rng.sample(_FILLERS, 2))}
        targets = {"queue": QUEUES[word], "tags": tags, "price": PRICES[word] + rng.randrange(1000)}
        rows.append({"id": f"T-{number}", **texts, **targets})
    return rows


def _commands(lines):
    fork_our_commands()
    for line in lines:
        commands.main(shlex.split(line))


def run(*lines, ranks=1):
    return launch(_commands, ranks, lines)


def loaded(flags, splits=("train", "dev")):
    """The task of a command, with its splits read in this process."""
    args = parse(FINETUNE, shlex.split(f"{SHAPE} --epochs 1 --cache-dir cache {flags}"))
    task = find_task(args.task)(args, resolve_model_spec(args))
    for split in splits:
        task.load(split)
    return task


def seen_by_the_model(task, split="train"):
    """Each row's tokens and target, in the order that the seed shuffles."""
    own = task.splits[split]
    tokens = [[piece.tolist() for piece in own.tokens[row].pieces] for row in own.rows]
    return list(zip(tokens, (sorted(own.table.targets[row]) for row in own.rows), strict=True))


def refusal(flags, splits=("train", "dev")):
    try:
        loaded(flags, splits)
    except mastercopy.MastercopyError as error:
        return str(error)
    return "accepted"

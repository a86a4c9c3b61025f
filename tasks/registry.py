"""Looking up tasks by name. To add a task, write its module and register it here."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from arguments import Settings
from arguments.parser import with_values
from arguments.settings import CHAT
from mastercopy.errors import MastercopyError, did_you_mean
from model.spec import ModelSpec
from tasks.chat.task import Chat
from tasks.choices.dataset import Dataset
from tasks.choices.multichoice import MultiChoice
from tasks.choices.task import ChoiceTask
from tasks.choices.task_file import TaskFile
from tasks.language_modelling import Lambada, Perplexity
from tasks.seq2seq import task as seq2seq
from tasks.seq2seq.blank import Blank
from tasks.superglue import boolq, cb, copa, multirc, record, rte, wic, wsc
from tasks.table.targets import KINDS
from tasks.table.task import TableTask
from tasks.task import Task

MakeTask = Callable[[Settings, ModelSpec], Task]

_SUPERGLUE = boolq.BoolQ, cb.CB, copa.COPA, multirc.MultiRC, record.ReCoRD, rte.RTE, wic.WiC, wsc.WSC
_DATASETS: dict[str, type[Dataset]] = {each.name.lower(): each for each in (*_SUPERGLUE, MultiChoice)}
_TASKS: dict[str, MakeTask] = {name: partial(ChoiceTask, dataset) for name, dataset in _DATASETS.items()}
_TASKS |= {name: partial(seq2seq.Seq2Seq, name) for name in seq2seq.NAMES}
_TASKS |= {name: partial(TableTask, kind) for name, kind in KINDS.items()}
_TASKS |= {CHAT: Chat, "blank": Blank, "lambda": Lambada, "lambada": Lambada}
_TASKS |= {"wikitext": partial(Perplexity, True), "language_model": partial(Perplexity, False)}


def is_built_in(name: str) -> bool:
    return name.lower() in _TASKS


def find_task(name: str | None) -> MakeTask:
    """Return the constructor for `--task`, which is a built-in task's name or a task file's path."""
    known = ", ".join(_TASKS)
    if not name:
        raise MastercopyError(f"--task is missing. Give one of {known}, or the path of a task file.")
    if is_built_in(name):
        return _TASKS[name.lower()]
    if name.lower() in ("squad", "squad_v1"):
        raise MastercopyError(f"--task {name} is refused: SQuAD is not supported.")
    if Path(name).is_file():
        return partial(ChoiceTask, partial(TaskFile, Path(name)))
    hint = did_you_mean(name.lower(), _TASKS)
    raise MastercopyError(f"--task {name} is neither a task file nor one of {known}.{hint}")


def task_defaults(args: Settings, has_lora: bool) -> dict[str, Any]:
    make: Any = _TASKS.get(str(args.task).lower(), Task)
    return getattr(make, "func", make).defaults(args, has_lora)


def with_task_defaults(args: Settings, has_lora: bool) -> Settings:
    """Give a built-in task's own defaults to the flags that neither the command nor a checkpoint sets."""
    defaults = task_defaults(args, has_lora)
    return with_values(args, {name: value for name, value in defaults.items() if not args.is_set(name)})


def metric_names(name: str | None) -> Sequence[str]:
    """Return the names of a task's metrics, without building the task."""
    make: Any = find_task(name)
    kind = getattr(make, "func", make)
    owner = (_DATASETS | KINDS).get(str(name).lower(), TaskFile if kind is ChoiceTask else kind)
    return [metric.key for metric in owner.scored_by]

"""Tasks by name. A new task is a file and a line here."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from arguments import Settings
from data_utils.tokenizer import Tokenizer
from mastercopy.errors import MastercopyError, did_you_mean
from tasks.choices.dataset import Dataset
from tasks.choices.multichoice import MultiChoice
from tasks.choices.task import ChoiceTask
from tasks.choices.task_file import TaskFile
from tasks.language_modelling import Lambada, Perplexity
from tasks.seq2seq import task as seq2seq
from tasks.seq2seq.blank import Blank
from tasks.superglue import boolq, cb, copa, multirc, record, rte, wic, wsc
from tasks.task import Task

MakeTask = Callable[[Settings, Tokenizer], Task]

_DATASETS: dict[str, type[Dataset]] = {
    "boolq": boolq.BoolQ,
    "cb": cb.CB,
    "copa": copa.COPA,
    "multirc": multirc.MultiRC,
    "record": record.ReCoRD,
    "rte": rte.RTE,
    "wic": wic.WiC,
    "wsc": wsc.WSC,
    "multichoice": MultiChoice,
}
_TASKS: dict[str, MakeTask] = {name: partial(ChoiceTask, dataset) for name, dataset in _DATASETS.items()}
_TASKS |= {name: partial(seq2seq.Seq2Seq, name) for name in seq2seq.NAMES}
_TASKS |= {
    "blank": Blank,
    "lambda": Lambada,
    "lambada": Lambada,
    "wikitext": partial(Perplexity, True),
    "language_model": partial(Perplexity, False),
}
_REFUSED = dict.fromkeys(("squad", "squad_v1"), "SQuAD is not supported")

TASK_SPECIFIC_FLAGS = (
    *(
        "cloze_eval",
        "pattern_id",
        "multi_token",
        "loss_func",
        "pool_token",
        "truncation",
        "wsc_negative",
        "few_superglue",
    ),
    *("src_seq_length", "tgt_seq_length", "label_smoothing", "attend_padding", "blank_maskratio"),
    *("overlapping_eval", "unidirectional", "output_dropout", "valid_data", "test_data", "data_dir"),
    *(
        "num_beams",
        "length_penalty",
        "min_tgt_length",
        "no_repeat_ngram_size",
        "select_topk",
        "temperature",
        "top_k",
        "top_p",
    ),
)


def find_task(name: str | None) -> MakeTask:
    known = ", ".join(_TASKS)
    if not name:
        raise MastercopyError(f"--task is missing. Give one of {known}, or the path of a task file.")
    if name.lower() in _TASKS:
        return _TASKS[name.lower()]
    if name.lower() in _REFUSED:
        raise MastercopyError(f"--task {name} is refused: {_REFUSED[name.lower()]}.")
    if Path(name).is_file():
        return partial(ChoiceTask, partial(TaskFile, Path(name)))
    raise MastercopyError(
        f"--task {name} is neither a task file nor one of {known}.{did_you_mean(name.lower(), _TASKS)}"
    )


def metric_names(name: str | None) -> Sequence[str]:
    """Give a task's metrics, without the tokenizer that making the task takes."""
    make: Any = find_task(name)
    kind = getattr(make, "func", make)
    return _DATASETS.get(str(name).lower(), TaskFile).metric_names if kind is ChoiceTask else kind.metric_names

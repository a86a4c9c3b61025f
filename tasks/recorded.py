"""Rebuilding a checkpoint's finetuning task from its saved metadata, so that no flag or file is needed."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from arguments import FINETUNE, Settings
from arguments.inheriting import inherit, recorded_flags
from arguments.parser import with_values
from arguments.settings import CHAT, SAMPLING_FLAGS
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.export.folder import head_size
from model.spec import resolve_model_spec
from tasks.choices.row_task import RowTask
from tasks.choices.task import ChoiceTask
from tasks.choices.task_file import TaskFile
from tasks.registry import MakeTask, find_task, is_built_in
from tasks.table.targets import KINDS
from tasks.table.task import TableTask
from tasks.task import STEMS, Task

# The flags that decide how a task formats the model's input and interprets its output.
TASK_FLAGS = (
    *("task", "cloze_eval", "pattern_id", "multi_token", "pool_token", "truncation", "wsc_negative", "seq_length"),
    *("src_seq_length", "tgt_seq_length", "attend_padding", "length_penalty", "min_tgt_length", "num_beams"),
    *("no_repeat_ngram_size", "select_topk", "temperature", "top_k", "top_p", "seed", "fold_quotes", "trust_head"),
)
_DATA_FLAGS = (
    *("data_dir", "train_data", "valid_data", "test_data", "few_superglue", "eval_valid"),
    *("data_encoding", "blank_maskratio", "chat_date"),
)


def was_finetuned(source: Source) -> bool:
    return RunRecord.of(source).is_of_finetuning


def with_recorded_chat(args: Settings, sources: Sequence[Source]) -> Settings:
    """Turn `--chat` on for a model that was finetuned on conversations, unless the command turns it off."""
    is_chat_model = sources and (RunRecord.of(sources[-1]).data or {}).get("--task") == CHAT
    return with_values(args, {"chat": True}) if is_chat_model and not args.is_set("chat") else args


def recorded_task(source: Source, args: Settings) -> Task:
    """Build the task that the checkpoint was finetuned on. Given flags override it. Every rank must call this."""
    args = with_recorded_task(args, source)
    task = task_maker(args, [source])(args, resolve_model_spec(args, [source]))
    check_trained_for(source, task)
    return task


def with_recorded_task(args: Settings, source: Source) -> Settings:
    """Fill `args` with a finetuned checkpoint's task flags. More training inherits only the pattern and pooling."""
    if not was_finetuned(source):
        return args
    record = RunRecord.of(source)
    recorded = recorded_flags(record)
    is_same = _kind(args.task or recorded["task"]) == _kind(recorded["task"])
    if _trains(args):
        return inherit(args, recorded, ("pattern_id", "pool_token") if is_same else ())
    if not is_same:
        return inherit(args, recorded, ("cloze_eval", "pool_token"))
    is_asked = not {"select_topk", *SAMPLING_FLAGS}.isdisjoint(record.asked or ())
    if not is_asked and all(recorded[name] == getattr(Settings, name) for name in SAMPLING_FLAGS):
        del recorded["select_topk"]  # do not inherit sampling unless the user asked for it
    names_other_data = args.data_dir or args.train_data or {*args.valid_data, *args.test_data} - STEMS.keys()
    names = TASK_FLAGS + (() if names_other_data else _DATA_FLAGS)
    if record.targets:  # the file that `predict` reads is never the one that --columns described
        names += ("text_key", "label_key") + ("columns",) * (args.program == FINETUNE and not names_other_data)
    return inherit(args, recorded, names)


def _trains(args: Settings) -> bool:
    return args.program == FINETUNE and not args.only_scores


def _kind(task: str) -> str | None:
    """Return a built-in task's name. All task files count as one kind, since a file may be renamed."""
    return task.lower() if is_built_in(task) else None


def task_maker(args: Settings, sources: Sequence[Source]) -> MakeTask:
    """Return the task's constructor. A task inherited from a checkpoint uses the task file saved in it."""
    targets = RunRecord.of(sources[-1]).targets if sources and not _trains(args) else None
    if targets and targets["task"] == str(args.task).lower():
        return partial(TableTask, KINDS[targets["task"]], recorded=targets)
    if "task" not in args.inherited:
        if sources and not args.task and _trains(args):
            raise MastercopyError("--task is missing. Give one, such as classify or chat.")
        if sources and not args.task:
            remedy = "Give the checkpoint of a finetuning run, or --task. A task file or a SuperGLUE task also needs"
            remedy += " --trust-head, or --cloze-eval and --pattern-id"
            raise MastercopyError(f"{sources[-1].location} records no task. {remedy}.")
        return find_task(args.task)
    name = str(args.task)
    if content := RunRecord.of(sources[-1]).task_file:
        return partial(ChoiceTask, partial(TaskFile, Path(name), content=content))
    if not (is_built_in(name) or Path(name).is_file()):
        raise _lost_task_file(sources[-1], args, "is not here")
    return find_task(name)


def _lost_task_file(source: Source, args: Settings, problem: str) -> MastercopyError:
    named = f"{source.location} holds only the path of its task file, {args.task}"
    return MastercopyError(f"{named}, which {problem}. Give the file that it was trained with as --task.")


def check_trained_for(source: Source, task: Task) -> None:
    """Refuse a classifier head that was trained on another task. Warn if the flags differ from the trained task."""
    if isinstance(task, RowTask) and task.num_classes:
        _check_head(source, task)
    if not was_finetuned(source):
        return
    record = RunRecord.of(source)
    data = record.data or {}
    is_same = data["--task"] == task.identity()
    if isinstance(task, RowTask):
        is_same = _description(data["--task"]) == _description(task.identity())
        is_same &= _reads_same_fields(data, task)
    if is_same or not task.trains:
        return
    if task.task_file and not record.task_file and task.args.decided.isdisjoint(TASK_FLAGS):
        raise _lost_task_file(source, task.args, "has changed since")
    ranks.warn(f"{source.location} was trained on another task, pattern or set of fields than the flags ask for.")


def _reads_same_fields(recorded: dict[str, str], task: RowTask) -> bool:
    return all(recorded.get(name, each) == each for name, each in task.dataset.fingerprints().items())


def _description(identity: str) -> list[object]:
    """Parse [pattern, labels, label words] from the identity of a `RowTask`. Other tasks give three Nones."""
    return json.loads(identity)[1:] if identity.startswith("[") else [None] * 3


def _check_head(source: Source, task: RowTask) -> None:
    args, record = task.args, RunRecord.of(source)
    head = f"the head of {source.location}"
    if head_size(source) != task.num_classes:
        problem = f"{source.location} has no trained classifier head with the task's {task.num_classes} output(s)"
        raise MastercopyError(f"{problem}. Add --cloze-eval, or finetune it on the task.")
    if not was_finetuned(source):
        if args.trust_head:
            return
        problem = f"{source.location} does not record what its classifier head was trained on"
        raise MastercopyError(f"{problem}. If that was this task, add --trust-head. Otherwise add --cloze-eval.")
    data = record.data or {}
    old, new = (_description(each)[1] for each in (data["--task"], task.identity()))
    if old != new:
        remedy = "Give the task that it was trained on"
        raise MastercopyError(f"{head} was trained on the labels {old}, and not on {new}. {remedy}.")
    is_same = _kind(record.flags["task"]) == _kind(str(args.task)) and _reads_same_fields(data, task)
    if not (is_same or args.trust_head):
        problem = f"{head} was trained on {record.flags['task']}, whose fields are not those of {args.task}"
        raise MastercopyError(f"{problem}. Finetune it, or add --trust-head if they mean the same.")
    if args.pool_token != record.flags.get("pool_token", args.pool_token):
        raise MastercopyError(f"{head} was trained with --pool-token {record.flags['pool_token']}. Leave the flag out.")

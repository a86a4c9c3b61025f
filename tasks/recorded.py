"""The task that a checkpoint was finetuned on, rebuilt from its record so that no flag or file is needed."""

import json
from collections.abc import Container
from functools import partial
from pathlib import Path

from arguments import Settings
from arguments.parser import with_values
from mastercopy import MastercopyError, ranks
from mastercopy.run_record import RunRecord
from mastercopy.sources.base import Source
from model.exporting import head_size
from model.spec import resolve_model_spec
from tasks.choices.task import ChoiceTask
from tasks.choices.task_file import TaskFile
from tasks.registry import MakeTask, find_task, is_built_in
from tasks.task import Task

# The flags that decide how a task presents a row to the model, and how it reads the answer.
TASK_FLAGS = (
    *("task", "cloze_eval", "pattern_id", "multi_token", "pool_token", "truncation", "wsc_negative", "seq_length"),
    *("src_seq_length", "tgt_seq_length", "attend_padding", "length_penalty", "min_tgt_length", "num_beams"),
    *("no_repeat_ngram_size", "select_topk", "temperature", "top_k", "top_p", "seed"),
)


def was_finetuned(source: Source) -> bool:
    return "--task" in (RunRecord.of(source).data or {})


def recorded_task(source: Source, args: Settings, given: Container[str]) -> Task:
    """Build the checkpoint's task, with whatever the `given` flags change. Every rank must call this."""
    record = RunRecord.of(source)
    if was_finetuned(source):
        recorded = {name: value for name, value in record.flags.items() if name in TASK_FLAGS and name not in given}
        args = with_values(args, recorded)
    make_task = find_task(args.task) if "task" in given else _find_recorded(source, record, args)
    task = make_task(args, resolve_model_spec(args, [source]))
    _check_head(source, task)
    if was_finetuned(source):
        _check_same_task(source, record, task, given)
    elif task.num_classes:
        problem = f"{source.location} does not record what its classifier head was trained on"
        ranks.warn(f"{problem}. Unless that was this task, the results mean nothing: add --cloze-eval.")
    return task


def _find_recorded(source: Source, record: RunRecord, args: Settings) -> MakeTask:
    if not was_finetuned(source) or not args.task:
        remedy = "Give --task, and the --cloze-eval and --pattern-id to use"
        raise MastercopyError(f"{source.location} records no task. {remedy}.")
    if record.task_file:
        return partial(ChoiceTask, partial(TaskFile, Path(args.task), content=record.task_file))
    if not (is_built_in(args.task) or Path(args.task).is_file()):
        raise _lost_task_file(source, args, "is not here")
    return find_task(args.task)


def _lost_task_file(source: Source, args: Settings, problem: str) -> MastercopyError:
    named = f"{source.location} holds only the path of its task file, {args.task}"
    return MastercopyError(f"{named}, which {problem}. Give the file that it was trained with as --task.")


def _check_head(source: Source, task: Task) -> None:
    if task.num_classes and head_size(source) != task.num_classes:
        problem = f"{source.location} has no trained classifier head with the task's {task.num_classes} output(s)"
        raise MastercopyError(f"{problem}. Add --cloze-eval, or finetune it on the task.")


def _check_same_task(source: Source, record: RunRecord, task: Task, given: Container[str]) -> None:
    """Warn if the flags have changed the task. Refuse a task file that has changed unasked, or a head's labels."""
    data = record.data or {}
    before = data["--task"]
    if not isinstance(task, ChoiceTask):
        is_same = before == task.identity()
    else:
        # A task file may have been renamed. The rest is the pattern, the labels and their words.
        old = json.loads(before)[1:] if before.startswith("[") else []
        new = json.loads(task.identity())[1:]
        if task.num_classes and old and old[1] != new[1]:
            problem = f"the head of {source.location} was trained on the labels {old[1]}, and not on {new[1]}"
            raise MastercopyError(f"{problem}. Give the task that it was trained on.")
        if task.num_classes and task.args.pool_token != record.flags.get("pool_token", task.args.pool_token):
            trained = f"--pool-token {record.flags['pool_token']}"
            raise MastercopyError(f"the head of {source.location} was trained with {trained}. Leave the flag out.")
        is_same = old == new and all(data.get(name, each) == each for name, each in task.fingerprints("").items())
    if is_same:
        return
    if task.task_file and not record.task_file and not any(name in given for name in TASK_FLAGS):
        raise _lost_task_file(source, task.args, "has changed since")
    ranks.warn(f"{source.location} was trained on another task, pattern or set of fields than the flags ask for.")

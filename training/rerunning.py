"""Running a command again: which run it continues, what it inherits, and what it may change."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from arguments import FINETUNE, PRETRAIN, Settings, flag_name
from arguments.inheriting import OBJECTIVE_FLAGS, inherit, names_in, recorded_flags
from arguments.parser import with_values
from arguments.settings import FLAGS, Checkpoints, Parallelism, Run, Speed, Training
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.functions import Result
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from tasks.recorded import was_finetuned

_MATRICES = 4  # a fingerprint covers this many of the smallest matrices

_LAYOUT_FLAGS = names_in(Parallelism) | {"gradient_accumulation_steps"}
_LAUNCH_FLAGS = {
    *("experiment_name", "save", "no_save", "resume", "resume_if_same", "overwrite", "load", "finetune"),
    *("exit_interval", "no_load_optim", "no_load_rng", "no_load_lr_scheduler", "no_save_optim", "planned_iters"),
}
_DESTINATION_FLAGS = {"summary_dir", "cache_dir", "report_to"}  # never taken from another run
# These change where and how fast a model is trained, and not which model comes out.
_UPKEEP_FLAGS = names_in(Parallelism, Speed, Checkpoints, Run) - {"seed", "load_pretrained", "load", "finetune"}
_UPKEEP_FLAGS |= {"cache_dir", "eval_batch_size", "eval_interval", "eval_iters", "planned_iters"}
# Two runs are compared by the content of these files, and not by their paths.
_PATH_FLAGS = {"train_data", "data_path", "data_dir", "valid_data", "test_data", "load_pretrained"}
# A finished run refuses new values of these flags, since its old results would pass for theirs.
# Other flags may change, as when the run is made longer or evaluated again.
_FOR_PAST_STEPS = names_in(Training) | OBJECTIVE_FLAGS
_FOR_PAST_STEPS |= {"seed", "loss_func", "label_smoothing", "lora_dropout", "sample_one_document"}
_FOR_PAST_STEPS -= {"train_iters", "epochs", "batch_size", "gradient_accumulation_steps", "planned_iters"}


class AnotherRun(MastercopyError):
    """`--resume-if-same` found another run in the folder. The message names what differs."""


def continue_if_same(run: Callable[[Settings], Result], args: Settings) -> Result:
    """Call `run`. Under `--resume-if-same` or after a restart, try to resume first. Every rank must call this."""
    (restarts,) = ranks.all_sum(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")  # each node counts its own
    if args.resume:
        return run(with_values(args, {"resume_if_same": False}))
    can_resume = args.save and args.epochs != 0 and not args.no_save_optim
    if can_resume and (restarts or (args.resume_if_same and not args.overwrite)):
        try:
            return run(with_values(args, {"resume": True, "resume_if_same": True}))
        except AnotherRun as difference:
            ranks.log(f"Notice: the run in this folder had another {difference}, so it is not continued.")
    return run(with_values(args, {"overwrite": args.overwrite or args.resume_if_same, "resume_if_same": False}))


def weights_fingerprint(sources: Sequence[Source]) -> str:
    """Hash the sources' vectors and smallest matrices. They are quick to read, and any training changes some."""
    digest = xxhash.xxh3_128()
    for source in sources:
        by_size = sorted(source.tensors, key=lambda name: (source.tensors[name].nbytes, name))
        matrices = [name for name in by_size if len(source.tensors[name].shape) > 1]
        for name in sorted(source.tensors.keys() - matrices[_MATRICES:]):
            digest.update(source.read(name).double().numpy().tobytes())
    return digest.hexdigest()


def continued_settings(args: Settings, checkpoint: Source, is_own: bool) -> Settings:
    """Fill the flags that the command leaves open from the checkpoint, except for the layout."""
    record = RunRecord.of(checkpoint)
    if args.program == FINETUNE and not was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is not a finetuning run of ours, and cannot be continued"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    if args.program == PRETRAIN and was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is a finetuning run, which pretraining cannot continue"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    names = FLAGS.keys() - _LAUNCH_FLAGS - _LAYOUT_FLAGS - (set() if is_own else _DESTINATION_FLAGS)
    if {"global_batch_size", "gradient_accumulation_steps"} <= (record.asked or {}).keys():
        names.add("gradient_accumulation_steps")  # the user's choice, which decides the rounding
    return inherit(args, _recorded_settings(record), names)


def _recorded_settings(record: RunRecord) -> dict[str, Any]:
    return recorded_flags(record) | {"global_batch_size": record.global_batch_size}


def report_changes(checkpoint: Source, flags: dict[str, Any], args: Settings, is_finished: bool) -> None:
    """List the flags that the command changes. Refuse any that a finished run could not apply."""
    recorded = _recorded_settings(RunRecord.of(checkpoint))
    listed = (args.decided | _LAYOUT_FLAGS) - _LAUNCH_FLAGS - {"local_rank", "load_pretrained"}
    if "gradient_accumulation_steps" not in args.decided:
        listed -= {"gradient_accumulation_steps"}
    before = {name: list(value) if isinstance(value, tuple) else value for name, value in recorded.items()}
    changed = [name for name in before if name in listed and before[name] != flags[name]]
    changes = "; ".join(f"{flag_name(name)} {before[name]} -> {flags[name]}" for name in changed)
    if is_finished and _FOR_PAST_STEPS.intersection(changed):
        remedy = "Train for longer, or replace --resume by --overwrite"
        raise MastercopyError(f"{checkpoint.location} has no step left for these settings: {changes}. {remedy}.")
    if changes:
        ranks.log(f"Notice: changed since the checkpoint: {changes}.")
    if "global_batch_size" in args.inherited and {"batch_size", "gradient_accumulation_steps"}.intersection(changed):
        ranks.log(f"Notice: a step still has {args.global_batch_size} samples. --global-batch-size changes that.")


def asked_of(args: Settings) -> dict[str, Any]:
    """Return the values that the command decides, as JSON."""
    return {name: value for name, value in args.flag_values().items() if name in args.decided}


def differences(args: Settings, record: RunRecord) -> list[str]:
    """List the flags that affect the trained model and differ from the recorded run's commands."""
    before = record.asked or record.presumed_asked or {}
    now = asked_of(args)
    left_out = before.keys() - now.keys() - {"load"}  # a run may once have gone back to a checkpoint
    dropped = {name: default for name, default in Settings().flag_values().items() if name in left_out}
    ignored = _UPKEEP_FLAGS | _PATH_FLAGS.intersection(now, before)
    if "global_batch_size" in now:
        ignored |= {"batch_size", "gradient_accumulation_steps"}
    return [
        name
        for name, value in (now | dropped).items()
        if name not in ignored and value != before.get(name, record.flags.get(name, value))
    ]

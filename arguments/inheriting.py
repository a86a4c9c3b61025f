"""Completing a command with the settings that a checkpoint records, and comparing the two."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from arguments.checks import check, check_complete
from arguments.parser import with_accumulation, with_tuples
from arguments.settings import (
    FLAGS,
    SAMPLING_FLAGS,
    Checkpoints,
    Infilling,
    Parallelism,
    Run,
    Settings,
    Speed,
    is_read_by,
)
from mastercopy import MastercopyError
from mastercopy.runs.record import RunRecord


def names_in(*groups: Any) -> set[str]:
    """Return the fields of these groups of flags."""
    return {each.name for group in groups for each in fields(group)}


OBJECTIVE_FLAGS = names_in(Infilling)
LAYOUT_FLAGS = names_in(Parallelism) | {"gradient_accumulation_steps"}
LAUNCH_FLAGS = {
    *("experiment_name", "save", "no_save", "resume", "resume_if_same", "overwrite", "load", "finetune"),
    *("exit_interval", "no_load_optim", "no_load_rng", "no_load_lr_scheduler", "no_save_optim", "planned_iters"),
}
DESTINATION_FLAGS = {"summary_dir", "cache_dir", "report_to"}  # never inherited from another run's checkpoint
# These change where and how fast a model is trained, and not which model comes out.
_UPKEEP_FLAGS = names_in(Parallelism, Speed, Checkpoints, Run) - {"seed", "load_pretrained", "load", "finetune"}
_UPKEEP_FLAGS |= {"cache_dir", "eval_batch_size", "eval_interval", "eval_iters", "planned_iters"}
# Two runs are compared by the content of these files, and not by their paths.
_PATH_FLAGS = {"train_data", "data_path", "data_dir", "valid_data", "test_data", "load_pretrained"}

# A recorded value gives way if the command changes one of these flags.
_DISPLACED_BY = {
    "fp16": ("bf16",),
    "bf16": ("fp16",),
    "train_data": ("data_path",),
    "data_path": ("train_data",),
    "eval_valid": ("test_data",),
    "src_seq_length": ("seq_length",),
    "tgt_seq_length": ("seq_length",),
    "compile": ("reference_kernels",),
    "tf32": ("reference_kernels",),
}


def recorded_flags(record: RunRecord) -> dict[str, Any]:
    """Return the values with which a checkpoint's run was made. Another program's checkpoint has none."""
    known = {name: value for name, value in record.flags.items() if name in FLAGS}
    return with_tuples((record.presumed_flags or {}) | known) if known else {}


def inherit(args: Settings, recorded: Mapping[str, Any], names: Collection[str] = FLAGS) -> Settings:
    """Give those of the flags `names` that the command leaves open their `recorded` values."""
    changed = {name for name in args.decided if getattr(args, name) != recorded.get(name, getattr(Settings, name))}
    taken = {
        name: value
        for name, value in recorded.items()
        if name in names and name not in args.decided and is_read_by(args.program, name)
        if changed.isdisjoint(_DISPLACED_BY.get(name, ()))
    }
    if args.zero_stage == 3:
        taken.pop("compile", None)
    if taken.get("select_topk") and args.decided.intersection(SAMPLING_FLAGS):
        del taken["select_topk"]
    return replace(args, **taken, inherited=args.inherited.union(taken))


def with_fitted_schedule(args: Settings, recorded: Mapping[str, Any]) -> Settings:
    """Shrink a schedule that was chosen for a longer run, which might never leave its warm-up. A stored one stays."""
    planned, length = args.planned_iters, args.lr_decay_iters
    if not (planned and length):
        return args
    is_as_stored = (recorded.get("train_iters"), recorded.get("lr_decay_iters")) == (args.train_iters, length)
    if 0 < args.train_iters < planned and not is_as_stored:
        length = math.ceil(length * args.train_iters / planned)
    return replace(args, lr_decay_iters=length, planned_iters=None)


def completed(args: Settings, origin: str) -> Settings:
    """Check the final settings, and work out their accumulation. An error ends with the sentence `origin`."""
    try:
        check(args)
        check_complete(args, has_inherited=True)
        return with_accumulation(args)
    except MastercopyError as error:
        raise MastercopyError(f"{error} {origin}".rstrip()) from error


def asked_of(args: Settings) -> dict[str, Any]:
    """Return the values that the command decides, as JSON."""
    return {name: value for name, value in args.flag_values().items() if name in args.decided}


def differences(args: Settings, record: RunRecord) -> list[str]:
    """List the flags that shape the model, and in which this command differs from the recorded run's commands."""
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

"""Completing a command with the settings that a checkpoint records."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from arguments.checks import check, check_complete
from arguments.parser import with_accumulation, with_tuples
from arguments.settings import FLAGS, SAMPLING_FLAGS, Infilling, Settings, is_read_by
from mastercopy import MastercopyError
from mastercopy.runs.record import RunRecord


def names_in(*groups: Any) -> set[str]:
    return {each.name for group in groups for each in fields(group)}


OBJECTIVE_FLAGS = names_in(Infilling)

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
    """Return the flags of a checkpoint's run. Another program's checkpoint has none."""
    known = {name: value for name, value in record.flags.items() if name in FLAGS}
    return with_tuples((record.presumed_flags or {}) | known) if known else {}


def inherit(args: Settings, recorded: Mapping[str, Any], names: Collection[str] = FLAGS) -> Settings:
    """Take the `recorded` value of each flag in `names` that the command leaves open."""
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
    """Shrink a schedule chosen for a longer run, or this run might never leave its warm-up."""
    planned, length = args.planned_iters, args.lr_decay_iters
    if not (planned and length):
        return args
    is_as_stored = (recorded.get("train_iters"), recorded.get("lr_decay_iters")) == (args.train_iters, length)
    if 0 < args.train_iters < planned and not is_as_stored:  # a continued schedule stays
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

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

# Each key is not inherited from a checkpoint if the command changes a flag listed beside it.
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
    """Return the flags that a checkpoint records. Empty for a checkpoint that mastercopy did not train."""
    known = {name: value for name, value in record.flags.items() if name in FLAGS}
    return with_tuples((record.presumed_flags or {}) | known) if known else {}


def inherit(args: Settings, recorded: Mapping[str, Any], names: Collection[str] = FLAGS) -> Settings:
    """Use the `recorded` value for each flag in `names` that the command does not set."""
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
    """Shorten a learning-rate schedule that was planned for a longer run, so that the warm-up still ends."""
    planned, length = args.planned_iters, args.lr_decay_iters
    if not (planned and length):
        return args
    is_as_stored = (recorded.get("train_iters"), recorded.get("lr_decay_iters")) == (args.train_iters, length)
    if 0 < args.train_iters < planned and not is_as_stored:  # a resumed run keeps its schedule
        length = math.ceil(length * args.train_iters / planned)
    return replace(args, lr_decay_iters=length, planned_iters=None)


def completed(args: Settings, origin: str) -> Settings:
    """Check the final settings, and derive the accumulation steps. `origin` is appended to any error message."""
    try:
        check(args)
        check_complete(args, has_inherited=True)
        return with_accumulation(args)
    except MastercopyError as error:
        raise MastercopyError(f"{error} {origin}".rstrip()) from error

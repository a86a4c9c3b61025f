"""Inheriting settings from the checkpoint that a run continues, and reporting changed flags."""

from typing import Any

from arguments import FINETUNE, PRETRAIN, Settings, flag_name
from arguments.inheriting import OBJECTIVE_FLAGS, inherit, names_in, recorded_flags
from arguments.settings import FLAGS, INTERVAL_FLAGS, Parallelism, Training
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.spec import with_new_models_rate
from tasks.recorded import was_finetuned

_LAYOUT_FLAGS = names_in(Parallelism) | {"gradient_accumulation_steps"}
_LAUNCH_FLAGS = {
    *("experiment_name", "save", "no_save", "resume", "resume_if_same", "overwrite", "load", "finetune"),
    *("exit_interval", "no_load_optim", "no_load_rng", "no_load_lr_scheduler", "no_save_optim", "planned_iters"),
}
_DESTINATION_FLAGS = {"summary_dir", "cache_dir", "report_to"}  # inherited only from the run's own checkpoints
# A finished run refuses changes to these flags: its old results would seem to come from the new values.
# Other flags may change, as when the run is made longer or evaluated again.
FOR_PAST_STEPS = names_in(Training) | OBJECTIVE_FLAGS


def continued_settings(args: Settings, checkpoint: Source, is_own: bool) -> Settings:
    """Fill in unset flags from the checkpoint, except for the launch and parallelism flags."""
    record = RunRecord.of(checkpoint)
    if args.program == FINETUNE and not was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is not a finetuning run of ours, and cannot be continued"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    if args.program == PRETRAIN and was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is a finetuning run, which pretraining cannot continue"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    names = FLAGS.keys() - _LAUNCH_FLAGS - _LAYOUT_FLAGS - (set() if is_own else _DESTINATION_FLAGS)
    if {"global_batch_size", "gradient_accumulation_steps"} <= (record.asked or {}).keys():
        names.add("gradient_accumulation_steps")  # the user chose this value, and it affects rounding
    if args.program == FINETUNE:  # an interval that nobody gave does not count beside --epochs
        unasked = INTERVAL_FLAGS - (record.asked or {}).keys()
        names -= {name for name in unasked if record.flags.get(name) == getattr(Settings, name)}
        names -= set() if record.flags.get("epochs") is None else {"train_iters"}  # that was worked out
    is_new_model = args.program == PRETRAIN and record.progress and not record.started_from
    has_other_optimizer = "optimizer" in args.decided and args.optimizer != record.flags.get("optimizer")
    if is_new_model and has_other_optimizer and "lr" not in (record.asked or record.presumed_asked or {}):
        return with_new_models_rate(inherit(args, _recorded_settings(record), names - {"lr"}))  # each has its own
    return inherit(args, _recorded_settings(record), names)


def _recorded_settings(record: RunRecord) -> dict[str, Any]:
    return recorded_flags(record) | {"global_batch_size": record.global_batch_size}


def report_changes(checkpoint: Source, flags: dict[str, Any], args: Settings, is_finished: bool) -> None:
    """Log the flags that differ from the checkpoint's. Raise if a finished run's training flags differ."""
    recorded = _recorded_settings(RunRecord.of(checkpoint))
    listed = (args.decided | _LAYOUT_FLAGS) - _LAUNCH_FLAGS - {"local_rank", "load_pretrained"}
    if "gradient_accumulation_steps" not in args.decided:
        listed -= {"gradient_accumulation_steps"}
    before = {name: list(value) if isinstance(value, tuple) else value for name, value in recorded.items()}
    changed = [name for name in before if name in listed and before[name] != flags[name]]
    changes = "; ".join(f"{flag_name(name)} {before[name]} -> {flags[name]}" for name in changed)
    if is_finished and FOR_PAST_STEPS.intersection(changed):
        remedy = "Train for longer, or replace --resume by --overwrite"
        raise MastercopyError(f"{checkpoint.location} has no step left for these settings: {changes}. {remedy}.")
    if changes:
        ranks.log(f"Notice: changed since the checkpoint: {changes}.")
    if "global_batch_size" in args.inherited and {"batch_size", "gradient_accumulation_steps"}.intersection(changed):
        ranks.log(f"Notice: a step still has {args.global_batch_size} samples. --global-batch-size changes that.")

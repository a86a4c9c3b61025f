"""What a run takes from the checkpoint that it starts from, and what may differ from that checkpoint."""

from typing import Any

from arguments import FINETUNE, PRETRAIN, Settings, flag_name
from arguments.inheriting import (
    DESTINATION_FLAGS,
    LAUNCH_FLAGS,
    LAYOUT_FLAGS,
    OBJECTIVE_FLAGS,
    inherit,
    names_in,
    recorded_flags,
)
from arguments.settings import FLAGS, Training
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from tasks.recorded import was_finetuned, with_recorded_task

# A finished run refuses new values of these flags. Others may change, as when it is made longer or evaluated again.
_FOR_PAST_STEPS = names_in(Training) | OBJECTIVE_FLAGS
_FOR_PAST_STEPS |= {"seed", "loss_func", "label_smoothing", "lora_dropout", "sample_one_document"}
_FOR_PAST_STEPS -= {"train_iters", "epochs", "batch_size", "gradient_accumulation_steps", "planned_iters"}


def continued_settings(args: Settings, checkpoint: Source, is_own: bool) -> Settings:
    """Take every setting that the command leaves open from the run that it continues, but for the layout."""
    record = RunRecord.of(checkpoint)
    if args.program == FINETUNE and not was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is not a finetuning run of ours, and cannot be continued"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    if args.program == PRETRAIN and was_finetuned(checkpoint):
        problem = f"{checkpoint.location} is a finetuning run, which pretraining cannot continue"
        raise MastercopyError(f"{problem}. Give it to --load-pretrained.")
    names = FLAGS.keys() - LAUNCH_FLAGS - LAYOUT_FLAGS - (set() if is_own else DESTINATION_FLAGS)
    if {"global_batch_size", "gradient_accumulation_steps"} <= (record.asked or {}).keys():
        names.add("gradient_accumulation_steps")  # the user chose it, and it decides the rounding
    return inherit(args, _recorded_settings(record), names)


def settings_from_weights(args: Settings, source: Source) -> Settings:
    """Give a new run the objective or the task that its starting model was trained on."""
    if args.program == FINETUNE:
        return with_recorded_task(args, source)
    recorded = recorded_flags(RunRecord.of(source))
    return inherit(args, recorded, OBJECTIVE_FLAGS) if recorded.get("block_lm") else args


def _recorded_settings(record: RunRecord) -> dict[str, Any]:
    return recorded_flags(record) | {"global_batch_size": record.global_batch_size}


def report_changes(checkpoint: Source, flags: dict[str, Any], args: Settings, is_finished: bool) -> None:
    """List the flags that the command changes. A finished run would pass off its results as theirs, so it refuses."""
    recorded = _recorded_settings(RunRecord.of(checkpoint))
    listed = (args.decided | LAYOUT_FLAGS) - LAUNCH_FLAGS - {"local_rank", "load_pretrained"}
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

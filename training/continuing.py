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
from engines import random_state
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from tasks.recorded import was_finetuned, with_recorded_task

# A finished run may be given other values of the rest, as when it is made longer or evaluated again.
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
        names.add("gradient_accumulation_steps")  # it does not follow from the others, and decides the rounding
    return inherit(args, _recorded_settings(checkpoint), names)


def settings_from_weights(args: Settings, source: Source) -> Settings:
    """Take from a model that a new run starts with what it was trained to read: its objective, or its task."""
    if args.program == FINETUNE:
        return with_recorded_task(args, source)
    recorded = recorded_flags(RunRecord.of(source))
    return inherit(args, recorded, OBJECTIVE_FLAGS) if recorded.get("block_lm") else args


def _recorded_settings(checkpoint: Source) -> dict[str, Any]:
    return recorded_flags(RunRecord.of(checkpoint)) | {"global_batch_size": saved_global_batch_size(checkpoint)}


def saved_global_batch_size(source: Source) -> int | None:
    """Return the checkpoint's global batch. For the first release's, it follows from the flags and the layout."""
    record = RunRecord.of(source)
    if size := record.global_batch_size or record.flags.get("global_batch_size"):
        return int(size)
    saved_rng = source.attachment(random_state.FILE_NAME) if record.flags else None
    if not saved_rng:
        return None
    per_rank = record.flags["batch_size"] * record.flags["gradient_accumulation_steps"]
    return int(per_rank * random_state.saved_data_parallel_size(saved_rng))


def report_changes(checkpoint: Source, flags: dict[str, Any], args: Settings, is_finished: bool) -> None:
    """List the flags that the command changes. A finished run would pass off its results as theirs, so it refuses."""
    recorded = _recorded_settings(checkpoint)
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

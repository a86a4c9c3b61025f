"""What has changed since a continued run's checkpoint was saved: its data, its flags or its global batch."""

from typing import Any

from arguments import FINETUNE, Settings
from arguments.settings import flag_name
from engines import random_state
from engines.microbatch import global_batch_size
from engines.schedule import AnnealingLR
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.run_record import Progress, RunRecord
from mastercopy.sources.base import Source
from training.job import Job

_NOT_WORTH_LISTING = {"local_rank", "resume", "overwrite", "load", "load_pretrained", "exit_interval", "finetune"}


def check_data(record: RunRecord, location: str, job: Job, refuse: bool) -> None:
    """Warn if the job's data is not what the checkpoint was trained on, or `refuse` to go on."""
    recorded = record.data or {}
    if record.run is None:  # the first release took fewer fingerprints
        recorded = job.data | recorded
    if changed := ", ".join(name for name, fingerprint in job.data.items() if recorded.get(name) != fingerprint):
        problem = f"{changed.replace('--task', '--task (or its pattern)')} changed since {location} was saved."
        if refuse:
            raise MastercopyError(f"{problem} Restore that, or start a new run under another --experiment-name.")
        ranks.warn(problem)


def report_flags(record: RunRecord, flags: dict[str, Any], args: Settings) -> None:
    """List the flags whose values differ from the checkpoint's, but not those that follow from others."""
    is_derived = {"train_iters": args.program == FINETUNE, "gradient_accumulation_steps": args.global_batch_size}
    listed = {name for name in flags.keys() - _NOT_WORTH_LISTING if not is_derived.get(name)}
    before = {name: value for name, value in record.flags.items() if name in listed and value != flags[name]}
    if changes := "; ".join(f"{flag_name(name)} {value} -> {flags[name]}" for name, value in before.items()):
        ranks.log(f"Notice: changed since the checkpoint: {changes}.")


def follow_global_batch(args: Settings, source: Source, job: Job, progress: Progress, schedule: AnnealingLR) -> None:
    """Warn if the global batch is not the checkpoint's, and stretch the rest of the schedule over the steps left."""
    before = _saved_global_batch_size(source)
    now = global_batch_size(args)
    if before in (None, now):
        return
    change = f"the global batch changes from {before} to {now} samples."
    record = RunRecord.of(source)
    if record.schedule and not args.no_load_lr_scheduler:
        fraction, steps_left = _place_in_schedule(args, record, job, progress, before / now)
        if fraction < 1 and steps_left > 0:
            schedule.resume_at(fraction, min(args.warmup, 0.5), steps_left)
            change += " The rate goes on from where it was, and its schedule is spread over the steps that are left."
    ranks.warn(f"{change} To keep the batch, give --global-batch-size {before}.")


def _place_in_schedule(
    args: Settings, record: RunRecord, job: Job, progress: Progress, ratio: float
) -> tuple[float, float]:
    """Return the fraction of the saved schedule that is done, and the steps left. `ratio` is old batch / new."""
    saved = record.schedule or {}
    old_length = max(1, record.flags["lr_decay_iters"] or record.flags["train_iters"]) + saved.get("added_iters", 0)
    by_steps = saved["num_iters"] / old_length
    by_samples = job.fraction_done(progress)
    if not args.lr_decay_iters:
        return by_steps if by_samples is None else by_samples, job.steps_left(progress)
    if by_samples is None or args.lr_decay_iters != record.flags["lr_decay_iters"]:
        return by_steps, args.lr_decay_iters - progress.iteration
    return by_steps, (old_length - saved["num_iters"]) * ratio  # the run's length is in samples, so the schedule's is


def _saved_global_batch_size(source: Source) -> int | None:
    """Return the checkpoint's global batch. For the first release's, it follows from the flags and the layout."""
    record = RunRecord.of(source)
    if record.global_batch_size:
        return record.global_batch_size
    saved_rng = source.attachment(random_state.FILE_NAME) if record.progress else None
    if not saved_rng:
        return None
    per_rank = record.flags["batch_size"] * record.flags["gradient_accumulation_steps"]
    return per_rank * random_state.saved_data_parallel_size(saved_rng)

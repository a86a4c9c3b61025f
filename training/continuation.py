"""Whether a checkpoint's run is the one being started, and where it stood."""

from collections.abc import Mapping
from typing import Any

from arguments import FINETUNE, Settings
from arguments.settings import flag_name
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.sources.base import Source
from training import random_state
from training.job import Job, Progress, global_batch_size
from training.origin import Origin
from training.schedule import AnnealingLR

_NOT_WORTH_LISTING = {"local_rank", "resume", "overwrite", "load", "load_pretrained", "exit_interval", "finetune"}


def continued_progress(args: Settings, origin: Origin, job: Job) -> Progress:
    if not (origin.loaded and origin.continues):
        return Progress()
    record, location = origin.loaded.record, origin.loaded.location
    if args.program == FINETUNE and "--task" not in record.get("data", {}):
        raise MastercopyError(
            f"{location} is not a finetuning run of ours, and cannot be continued. Give it to --load-pretrained."
        )
    if "progress" not in record:  # a 2021 checkpoint or a script's, which counted only iterations
        iteration = record.get("iteration", 0)
        return Progress(iteration, iteration * global_batch_size(args))
    # The first release fingerprinted less.
    recorded = record["data"] if "run" in record else job.data | record["data"]
    if other_data := [name for name, fingerprint in job.data.items() if recorded.get(name) != fingerprint]:
        changed = (
            f"{', '.join(other_data).replace('--task', '--task (or its pattern)')} changed since {location} was saved"
        )
        if origin.resumed or args.program == FINETUNE:
            raise MastercopyError(f"{changed}. Restore that, or start a new run under another --experiment-name.")
        ranks.warn(f"{changed}.")
    now = args.flag_values()
    derived = {"train_iters": args.program == FINETUNE, "gradient_accumulation_steps": args.global_batch_size}
    listed = {name for name in now.keys() - _NOT_WORTH_LISTING if not derived.get(name)}
    before = {name: value for name, value in record["flags"].items() if name in listed}
    if changes := [f"{flag_name(name)} {value} -> {now[name]}" for name, value in before.items() if value != now[name]]:
        ranks.log(f"Notice: changed since the checkpoint: {'; '.join(changes)}.")
    if origin.resumed and args.load_pretrained not in (None, record["flags"].get("load_pretrained")):
        ranks.warn(
            f"--load-pretrained {args.load_pretrained} is unused: --resume continues a run that began otherwise."
        )
    if origin.resumed and args.load:
        ranks.log(f"Notice: --load {args.load} is unused: --resume continues this run's latest checkpoint.")
    return Progress(**record["progress"])


def updates_made(origin: Origin) -> int:
    """How many updates had changed the weights. Where that is not recorded, the schedule's count stands in."""
    record = origin.loaded.record if origin.loaded and origin.continues else {}
    return record.get("updates", record.get("schedule", {}).get("num_iters", 0))


def follow_the_global_batch(
    args: Settings, source: Source, job: Job, progress: Progress, schedule: AnnealingLR
) -> None:
    """If the global batch is not the checkpoint's, say so, and keep the schedule's place."""
    before, now = _saved_global_batch_size(source), global_batch_size(args)
    if before in (None, now):
        return
    change = f"the global batch changes from {before} to {now} samples."
    if place := _place_in_schedule(args, source.record, job, progress, before / now):
        schedule.resume_at(place[0], min(args.warmup, 0.5), place[1])
        change += " The rate goes on from where it was, and its schedule is spread over the steps that are left."
    ranks.warn(f"{change} To keep the batch, give --global-batch-size {before}.")


def _place_in_schedule(
    args: Settings, record: Mapping[str, Any], job: Job, progress: Progress, steps_for_an_old_one: float
) -> tuple[float, float] | None:
    """The share of the saved schedule that has passed, and the steps for the rest. None if it has no rest."""
    saved, flags = record.get("schedule"), record["flags"]
    if not saved or args.no_load_lr_scheduler:
        return None
    old_length = max(1, flags["lr_decay_iters"] or flags["train_iters"]) + saved.get("added_iters", 0)
    share, share_of_samples = saved["num_iters"] / old_length, job.share_done(progress)
    left: float
    if not args.lr_decay_iters:
        share, left = share if share_of_samples is None else share_of_samples, job.steps_left(progress)
    elif share_of_samples is None or args.lr_decay_iters != flags["lr_decay_iters"]:
        left = args.lr_decay_iters - progress.iteration
    else:  # the run's length is in samples, so the schedule's stays so too
        left = (old_length - saved["num_iters"]) * steps_for_an_old_one
    return (share, left) if share < 1 and left > 0 else None


def _saved_global_batch_size(source: Source) -> int | None:
    record = source.record
    if "global_batch_size" in record:
        return record["global_batch_size"]
    saved_rng = source.attachment(random_state.FILE_NAME) if "progress" in record else None
    if not saved_rng:
        return None
    per_rank = record["flags"]["batch_size"] * record["flags"]["gradient_accumulation_steps"]
    return per_rank * random_state.saved_data_parallel_size(saved_rng)

"""Whether a checkpoint's run is the one being started, and where it stood."""

from arguments import FINETUNE, Settings
from arguments.settings import spelling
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
    before = {name: value for name, value in record["flags"].items() if name in now and name not in _NOT_WORTH_LISTING}
    if changes := [f"{spelling(name)} {value} -> {now[name]}" for name, value in before.items() if value != now[name]]:
        ranks.say(f"Notice: changed since the checkpoint: {'; '.join(changes)}.")
    if origin.resumed and args.load_pretrained not in (None, record["flags"].get("load_pretrained")):
        ranks.warn(
            f"--load-pretrained {args.load_pretrained} is unused: --resume continues a run that began otherwise."
        )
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
    ranks.warn(
        f"the global batch changes from {before} to {now} samples. The rate goes on from where it was, and its "
        f"schedule is spread over the steps that are left. To keep the batch, give --global-batch-size {before}."
    )
    saved, flags = source.record.get("schedule"), source.record["flags"]
    if not saved or args.no_load_lr_scheduler:
        return
    old_length = max(1, flags["lr_decay_iters"] or flags["train_iters"]) + saved.get("added_iters", 0)
    share = None if args.lr_decay_iters else job.share_done(progress)
    if share is None:
        share = saved["num_iters"] / old_length
    left = args.lr_decay_iters - progress.iteration if args.lr_decay_iters else job.steps_left(progress)
    if share < 1 and left > 0:
        schedule.resume_at(share, min(args.warmup, 0.5), left)


def _saved_global_batch_size(source: Source) -> int | None:
    record = source.record
    if "global_batch_size" in record:
        return record["global_batch_size"]
    saved_rng = source.attachment(random_state.FILE_NAME) if "progress" in record else None
    if not saved_rng:
        return None
    per_rank = record["flags"]["batch_size"] * record["flags"]["gradient_accumulation_steps"]
    return per_rank * random_state.saved_data_parallel_size(saved_rng)

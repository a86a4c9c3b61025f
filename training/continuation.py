"""Whether a checkpoint's run is the one being started, and where it stood."""

from arguments import FINETUNE, Settings
from arguments.settings import spelling
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from training.job import Job, Progress, global_batch_size
from training.origin import Origin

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
    if other_data := [name for name, fingerprint in job.data.items() if record["data"].get(name) != fingerprint]:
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

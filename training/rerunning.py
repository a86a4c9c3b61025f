"""Resuming when a script or torchrun repeats a command, but only if the saved run is the same run."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from arguments import Settings
from arguments.inheriting import names_in
from arguments.parser import with_values
from arguments.settings import Checkpoints, Parallelism, Run, Speed
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.functions import Result
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from training.continuing import FOR_PAST_STEPS

_MATRICES = 4  # a fingerprint covers this many of the smallest matrices

# These flags affect only where and how fast a model trains, not the resulting model.
UPKEEP_FLAGS = names_in(Parallelism, Speed, Checkpoints, Run) - {"seed", "load_pretrained", "load", "finetune"}
UPKEEP_FLAGS |= {"cache_dir", "eval_batch_size", "eval_interval", "eval_iters", "planned_iters"}
# For these flags, runs are compared by the files' content and not by their paths.
_PATH_FLAGS = {"train_data", "data_path", "data_dir", "valid_data", "test_data", "load_pretrained"}
FOR_PAST_STEPS |= {"seed", "loss_func", "label_smoothing", "lora_dropout", "sample_one_document"}
FOR_PAST_STEPS -= {"train_iters", "epochs", "batch_size", "gradient_accumulation_steps", "planned_iters"}


class AnotherRun(MastercopyError):
    """`--resume-if-same` found another run in the folder. The message names what differs."""


def continue_if_same(run: Callable[[Settings], Result], args: Settings) -> Result:
    """Call `run`. Under `--resume-if-same` or after a restart, try to resume first. Every rank must call this."""
    (restarts,) = ranks.all_sum(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")  # each node counts its own
    if args.resume:
        return run(with_values(args, {"resume_if_same": False}))
    can_resume = args.save and args.epochs != 0 and not args.no_save_optim
    if can_resume and (restarts or (args.resume_if_same and not args.overwrite)):
        try:
            return run(with_values(args, {"resume": True, "resume_if_same": True}))
        except AnotherRun as difference:
            ranks.log(f"Notice: the run in this folder had another {difference}, so it is not continued.")
    return run(with_values(args, {"overwrite": args.overwrite or args.resume_if_same, "resume_if_same": False}))


def weights_fingerprint(sources: Sequence[Source]) -> str:
    """Hash the 1-D tensors and smallest matrices: they are quick to read, and any training changes some."""
    digest = xxhash.xxh3_128()
    for source in sources:
        by_size = sorted(source.tensors, key=lambda name: (source.tensors[name].nbytes, name))
        matrices = [name for name in by_size if len(source.tensors[name].shape) > 1]
        for name in sorted(source.tensors.keys() - matrices[_MATRICES:]):
            digest.update(source.read(name).double().numpy().tobytes())
    return digest.hexdigest()


def asked_of(args: Settings) -> dict[str, Any]:
    """Return the values of the flags that the command set, in JSON-compatible types."""
    return {name: value for name, value in args.flag_values().items() if name in args.decided}


def differences(args: Settings, record: RunRecord) -> list[str]:
    """List the flags that affect the trained model and differ from the recorded run's commands."""
    before = record.asked or record.presumed_asked or {}
    now = asked_of(args)
    left_out = before.keys() - now.keys() - {"load"}  # an earlier command may have used --load to roll back
    dropped = {name: default for name, default in Settings().flag_values().items() if name in left_out}
    ignored = UPKEEP_FLAGS | _PATH_FLAGS.intersection(now, before)
    if "global_batch_size" in now:
        ignored |= {"batch_size", "gradient_accumulation_steps"}
    return [
        name
        for name, value in (now | dropped).items()
        if name not in ignored and value != before.get(name, record.flags.get(name, value))
    ]

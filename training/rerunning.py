"""A command that is run again, by a script or by torchrun: it continues its own run, and no other."""

import os
from collections.abc import Callable, Sequence

import xxhash

from arguments import Settings
from arguments.parser import with_values
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.functions import Result
from mastercopy.runtime import ranks

_MATRICES = 4  # a fingerprint covers this many of the smallest matrices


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
    """Hash the sources' vectors and smallest matrices. They are quick to read, and any training changes some."""
    digest = xxhash.xxh3_128()
    for source in sources:
        by_size = sorted(source.tensors, key=lambda name: (source.tensors[name].nbytes, name))
        matrices = [name for name in by_size if len(source.tensors[name].shape) > 1]
        for name in sorted(source.tensors.keys() - matrices[_MATRICES:]):
            digest.update(source.read(name).double().numpy().tobytes())
    return digest.hexdigest()

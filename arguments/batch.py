"""Dividing `--global-batch-size` over the ranks and their passes."""

import math
from dataclasses import replace

from arguments.settings import Settings
from mastercopy import ranks
from mastercopy.errors import MastercopyError


def with_accumulation(args: Settings, is_given: bool) -> Settings:
    """Set the fewest passes in which no rank exceeds `--batch-size`, unless their number `is_given`."""
    total = args.global_batch_size
    if total is None:
        return args
    copies = max(1, ranks.launched_size() // args.model_parallel_size)
    per_rank = math.ceil(total / copies)
    passes = args.gradient_accumulation_steps if is_given else math.ceil(per_rank / args.batch_size)
    if passes * args.batch_size < per_rank:
        raise MastercopyError(
            f"--global-batch-size {total} does not fit {copies} data-parallel rank(s) with --batch-size "
            f"{args.batch_size} and --gradient-accumulation-steps {passes}. Leave the accumulation out."
        )
    if args.program:  # our programs deal out a batch that does not divide
        return replace(args, gradient_accumulation_steps=passes)
    # A user's script reads `batch_size`, and takes that many samples in every pass.
    while per_rank % passes and not is_given:
        passes += 1
    if total % (copies * passes):
        raise MastercopyError(
            f"--global-batch-size {total} does not divide over {copies} data-parallel rank(s) "
            f"with {passes} pass(es) each. Choose a multiple of {copies * passes}."
        )
    return replace(args, gradient_accumulation_steps=passes, batch_size=per_rank // passes)

"""Dividing `--global-batch-size` over the ranks and their microbatches."""

import math
from dataclasses import replace

from arguments.settings import Settings
from mastercopy import ranks
from mastercopy.errors import MastercopyError


def with_accumulation(args: Settings) -> Settings:
    """Fill in the accumulation, unless it was given: the fewest microbatches that respect `--batch-size`."""
    total = args.global_batch_size
    if total is None:
        return args
    is_given = "gradient_accumulation_steps" in args.explicit or args.gradient_accumulation_steps > 1
    data_parallel_size = max(1, ranks.launched_size() // args.model_parallel_size)
    per_rank = math.ceil(total / data_parallel_size)
    steps = args.gradient_accumulation_steps if is_given else math.ceil(per_rank / args.batch_size)
    if steps * args.batch_size < per_rank:
        raise MastercopyError(
            f"--global-batch-size {total} does not fit {data_parallel_size} data-parallel rank(s) with --batch-size "
            f"{args.batch_size} and --gradient-accumulation-steps {steps}. Leave the accumulation out."
        )
    if args.program:  # our programs can split a batch unevenly
        return replace(args, gradient_accumulation_steps=steps)
    # A user's script reads `batch_size`, and takes that many samples in every microbatch.
    while per_rank % steps and not is_given:
        steps += 1
    if total % (data_parallel_size * steps):
        raise MastercopyError(
            f"--global-batch-size {total} does not divide over {data_parallel_size} data-parallel rank(s) "
            f"with {steps} microbatch(es) each. Choose a multiple of {data_parallel_size * steps}."
        )
    return replace(args, gradient_accumulation_steps=steps, batch_size=per_rank // steps)

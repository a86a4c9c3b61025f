"""Training whose bits do not depend on the number of data-parallel ranks, for `--deterministic`.

Floating-point sums depend on their order, and so on which rank runs which microbatch. Integer sums do not.

1. `Division` (`engines/microbatch.py`) cuts a step into the same microbatches on any number of ranks.
2. `ExactEngine` seeds each microbatch's dropout by its place in the step.
3. `ddp.py` or `fsdp.py` turns each microbatch's gradient into 64-bit integers, and sums those over the ranks.
4. `ExactEngine` checks that the sums fitted their range, and otherwise runs the step again with another unit.
5. The norm and the digest come from integer sums too (`integers.py`). The optimizer then gets fp32 gradients.
"""

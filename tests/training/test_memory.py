"""The peak memory of a run on a CPU does not grow with its steps, although packed batches keep changing shape.

Only a processor with bf16 units gives training's products to oneDNN, whose caches keep a kernel for each shape.
"""

import pytest

from tests.support.launch import started
from tests.support.programs import logged, pretrain_flags, run_program


def peaks(steps, flags):
    """Pretrain a tiny GLM, and return the peak resident memory in MiB at each logged step."""
    flags = pretrain_flags(f"--train-iters {steps} --batch-size 8 --lr 1e-3 {flags}")
    with started(run_program, 1, "pretrain", flags) as job:
        job.finish(timeout=1800).succeeded()
    mebibytes = [size / 2**20 for size in logged("glm", "peak_memory_bytes")]
    return dict(zip(logged("glm", "iteration"), mebibytes, strict=True))


def test_new_shapes_take_no_more_memory():
    peak = peaks(60, "--bf16")
    assert peak[60] - peak[10] < 40


@pytest.mark.long
@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_peak_memory_is_flat_over_ten_thousand_steps(precision):
    peak = peaks(10_000, f"{precision} --log-interval 100")
    print(f"\n{precision}: " + ", ".join(f"{peak[step]:.0f} MiB at step {step:,}" for step in (100, 1600, 10_000)))
    assert peak[10_000] - peak[100] < 20

"""Ways of going faster that must not change a run's result."""

import shutil

import pytest

from engines.microbatch import balanced_local_shards
from tests.support.launch import on_ranks
from tests.support.programs import NO_DROPOUT, assert_same_files, logged, pretrain

SIZES = [90, 80, 70, 9, 8, 7, 6, 5, 4, 3, 2]

needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")


def _shares():
    return [balanced_local_shards(range(count), SIZES.__getitem__, 2) for count in (11, 3)]


def test_balanced_shares_hold_each_sample_once_and_spread_the_long_ones():
    for count, by_rank in zip((11, 3), zip(*on_ranks(_shares, 2), strict=True), strict=True):
        shares = [share for passes in by_rank for share in passes]
        assert sorted(sample for share in shares for sample in share) == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) == 1
        assert max(sum(SIZES[sample] for sample in share) for share in shares) <= 100


@needs_a_compiler
def test_compiled_layers_follow_plain_ones():
    for name, flag in (("plain", ""), ("compiled", "--compile")):
        pretrain(f"--train-iters 4 {NO_DROPOUT} --eval-iters 0 --experiment-name {name} {flag}").succeeded()
    for field in ("loss", "grad_norm"):
        assert logged("compiled", field) == pytest.approx(logged("plain", field), rel=1e-4)


@needs_a_compiler
@pytest.mark.long
@pytest.mark.parametrize("layout", ["--fp16 --checkpoint-activations", "--bf16 --zero-stage 2"])
def test_a_compiled_run_resumes_bit_exactly(layout):
    flags = f"--train-iters 4 --compile --resume {layout}"
    pretrain(f"{flags} --experiment-name whole", 2).succeeded()
    for _ in range(2):
        pretrain(f"{flags} --exit-interval 2", 2).succeeded()
    assert_same_files("ck/whole/4", "ck/glm/4")

"""Ways of going faster that must not change a run's result."""

import shutil

import pytest

import mpu
from engines.microbatch import Division
from mastercopy import MastercopyError
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_files, logged, manifest, pretrain
from training.pretraining import Pretraining

SIZES = [90, 80, 70, 9, 8, 7, 6, 5, 4, 3, 2]

needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")


def _shares():
    return [Division.for_each_rank(2).balanced_local_shards(range(count), SIZES.__getitem__) for count in (11, 3)]


def test_balanced_shares_hold_each_sample_once_and_spread_the_long_ones():
    for count, by_rank in zip((11, 3), zip(*on_ranks(_shares, 2), strict=True), strict=True):
        shares = [share for passes in by_rank for share in passes]
        assert sorted(sample for share in shares for sample in share) == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) == 1
        assert max(sum(SIZES[sample] for sample in share) for share in shares) <= 100


def test_a_ranks_work_on_its_share_does_not_grow_with_the_ranks(monkeypatch):
    def share(rank, ranks):
        monkeypatch.setattr(mpu, "get_data_parallel_rank", lambda: rank)
        monkeypatch.setattr(mpu, "get_data_parallel_world_size", lambda: ranks)
        looked_at = set()
        shards = Division.for_each_rank(2).balanced_local_shards(
            range(5 * ranks), lambda n: looked_at.add(n) or n * 7 % 11
        )
        return [sample for shard in shards for sample in shard], len(looked_at)

    assert sorted(sample for rank in range(21) for sample in share(rank, 21)[0]) == list(range(5 * 21))
    assert share(3, 8)[1] == share(3, 4096)[1] == 40


def _bad_third_batch():
    next_batch = Pretraining.next_batch

    def failing(job, progress):
        if progress.iteration == 2:
            raise MastercopyError("the third batch is bad.")
        return next_batch(job, progress)

    Pretraining.next_batch = failing


def test_a_bad_batch_that_is_built_ahead_does_not_cost_the_step_before_it():
    pretrain("--train-iters 4 --save-interval 2", 1, _bad_third_batch).refused("the third batch is bad")
    assert manifest("ck/glm/2")["record"]["iteration"] == 2


def _compiled_functions():
    from torch._dynamo import convert_frame

    names, compile_frame = [], convert_frame._compile
    convert_frame._compile = lambda code, *args, **more: (
        names.append(code.co_name) or compile_frame(code, *args, **more)
    )
    return names


@needs_a_compiler
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_compiled_layers_and_loss_follow_plain_ones(ranks, monkeypatch):
    """With dropout: a CPU draws the same masks in both."""
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or a new interpreter tries out each instruction set
    flags = f"--train-iters 4 --eval-iters 0 --model-parallel-size {ranks}"
    pretrain(f"{flags} --experiment-name plain", ranks).succeeded()
    compiled = pretrain(f"{flags} --experiment-name compiled --compile", ranks, _compiled_functions).succeeded()
    assert {"forward", "_fused_statistics", "_fused_gradient"} <= set(compiled.values[0])
    for field in ("loss", "grad_norm"):
        assert logged("compiled", field) == pytest.approx(logged("plain", field), rel=1e-4)


@needs_a_compiler
@pytest.mark.long
@pytest.mark.parametrize(
    "layout", ["--fp16 --checkpoint-activations", "--bf16 --zero-stage 2", "--fp16 --model-parallel-size 2"]
)
def test_a_compiled_run_resumes_bit_exactly(layout):
    flags = f"--train-iters 4 --compile --resume {layout}"
    pretrain(f"{flags} --experiment-name whole", 2).succeeded()
    for _ in range(2):
        pretrain(f"{flags} --exit-interval 2", 2).succeeded()
    assert_same_files("ck/whole/4", "ck/glm/4")

"""`mastercopy selftest` passes where all is well, and names each fault that is planted."""

import fcntl
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import commands
from commands.selftest import kernels, rank, training
from engines import random_state
from mastercopy.checkpoint.relay import Relay
from mastercopy.runtime import ranks
from ops import dispatch, widened
from tests.gpu.support import RANKS, needs, on_standin
from tests.support.launch import HAS_REAL_GPU, HIDDEN_GPUS, launch, on_gpus


@pytest.mark.gpu
@pytest.mark.long
def test_on_gpus_it_passes_and_leaves_nothing_behind():
    arguments = ["-m", "mastercopy", "selftest", "--json", "--save", "new/place"]
    before = set(Path().iterdir())
    if HAS_REAL_GPU:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    else:
        done = on_standin(*arguments, STANDIN_ATOMICS="1", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    rows = {row["name"]: row for row in result["checks"]}
    assert result["passed"]
    assert rows["data parallel, fp16"]["tokens_per_second"] > 0
    assert rows["write, replace and read back"]["status"] == "passed"
    assert ("ZeRO-3 with offload, fp16" in rows) == bool(find_spec("deepspeed"))
    assert all(row["detail"] for row in rows.values() if row["status"] == "skipped")
    assert set(Path().iterdir()) == before


def _selftest(names, plant, *flags):
    """Only the checks whose names hold one of `names`."""
    checks = rank._checks
    rank._checks = lambda workspace: (c for c in checks(workspace) if any(name in c.name for name in names))
    plant()
    commands.main(["selftest", *flags])


def failures(names, plant, *flags, count=2):
    outcome = launch(_selftest, count, [*names, "all ranks share"], plant, "--json", *flags)
    assert outcome.statuses == [1] * count, outcome.output
    (line,) = [line for line in outcome.output.splitlines() if line.startswith("{")]
    result = json.loads(line)
    assert result["passed"] is False
    return {row["name"]: row["detail"] for row in result["checks"] if row["status"] == "failed"}


def _nothing():
    pass


@pytest.mark.gpu
def test_it_finds_the_same_bits_on_all_ranks_as_on_each_alone():
    with on_gpus():
        outcome = launch(
            _selftest, RANKS, ["all ranks share", "Adam on", "--deterministic, fp16"], _nothing
        ).succeeded()
    assert outcome.output.count("the same bits on 2 ranks as on each alone" if RANKS > 1 else "in two runs") == 2
    assert "4 passed, 0 failed" in outcome.output


def test_the_table_has_speeds_and_says_what_was_skipped():
    outcome = launch(_selftest, 1, ["all ranks share", "locked", "data parallel, bf16", "tensor"], _nothing).succeeded()
    lines = [" ".join(line.split()) for line in outcome.output.splitlines()]
    assert "check result tokens/s" in lines
    assert "training tensor parallel skipped it needs an even number of ranks" in lines
    assert "files a second job is locked out skipped give --save DIR to check a file system" in lines
    assert lines[-1].startswith("2 passed, 0 failed, 2 skipped")


@pytest.mark.gpu
@pytest.mark.long
def test_the_compiled_layer_is_checked_whole_after_a_tensor_parallel_run():
    needs(ranks=2)
    with on_gpus():
        outcome = launch(_selftest, 2, ["all ranks share", "tensor parallel, fp32", "--compile"], _nothing)
    assert "3 passed, 0 failed" in outcome.succeeded().output


def _bad_kernels_on_rank_1():
    dispatch._ONEDNN_TRAINS = False  # the same check and name on any processor
    if os.environ["RANK"] == "1":
        backward, attend = widened.Linear.backward, kernels.KeyValueCache.attend
        widened.Linear.backward = lambda ctx, grad: backward(ctx, 1.01 * grad)
        kernels.KeyValueCache.attend = lambda *args: attend(*args).index_fill(-1, torch.tensor(5), torch.nan)


def test_a_wrong_gradient_or_a_nan_on_one_rank_fails_its_check():
    found = failures(["linear", "embedding", "decoding"], _bad_kernels_on_rank_1)
    assert found.keys() == {"linear", "attention: decoding"}
    assert found["linear"].startswith("rank 1: in fp16 it is 1.0e-02 off")


def _rounded_dropout():
    """cuDNN does this under PyTorch 2.11. The stand-in's always does, if it is let."""
    dispatch.cudnn_where_it_suits = lambda *_: nullcontext()
    if HAS_REAL_GPU:
        attend = F.scaled_dot_product_attention
        F.scaled_dot_product_attention = lambda *args, **more: attend(
            *args[:4], round(16 * args[4]) / 16, args[5], **more
        )


@pytest.mark.gpu
def test_attention_whose_dropout_is_rounded_fails_its_check():
    with on_gpus():
        assert "1 passed, 0 failed" in launch(_selftest, 1, ["attention: dropout"], _nothing).succeeded().output
        found = failures(["attention: dropout"], _rounded_dropout, count=1)
    assert "should keep 90.0%" in found["attention: dropout"]


def _broken_triton():
    from ops import triton_loss

    triton_loss.launch = lambda *_, **__: 1 / 0


@pytest.mark.gpu
def test_a_triton_that_is_there_and_does_not_run_fails():
    needs("triton")
    with on_gpus():
        assert "does not run" in failures(["Triton"], _broken_triton, count=RANKS)["Triton"]


def _rounded_saves():
    own_piece = Relay._own_piece
    Relay._own_piece = lambda *args: own_piece(*args).half().float()


def _lost_random_state():
    random_state.restore = lambda *_: None


def _unequal_ranks():
    sample = training._sample
    job = training._Job.next_batch

    def spoilt(self, progress):
        training._sample = lambda step, number: sample(step, number + ranks.rank())
        try:
            return job(self, progress)
        finally:
            training._sample = sample

    training._Job.next_batch = spoilt


def _dropout_by_rank():
    seed = random_state.seed_microbatch
    random_state.seed_microbatch = lambda number: seed(number + ranks.rank())


@pytest.mark.parametrize(
    ("plant", "name", "words"),
    [
        (_rounded_saves, "data parallel, fp32", "a resumed run differs"),
        (_lost_random_state, "data parallel, fp16 source, frozen, dropout", "a resumed run differs"),
        (_unequal_ranks, "data parallel, fp32", "off that of a plain loop"),
        (_dropout_by_rank, "FSDP, --deterministic, bf16", "other bits than all together"),
    ],
)
def test_a_wrong_run_fails_its_check(plant, name, words):
    assert words in failures([name], plant)[name]


def _no_locks():
    fcntl.flock = lambda *_: None


def test_a_file_system_without_locks_or_room_fails():
    assert "locks do not hold" in failures(["locked"], _no_locks, "--save", "here")["a second job is locked out"]
    found = failures(["locked", "fp16"], _nothing, "--save", "corpus.txt/inside")
    assert list(found) == ["all ranks share --save"]
    assert "cannot write" in found["all ranks share --save"]


def _stuck(how):
    rank.STRAGGLER_SECONDS, rank.CHECK_SECONDS = 1, 5
    if os.environ["RANK"] == "1":
        torch.distributed.broadcast = lambda *_: 1 / 0 if how == "raises" else time.sleep(60)


@pytest.mark.parametrize(("how", "words"), [("raises", "ZeroDivisionError"), ("sleeps", "did not end within 5 s")])
def test_a_rank_that_leaves_the_others_waiting_ends_in_a_report(how, words):
    assert words in failures(["all-reduce"], partial(_stuck, how))["all-reduce, all-gather, broadcast"]


@pytest.mark.long
def test_a_signal_ends_it_and_leaves_nothing_behind():
    command = [sys.executable, "-m", "mastercopy", "selftest", "--save", "here"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | HIDDEN_GPUS) as process:
        assert any(line.startswith("Training") for line in process.stderr)
        time.sleep(1)
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not Path("here").exists()


def test_a_url_is_no_file_system():
    with pytest.raises(SystemExit, match="mounted file system"):
        commands.main(["selftest", "--save", "s3://bucket/x"])

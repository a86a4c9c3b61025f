"""A signal, a closed pipe, the clock or a restart: the run has a checkpoint, and goes on as if unbroken."""

import os
import pkgutil
import signal
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from mastercopy.runs.folder import RunFolder
from tests.support import spies
from tests.support.launch import launch, on_gpus
from tests.support.programs import (
    SHAPE,
    assert_same_files,
    finetune,
    json_lines,
    manifest,
    pretrain,
    pretrain_flags,
)
from tests.training.test_launchers import PRETRAIN, address, output_of, read_until, start
from training import loop
from training.rendezvous import store_of_this_attempt


def _signal_at(place, call, number=signal.SIGTERM):
    """The last rank alone gets a signal at this call of a function. The calls are counted."""
    module, _, path = place.partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    original, seen = getattr(owner, name), {"calls": 0}

    def patched(*args, **keywords):
        seen["calls"] += 1
        if seen["calls"] == call and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), number)
        return original(*args, **keywords)

    setattr(owner, name, patched)
    return seen


FORWARD = "model.glm.model:GLM.forward"
LONG = pytest.mark.long


def _hanging_up_in_a_long_step():
    loop.LONG_STEP_SECONDS = 0
    return _signal_at(FORWARD, 22, signal.SIGHUP)


@pytest.mark.parametrize(
    ("layout", "on_gpu"),
    [
        ("--zero-stage 3 --fp16 --initial-loss-scale 8", False),
        pytest.param("--model-parallel-size 2 --fp16", True, marks=pytest.mark.gpu),
        pytest.param("", False, marks=LONG),
        pytest.param("--zero-stage 2 --bf16 --async-save", False, marks=LONG),
        pytest.param("--fsdp --fp16 --initial-loss-scale 8", False, marks=LONG),
    ],
)
def test_a_long_step_is_abandoned_and_repeated(layout, on_gpu):
    flags = f"--train-iters 2 --batch-size 1 --gradient-accumulation-steps 20 --seq-length 8 --eval-iters 0 {layout}"
    flags += " --num-layers 1" + " --initial-loss-scale 8 --deterministic" * on_gpu
    with on_gpus() if on_gpu else nullcontext():
        stopped = pretrain(flags, 2, _hanging_up_in_a_long_step).succeeded()
        assert "A signal stopped the run after iteration 1." in stopped.output
        assert stopped.values[1]["calls"] <= 22 + 16
        pretrain(f"{flags} --resume", 2).succeeded()
        pretrain(f"{flags} --experiment-name unbroken", 2).succeeded()
    assert_same_files("ck/glm/2", "ck/unbroken/2")


def _signalled_in_steps_of(longest, place, call):
    loop.LONG_STEP_SECONDS = longest
    _signal_at(place, call)


@pytest.mark.parametrize(
    ("longest", "place", "flags", "last"),
    [
        (600, "training.batches:Batches.build_next", "", 3),
        (600, "training.run_log:RunLog.step", "", 4),
        (600, "training.run_log:RunLog.step", "--save-interval 3", 3),
        (600, "training.run_log:RunLog.validation", "--eval-interval 1", 3),
        (0, "training.run_log:RunLog.step", "", 3),
    ],
    ids=["after the backward pass", "after the update", "before a save", "after a validation", "after a long step"],
)
def test_a_signal_waits_for_the_next_step_only_after_the_update_of_a_short_one(longest, place, flags, last):
    outcome = pretrain(f"--train-iters 9 {flags}", 2, partial(_signalled_in_steps_of, longest, place, 3)).succeeded()
    assert f"A signal stopped the run after iteration {last}." in outcome.output
    assert RunFolder("ck/glm").tags() == [str(last)]


def _results(name):
    return [json_lines(f"runs/{name}/{file}") for file in ("validation.jsonl", "results.json", "test_results.json")]


@pytest.mark.parametrize(
    ("layout", "call"),
    [
        ("", 3),
        *(pytest.param(layout, 9, marks=LONG) for layout in ("--zero-stage 3", "--fsdp")),
        pytest.param("--model-parallel-size 2", 14, marks=LONG),
    ],
)
def test_an_interrupted_validation_is_made_up_for(layout, call):
    flags = f"--epochs 2 --global-batch-size 22 --batch-size {22 if 'model' in layout else 11} --eval-batch-size 1"
    flags += f" --save-epoch 100 {layout}"
    stopped = finetune(flags, 2, partial(_signal_at, FORWARD, call)).succeeded()
    last = RunFolder("ck/glm").tags()[-1]
    assert f"Validation after epoch {last}" not in stopped.output
    assert manifest(f"ck/glm/{last}")["record"]["progress"]["owes_validation"]
    # The next job dies between the `best` of that validation and its numbered checkpoint.
    finetune(f"{flags} --resume", 2, partial(spies.after, "validate", _die))
    finetune(f"{flags} --resume", 2).succeeded()
    finetune(f"{flags} --experiment-name unbroken", 2).succeeded()
    assert _results("glm") == _results("unbroken")
    assert_same_files("ck/glm/best", "ck/unbroken/best")


def _die(_):
    dist.barrier()
    os._exit(9)


@pytest.mark.parametrize("place", ["tasks.generation.decoder:run_model", "tasks.seq2seq.rouge:_sentence_per_line"])
def test_decoding_and_its_scoring_are_interrupted_too(place):
    for split in ("train", "val"):
        Path(f"cb/{split}.source").write_text("".join("a " * (1 + n % 5) + "\n" for n in range(40)))
        Path(f"cb/{split}.target").write_text("b\n" * 40)
    flags = "--task customization --epochs 1 --batch-size 40 --eval-batch-size 7 --tgt-seq-length 6"
    ranks = 1 if "rouge" in place else 2
    stopped = finetune(flags, ranks, partial(_signal_at, place, 1), shape=f"--block-lm {SHAPE}").succeeded()
    assert "Validation after" not in stopped.output
    assert RunFolder("ck/glm").tags() == ["1"]


def _with_slow_steps():
    """Each step takes eleven minutes by rank 1's clock."""

    step = loop.Trainer.step

    def slow_step(trainer):
        trainer.checkpointer._saved_at -= 11 * 60 * dist.get_rank()
        return step(trainer)

    loop.Trainer.step = slow_step


def test_a_rolling_checkpoint_follows_the_clock():
    flags = "--train-iters 8 --save-interval 100 --eval-iters 0"
    output = pretrain(flags, 2, _with_slow_steps).succeeded().output
    assert [line for line in output.splitlines() if line.startswith("Saved")] == [f"Saved ck/glm/{n}" for n in "368"]
    assert RunFolder("ck/glm").tags() == ["8"]
    output = pretrain(f"{flags} --save-minutes 0 --overwrite", 2, _with_slow_steps).succeeded().output
    assert output.count("Saved") == 1


def _with_output_into(state):
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.dup2(writing, 2)

    def after_a_step(trainer):
        if trainer.progress.iteration == 1 and state == "closed":
            os.close(reading)
        if trainer.progress.iteration == 3:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            print("x" * (1 << 20))

    spies.after("step", after_a_step)


@pytest.mark.parametrize("state", ["closed", "unread"])
def test_output_that_nobody_reads_does_not_lose_the_run(state):
    assert pretrain("--train-iters 100000", 1, partial(_with_output_into, state)).statuses == [130]
    (tag,) = RunFolder("ck/glm").tags()
    assert int(tag) >= 3


def _blocked_while_the_other_is_signalled():
    if os.environ["RANK"] == "0":
        os.dup2(os.pipe()[1], 1)
        spies.after("step", lambda trainer: print("x" * (1 << 20)))
    else:
        spies.after("step", lambda trainer: os.kill(os.getpid(), signal.SIGTERM))


def test_a_signal_to_another_rank_frees_one_whose_output_is_blocked():
    pretrain("--train-iters 9", 2, _blocked_while_the_other_is_signalled).succeeded()
    assert RunFolder("ck/glm").tags() == ["1"]


def _echoing_ctrl_c():
    def twice(_):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.02)

    spies.after("step", twice)


def test_a_ctrl_c_that_a_wrapper_passes_on_again_counts_once():
    assert pretrain("--train-iters 9", 1, _echoing_ctrl_c).statuses == [130]
    assert RunFolder("ck/glm").tags() == ["1"]


def _under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _signal_at(FORWARD, 1, signal.SIGHUP)


def test_under_nohup_a_hangup_changes_nothing():
    pretrain("--train-iters 3", 1, _under_nohup).succeeded()
    assert RunFolder("ck/glm").tags() == ["3"]


def ranks_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return sorted(int(pid) for path in children for pid in path.read_text().split())


def test_torchrun_restarts_a_run_whose_rank_is_killed():
    flags = "--train-iters 30 --save-interval 5 --eval-iters 0 --resume"
    launcher = f"torch.distributed.run --nproc_per_node 2 --max-restarts 1 {address()}"
    process = start(launcher, [PRETRAIN], pretrain_flags(flags))
    read_until(process, "Saved")
    os.kill(ranks_of(process)[-1], signal.SIGKILL)
    assert "Continuing ck/glm/" in output_of(process)
    pretrain(f"{flags} --experiment-name unbroken", 2).succeeded()
    assert_same_files("ck/glm/30", "ck/unbroken/30")


def _meeting_twice():
    rank = int(os.environ["RANK"])
    seen = []
    for attempt in range(2):
        time.sleep(0.2 * (rank == attempt))  # each rank is the late one once
        store, _, _ = store_of_this_attempt(timedelta(seconds=60))
        store.set(f"address-{rank}", str(attempt))
        seen.append(store.get(f"address-{1 - rank}").decode())
    return seen


def test_an_attempt_never_reads_the_keys_of_an_earlier_one():
    assert launch(_meeting_twice, 2).succeeded().values == [["0", "1"]] * 2

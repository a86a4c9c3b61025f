"""A failure on one rank, at any stage, ends both within seconds and with one line."""

import os
import pkgutil
import shlex
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import generate_samples
from mastercopy.checkpoint.reading import NativeCheckpoint
from tests.gpu.support import placed
from tests.support.launch import on_gpus, started
from tests.support.programs import finetune_flags, pretrain, pretrain_flags, run_program
from training.run_log import RunLog

TP, ZERO, FSDP = "--model-parallel-size 2", "--zero-stage 3", "--fsdp"
SECONDS = 10
# The program, its layout, the rank that fails, and the function in which it does.
STAGES = [
    ("save", TP, 1, "mastercopy.checkpoint.split:Split.join_in_pieces"),
    ("save", FSDP, 1, "mastercopy.checkpoint.relay:Relay.__init__"),
    ("save", f"{ZERO} --async-save", 0, "mastercopy.checkpoint.relay:Relay._ask"),
    ("save", "", 0, "mastercopy.storage.atomic_folder:FolderDraft._replace_old"),
    ("load", FSDP, 1, "mastercopy.live.checks:Written.of"),
    ("evaluate", ZERO, 1, "tasks.choices.task:ChoiceTask.evaluate"),
    ("decode", TP, 1, "tasks.generation.decoder:Decoder.generate"),
]
MORE_STAGES = [
    ("save", "", 1, "engines.random_state:capture"),
    ("save", ZERO, 1, "mastercopy.live.state:LiveState.check"),
    ("save", ZERO, 0, "mastercopy.live.state:LiveState.holding"),
    ("save", "", 0, "mastercopy.runs.folder:RunFolder.prepare"),
    ("save", "", 0, "mastercopy.storage.atomic_folder:FolderDraft._lock_and_create"),
    ("save", TP, 0, "mastercopy.checkpoint.split:Split.join_in_pieces"),
    ("save", TP, 1, "mastercopy.checkpoint.relay:Relay._own_piece"),
    ("save", f"{FSDP} --async-save", 0, "mastercopy.checkpoint.relay:Relay._own_piece"),
    ("save", f"{TP} --async-save", 1, "mastercopy.runtime.device:copy_to_host"),
    ("save", ZERO, 1, "mastercopy.checkpoint.relay:Relay.serving"),
    ("save", ZERO, 1, "mastercopy.checkpoint.relay:Relay.pieces"),
    ("save", "--zero-stage 2", 0, "mastercopy.checkpoint.relay:Relay._choose_holders"),
    ("save", ZERO, 1, "mastercopy.storage.disk:ChecksummedFile.write"),
    ("save", "--async-save", 1, "mastercopy.storage.disk:ChecksummedFile.write"),
    ("save", "", 0, "mastercopy.storage.manifest:encode"),
    ("save", "", 0, "mastercopy.runs.folder:RunFolder.track"),
    ("load", "", 0, "mastercopy.runs.folder:RunFolder.checkpoints"),
    ("load", "", 0, "mastercopy.storage.manifest:read_bytes"),
    ("load", "", 1, "mastercopy.storage.manifest:check_digest"),
    ("load", ZERO, 0, "mastercopy.storage.stored_file:StoredFile.read_into"),
    ("load", TP, 1, "mastercopy.checkpoint.split:Split.shard_in_pieces"),
    ("load", FSDP, 1, "mastercopy.storage.stored_file:StoredFile.read_into"),
    ("load", ZERO, 1, "mastercopy.live.checks:Written.of"),
    ("load", ZERO, 1, "mastercopy.live.state:LiveState.write_optimizer"),
    ("load", "", 1, "engines.random_state:restore"),
    ("step", "", 1, "training.loop:Trainer.step"),
    ("step", ZERO, 0, "torch:Tensor.backward"),
    ("step", FSDP, 1, "torch:Tensor.backward"),
    ("evaluate", FSDP, 1, "tasks.choices.task:ChoiceTask.evaluate"),
    ("decode", FSDP, 1, "tasks.generation.decoder:Decoder.generate"),
    ("step", "", 1, "training.pretraining:Pretraining.evaluate"),
    ("evaluate", "", 1, "tasks.evaluation:gather_data_parallel"),
    ("evaluate", TP, 0, "model.glm.model:GLM.forward"),
    ("evaluate", "", 0, "tasks.choices.dataset:Dataset.metrics"),
    ("evaluate", "", 1, "training.finetuning:Finetuning.report"),
    ("decode", "", 1, "tasks.generation.decoder:Decoder.generate"),
    ("decode", TP, 0, "model.glm.model:GLM.forward"),
    ("decode", "", 0, "generate_samples:completed"),
]


def _fail_in(place, victim, failure):
    def fail(*_, **__):
        Path("failed").touch()
        failure()

    if int(os.environ["RANK"]) == victim:
        module, _, path = place.partition(":")
        owner, _, name = path.rpartition(".")
        setattr(pkgutil.resolve_name(f"{module}:{owner}"), name, fail)


def _run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB\nA second line")


def _run(program, flags, prepare):
    if program != "generate":
        return run_program(program, flags, prepare)
    prepare()
    return generate_samples.main(shlex.split(flags))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    (folder / "corpus.txt").write_text("the river rose in the night\n" * 40)
    (folder / "prompts.txt").write_text("a [MASK] rose\nthe [MASK] slept\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pretrain("--train-iters 1").succeeded()
    return folder


def outcome_of(kind, layout, prepare, base):
    model = f"--load-pretrained {base}/ck/glm"
    program, flags = {
        "save": ("pretrain", pretrain_flags("--train-iters 3 --save-interval 1")),
        "step": ("pretrain", pretrain_flags("--train-iters 3 --eval-interval 1")),
        "load": ("pretrain", pretrain_flags(f"--train-iters 3 --load {base}/ck/glm --train-data {base}/corpus.txt")),
        "evaluate": ("finetune", finetune_flags(f"--epochs 0 --cloze-eval {model}")),
        "decode": ("generate", f"{model} --input-file {base}/prompts.txt --batch-size 1 --tgt-seq-length 4"),
    }[kind]
    with started(_run, 2, program, f"{flags} {layout}", prepare) as job:
        job.wait_until(Path("failed").exists)
        outcome = job.finish(timeout=SECONDS)
    for dump in ("frame #", "terminate called", "Traceback", "c10::"):
        assert dump not in outcome.output
    for file in Path("ck").glob("glm/[0-9]*/manifest.json"):
        NativeCheckpoint(file.parent)
    return outcome


@pytest.mark.parametrize(
    ("kind", "layout", "victim", "place"),
    [*STAGES, *(pytest.param(*stage, marks=pytest.mark.long) for stage in MORE_STAGES)],
)
def test_an_error_on_one_rank_ends_both(base, kind, layout, victim, place):
    outcome = outcome_of(kind, layout, partial(_fail_in, place, victim, _run_out_of_memory), base)
    outcome.refused(f"rank {victim} failed", "out of memory")
    assert "A second line" not in outcome.output


def _crash():
    return {}["a bug"]


def _tidying_up_slowly(place):
    _fail_in(place, 1, _crash)
    if os.environ["RANK"] == "1":
        RunLog.close = lambda _: time.sleep(600)  # so that the other rank ends the job first


@pytest.mark.parametrize("prepare", [partial(_fail_in, victim=1, failure=_crash), _tidying_up_slowly])
def test_a_crash_prints_its_traceback_once(prepare):
    with started(
        run_program,
        2,
        "pretrain",
        pretrain_flags("--train-iters 1"),
        partial(prepare, "mastercopy.storage.disk:ChecksummedFile.write"),
    ) as job:
        outcome = job.finish()
    assert outcome.statuses == [1, 1]
    assert [output.count('return {}["a bug"]') for output in outcome.outputs] == [0, 1]
    assert outcome.output.count("error: rank 1 failed with KeyError") == 1


def test_a_stray_error_of_the_system_is_a_crash_too():
    outcome = pretrain("--train-iters 1", 1, partial(_fail_in, "training.loop:Trainer.step", 0, partial(os.close, 999)))
    assert (outcome.statuses, outcome.output.count("Traceback")) == ([1], 1)


def _overflow_on_rank_one():
    from model.glm.model import GLM

    forward = GLM.forward

    def patched(*args, **keywords):
        Path("failed").touch()
        result = forward(*args, **keywords)
        return result._replace(logits=result.logits * torch.inf) if os.environ["RANK"] == "1" else result

    GLM.forward = patched


def test_an_overflow_on_the_prompts_of_one_rank_ends_both(base):
    outcome_of("decode", "", _overflow_on_rank_one, base).refused("not finite")


def _be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def _busy_while_the_other_dies():
    _fail_in("training.loop:Trainer.step", 1, _be_killed)
    _fail_in("training.loop:Trainer.step", 0, partial(time.sleep, 600))


def test_a_busy_rank_notices_that_another_was_killed(base):
    outcome = outcome_of("step", "", _busy_while_the_other_dies, base)
    assert outcome.statuses == [1, -signal.SIGKILL]
    assert outcome.output.count("error: another rank has ended") == 1


@pytest.mark.gpu
def test_a_failure_on_one_gpu_ends_both(base):
    with on_gpus():
        outcome = outcome_of(
            "save",
            placed(TP)[1],
            partial(_fail_in, "mastercopy.checkpoint.relay:Relay._own_piece", 1, _run_out_of_memory),
            base,
        )
    outcome.refused("rank 1 failed", "out of memory")

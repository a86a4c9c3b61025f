"""`--deterministic`: the same bits on any number of ranks, and the same training as without it."""

import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import mpu
import pretrain_gpt2
from arguments import PRETRAIN, parse
from engines.engine import Engine
from engines.piecewise import PiecewiseUpdate
from mastercopy.live.wrappers import unwrap
from tests.conftest import write_data
from tests.gpu import support as gpu
from tests.gpu.test_tasks import COPA, SEQ2SEQ, TABLE, write_tasks
from tests.support import spies, zoo
from tests.support.chats import conversations, save_chat_model
from tests.support.exact import assert_same_runs, digests, logs, run
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    QUICK,
    SHAPE,
    finetune_flags,
    logged,
    manifest,
    moments,
    pretrain_flags,
    relative_error,
    write_lines,
)
from training.loop import Trainer

# Seven uneven microbatches. An epoch of CB ends with a step of four.
BATCH = "--global-batch-size 13 --batch-size 2"
EXACT = f"--deterministic {BATCH}"
OVERFLOWS = "--fp16 --initial-loss-scale 4e6 --loss-scale-window 1"
CHAT = f"finetune --task chat --train-data chats.jsonl --load-pretrained chat-model {QUICK}"


def _main_cases(shape):
    glm = partial(pretrain_flags, shape=f"--block-lm {shape}")
    choice = finetune_flags("--epochs 2 --validation-metric loss", f"--block-lm {shape} --cloze-eval")
    return {
        "glm": f"pretrain {glm('--train-iters 4 --eval-interval 2 --eval-iters 2 --bf16')}",
        "choice": f"finetune {choice}",
        "chat": f"{CHAT} --lora-rank 2 --lora-dropout 0.1 --train-iters 4 --eval-interval 2",
        "fp16": f"pretrain {glm(f'--train-iters 4 --eval-interval 2 --eval-batch-size 3 {OVERFLOWS}')}",
    }


def _run_all(cases, suffix, ranks, flags=""):
    lines = [f"{line} {EXACT} --experiment-name {name}-{suffix} {flags}" for name, line in cases.items()]
    return run(*lines, ranks=ranks).succeeded()


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_one_rank(request, tmp_path_factory):
    """A folder with the main cases' runs on one rank, and a function that runs them again on that device."""
    folder = tmp_path_factory.mktemp("exact")
    cases = _main_cases(SHAPE if request.param == "cpu" else gpu.SHAPE.replace("128 --num-att", "32 --num-att"))

    def run_all(suffix, ranks, flags=""):
        shares_gpus = request.param == "gpu" and HAS_REAL_GPU and ranks > gpu.RANKS
        if shares_gpus and "--fsdp" in flags:
            pytest.skip(f"it takes {ranks} GPUs")
        with on_gpus() if request.param == "gpu" else nullcontext(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("STANDIN_ATOMICS", "1")
            return _run_all(cases, suffix, ranks, flags + " --distributed-backend gloo" * shares_gpus)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_data(folder)
        write_lines("chats.jsonl", [{"messages": messages} for messages in conversations()])
        save_chat_model()
        run_all("one", 1)
        assert sum(map(bool, logged("fp16-one", "retries"))) > 1
    return folder, cases, run_all


@pytest.mark.parametrize(
    "launches",
    [
        "2",
        "3",
        "5",
        "2 --exit-interval 1, 1 --exit-interval 3, 3",
        "1 --fsdp --exit-interval 1, 3 --fsdp --exit-interval 3, 4 --fsdp --fsdp-shard-size 2",
        pytest.param("5 --fsdp", marks=pytest.mark.long),
        pytest.param("2 --fsdp --fsdp-shard-size 1", marks=pytest.mark.long),
        pytest.param("8", marks=pytest.mark.long),
    ],
)
def test_any_number_of_ranks_gives_the_same_files_and_logs(on_one_rank, launches, monkeypatch):
    folder, cases, run_all = on_one_rank
    monkeypatch.chdir(folder)
    suffix = launches.replace(" ", "")
    for each in launches.split(", "):
        ranks, _, flags = each.partition(" ")
        output = run_all(suffix, int(ranks), f"{flags} --resume").output
        assert output.count(f"Deterministic: {BATCH} gives these bits on any number of ranks") == len(cases)
    for name in cases:
        assert_same_runs(f"{name}-{suffix}", f"{name}-one")


def test_the_other_tasks_and_families_give_the_same_bits_too():
    write_tasks()
    ours = f"finetune {QUICK} {gpu.SHAPE.replace('128 --num-att', '32 --num-att')} --epochs 2"
    table = f"finetune {QUICK} --epochs 1 {TABLE.replace('dropout 0', 'dropout 0.1')}"
    corpus = partial(pretrain_flags, "--train-iters 2 --eval-interval 2")
    cases = {
        "mixed": f"pretrain {corpus(SHAPE)} --fp16 --fp32-embedding",
        "llama": f"pretrain {corpus(SHAPE.replace('20', '16'))} --model-family llama --checkpoint-activations",
        "experts": f"pretrain {corpus('')} --load-pretrained {zoo.save('mixtral', attention_dropout=0.1)} --bf16",
        "encoder": f"{table} classify --label-key queue --load-pretrained {zoo.save('bert', True)}",
        "regress": f"{table} regress --label-key price {SHAPE} --bf16 --fp32-layernorm",
        "prompt": f"{ours} --block-lm {COPA} --continuous-prompt --prefix-prompt 2 --freeze-transformer",
        "seq2seq": f"{ours} --block-lm {SEQ2SEQ} --top-p 0.9 --no-validation --eval-valid",
    }
    _run_all(cases, "one", 1)
    for engine in ("", "--fsdp"):
        assert "bits depend" not in _run_all(cases, f"three{engine}", 3, engine).output
        for name in cases:
            assert_same_runs(f"{name}-three{engine}", f"{name}-one")


def test_a_model_that_cannot_keep_the_promise_says_so():
    write_tasks()
    table = f"finetune {QUICK} --train-iters 1 --no-validation {TABLE} classify --label-key queue {EXACT}"
    quantised = f"{table} --load-pretrained {zoo.save('ibert', True, quant_mode=True)}"
    assert "this model's bits depend on the number of ranks" in run(quantised).succeeded().output
    output = run(f"{table} {SHAPE} --overwrite", prepare=_seeding_itself).succeeded().output
    assert "this model seeds its own dropout" in output


def _seeding_itself():
    """As Reformer does, for its reversible layers."""
    spies.after(
        "__init__", lambda trainer: trainer.engine.model.register_forward_hook(lambda *_: torch.seed() and None)
    )


def test_tensor_parallelism_gives_the_same_bits_on_any_number_of_copies():
    cases = {"glm": f"pretrain {pretrain_flags(f'--train-iters 3 --eval-interval 3 {gpu.TP} {OVERFLOWS}')}"}
    _run_all(cases, "one", 2)
    _run_all(cases, "three", 6)
    assert_same_runs("glm-three", "glm-one")


def test_layers_that_are_skipped_at_random_leave_no_rank_waiting():
    line = f"pretrain {pretrain_flags('--train-iters 3', '')} --load-pretrained {zoo.save('opt', layerdrop=0.5)}"
    _run_all({"opt": line}, "one", 1)
    _run_all({"opt": line}, "two", 2)
    assert_same_runs("opt-two", "opt-one")


def test_without_dropout_it_follows_an_ordinary_run_to_rounding():
    line = f"pretrain {pretrain_flags(f'--train-iters 6 --eval-interval 6 --lr 1e-3 {NO_DROPOUT} {BATCH}')}"
    layouts = {"ddp": "", "fsdp": "--fsdp", "tp": gpu.TP}
    exact = [f"{line} --deterministic {flags} --experiment-name {name}" for name, flags in layouts.items()]
    run(f"{line} --experiment-name plain", *exact, ranks=2).succeeded()
    assert not Path("runs/plain/digests.jsonl").exists()
    assert max(logged("plain", "grad_norm")) > 1  # some steps are clipped
    for name in layouts:
        for field in ("loss", "grad_norm"):
            assert logged(name, field) == pytest.approx(logged("plain", field), rel=1e-5)
        assert relative_error(moments(f"ck/{name}/6"), moments("ck/plain/6")) < 1e-5


def _dropout_seen():
    """A random number from each stream, as each microbatch begins."""
    seen = []

    def draw(*_):
        with mpu.get_cuda_rng_tracker().fork():
            seen.append(float(torch.rand(())))
        seen.append(float(torch.rand(())))

    spies.after("__init__", lambda trainer: trainer.engine.model.register_forward_pre_hook(draw))
    return seen


def test_each_microbatch_of_each_step_and_seed_has_its_own_dropout():
    line = f"pretrain {pretrain_flags(f'--train-iters 2 --eval-iters 0 {EXACT} --no-save')}"
    (seen,) = run(line, f"{line} --seed 5", prepare=_dropout_seen).succeeded().values
    assert len(set(seen)) == len(seen) == 2 * 2 * 7 * 2


def _scale_the_loss(factors):
    """Multiply the loss by a power of two in the given iterations. Clipping is off, so the moments show it."""
    step = Trainer.step

    def patched(trainer):
        backward = partial(type(trainer.engine).backward, trainer.engine)
        trainer.engine.backward = lambda loss: backward(loss * factors.get(trainer.progress.iteration + 1, 1))
        return step(trainer)

    Trainer.step = patched


def test_a_step_whose_gradients_jump_runs_again_and_loses_none():
    line = (
        f"pretrain {pretrain_flags(f'--train-iters 5 --lr 0 --clip-grad 0 --save-interval 1 --adam-beta1 0 {EXACT}')}"
    )
    factors = {2: 2.0**30, 3: 2.0**-60, 4: 0.0}
    run(f"{line} --experiment-name plain").succeeded()
    lines = [f"{line} --experiment-name {name} {flags}" for name, flags in {"ddp": "", "fsdp": "--fsdp"}.items()]
    output = run(*lines, ranks=2, prepare=partial(_scale_the_loss, factors)).succeeded().output
    assert [output.count(f"iteration {step} runs again") for step in range(1, 6)] == [0, 2, 2, 0, 2]
    for name in ("ddp", "fsdp"):
        for step in range(1, 6):
            found, plain = (moments(f"ck/{each}/{step}") for each in (name, "plain"))
            for key in (key for key in plain if key.endswith("exp_avg")):  # with beta1 at 0, the gradient
                factor = factors.get(step, 1)
                torch.testing.assert_close(found[key], plain[key] * factor, rtol=1e-6, atol=1e-13 * factor)
        wanted = [norm * factors.get(step, 1) for step, norm in enumerate(logged("plain", "grad_norm"), 1)]
        assert logged(name, "grad_norm") == pytest.approx(wanted, rel=1e-9, abs=0)


@pytest.mark.parametrize("engine", ["", "--fsdp"])
def test_gradients_that_stay_infinite_are_skipped_and_named(engine):
    name = "transformer.layers.1.mlp.dense_h_to_4h.bias"
    line = f"pretrain {pretrain_flags(f'--train-iters 9 {EXACT} {engine}')}"
    run(line, ranks=2, prepare=partial(spies.poison, name, [2, *range(4, 9)], 1)).refused("5 steps in a row", name)
    assert [each == "skipped" for each in digests("glm")] == [False, True, False, True, True, True, True]


def _threads(count):
    torch.set_num_threads(count)
    seen = []
    spies.after("step", lambda _: seen.append(torch.get_num_threads()))
    return seen


def test_a_continued_run_keeps_its_threads_and_warns_of_what_else_changes_its_bits():
    line = f"pretrain {pretrain_flags(f'--train-iters 3 {EXACT} --resume --exit-interval 1')}"
    assert "OMP_NUM_THREADS=2" in run(line, prepare=partial(_threads, 2)).succeeded().output
    outcome = run(line, f"{line} --batch-size 13", ranks=2, prepare=partial(_threads, 1)).succeeded()
    assert outcome.values == [[2, 2], [2, 2]]
    assert outcome.output.count("the bits may now differ") == 1
    assert "--batch-size was 2 and is 13" in outcome.output
    assert "a step has 1 microbatch(es) for 2 data-parallel ranks" in outcome.output
    assert "rng.json" not in manifest("ck/glm/3")["files"]


def test_a_tasks_default_batch_does_not_grow_with_the_ranks():
    write_tasks()
    line = f"finetune {QUICK} {SHAPE} --epochs 1 {TABLE} classify --label-key queue --deterministic --batch-size 32"
    run(f"{line} --experiment-name one").succeeded()
    run(f"{line} --experiment-name two", ranks=2).succeeded()
    assert logs("two") == logs("one")
    assert manifest("ck/two/best")["record"]["global_batch_size"] == 32


def test_under_deepspeed_the_run_says_which_promise_remains():
    gpu.needs("deepspeed")
    output = run(f"pretrain {pretrain_flags(f'--train-iters 1 {EXACT} --zero-stage 1')}", ranks=2).succeeded().output
    assert "under DeepSpeed, --deterministic gives the same bits only on the same number of ranks" in output
    assert "Deterministic:" not in output
    run("replay ck/glm/1 --to 2").refused("not trained with --deterministic under DDP or FSDP")


def _summed_gradients(flags):
    """The error of the first step's gradient, against a float64 sum of what each microbatch gave each weight."""
    found = {}

    def add(total, gradient):
        total += gradient

    def watch(trainer):
        for weight in unwrap(trainer.engine.model).parameters():
            found[weight] = torch.zeros_like(weight, dtype=torch.float64)
            weight.register_hook(partial(add, found[weight]))

    def compare(engine, *_):
        engine._scaled_norm()
        masters = engine.optimizer.masters_by_weight()
        error = size = 0.0
        for weight, wanted in found.items():
            torch.distributed.all_reduce(wanted)
            wanted /= engine.gradient_divisor
            error += float((masters.get(weight, weight).grad - wanted).square().sum())
            size += float(wanted.square().sum())
        raise StopIteration(math.sqrt(error / size))

    spies.after("__init__", watch)
    Engine.update = compare
    PiecewiseUpdate.suits = staticmethod(lambda _: False)  # so that the masters get all gradients at once
    with pytest.raises(StopIteration) as stopped:
        pretrain_gpt2.run(parse(PRETRAIN, flags.split()))
    return stopped.value.value


@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize("model", ["tiny", pytest.param("openai-community/gpt2", marks=pytest.mark.long)])
def test_its_sum_is_at_least_as_close_to_one_in_float64(model, precision):
    shape = SHAPE if model == "tiny" else f"--load-pretrained {model}"
    flags = pretrain_flags(f"--train-iters 1 --global-batch-size 8 --batch-size 1 --no-save {precision}", shape)
    plain, exact = (
        launch(_summed_gradients, 2, flags + more).succeeded().values[0] for more in ("", " --deterministic")
    )
    print(f"{model} {precision or 'fp32'}: ordinary {plain:.2e}, deterministic {exact:.2e}")
    assert exact <= plain
    assert exact < 2**-24  # one rounding to fp32

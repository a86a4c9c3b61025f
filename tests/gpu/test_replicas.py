"""Tensor-parallel ranks keep the same bits of what they all hold whole, however their own gradients differ."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

import mpu
from arguments import get_args
from engines.engine import Engine
from fp16 import FP16_Optimizer
from mastercopy import MastercopyError
from mastercopy.live.notes import split_of
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime.device import current_device
from pretrain_gpt2 import initialize_distributed
from tests.gpu.support import FP16, TP, needs, placed
from tests.support import spies
from tests.support.launch import launch, on_gpus
from tests.support.programs import SHAPE, finetune, same_bits
from train_utils import get_model, get_optimizer, get_optimizer_param_groups, setup_model_and_optimizer, train_step

pytestmark = pytest.mark.gpu

TINY = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 21 --max-position-embeddings 9"
TINY += " --lr 0.01 --warmup 0 --train-iters 9 --clip-grad 0.01"
ACCUMULATED = "--gradient-accumulation-steps 2"
MOMENTS = "exp_avg", "exp_avg_sq"
POSITIONS = "transformer.position_embeddings.weight"


def trained_replicas(model):
    return {name: p for name, p in unwrap(model).named_parameters() if p.requires_grad and not split_of(p)}


def disturb(model):
    """Each rank finds another gradient for every replica. Scaling alone would not show, as Adam undoes it."""
    rank = mpu.get_model_parallel_rank()
    for parameter in trained_replicas(model).values():
        parameter.register_hook(lambda grad: grad + rank * grad.flip(-1) / 4)


def replica_state(model, optimizer):
    """Each replica's weight, master and moments: by DeepSpeed's public getters, or by their order in Adam's groups."""
    state = {}
    if hasattr(model, "zero_optimization_stage") and model.zero_optimization_stage():
        from deepspeed import utils, zero

        if model.zero_optimization_stage() < 3:  # it looked for the moments before its second group had any
            optimizer._hp_optimizer_states_linked = False
            optimizer._lazy_init_hp_params_optimizer_state()
        for name, p in trained_replicas(model).items():
            with zero.GatheredParameters(p):
                state[name] = p.detach().clone()
            state[f"{name} master"] = utils.safe_get_full_fp32_param(p)
            state |= {f"{name} {key}": utils.safe_get_full_optimizer_state(p, key) for key in MOMENTS}
    else:
        adam = getattr(optimizer, "optimizer", optimizer)
        listed = (get_optimizer_param_groups(model), adam.param_groups)
        masters = dict(zip(*([p for group in groups for p in group["params"]] for groups in listed), strict=True))
        for name, p in trained_replicas(model).items():
            state |= {name: p, f"{name} master": masters[p]}
            state |= {f"{name} {key}": value for key, value in adam.state[masters[p]].items()}
    return {name: value.detach().cpu().clone() for name, value in state.items()}


def differing(one, other):
    assert one.keys() == other.keys()
    assert any(name.endswith("exp_avg") and value.any() for name, value in one.items()), "nothing was trained"
    return [name for name in one if not same_bits(one[name], other[name])]


def _loss(model):
    tokens = torch.arange(9, device=current_device()).expand(2, 9) + mpu.get_data_parallel_rank()
    return mpu.vocab_parallel_cross_entropy(model(tokens[:, :-1])[0].float(), tokens[:, 1:]).mean()


def _train_step(model, optimizer, args):
    return train_step(None, model, optimizer, None, args, None, lambda *_: (_loss(model), [], None))[1]


def _by_train_step(args, **extras):
    model, optimizer, _ = setup_model_and_optimizer(args, **extras)
    return model, optimizer, lambda: _train_step(model, optimizer, args)


def _with_an_unused_head(args):
    return _by_train_step(args, model_type="classification", num_labels=2)


def _by_our_optimizer(args):
    model = get_model(args)
    optimizer = get_optimizer(get_optimizer_param_groups(model), args)

    def step():
        optimizer.zero_grad()
        optimizer.backward(_loss(model))
        norm = optimizer.clip_master_grads(args.clip_grad)
        optimizer.step()
        return norm

    return model, optimizer, step


def _by_pytorchs_optimizer(args):
    model = get_model(args)
    adam = torch.optim.Adam(get_optimizer_param_groups(model))

    def step():
        adam.zero_grad()
        _loss(model).backward()
        norm = mpu.clip_grad_norm(model.parameters(), args.clip_grad)
        adam.step()
        return norm

    return model, adam, step


def _by_its_own_deepspeed(args):
    import deepspeed

    module = get_model(args)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    adam = torch.optim.Adam(get_optimizer_param_groups(module))
    model, optimizer, *_ = deepspeed.initialize(model=module, optimizer=adam, mpu=mpu, config=config)
    return model, optimizer, lambda: (model.backward(_loss(model)), model.step())[1]


SCRIPTS = [
    *((_by_train_step, flags) for flags in ("", f"{FP16} {ACCUMULATED}", "--bf16 --fp32-layernorm --lora-rank 2")),
    (_by_our_optimizer, FP16),
    (_by_our_optimizer, ""),
    (_by_pytorchs_optimizer, ""),
]
DEEPSPEED_SCRIPTS = [
    (_by_train_step, "--zero-stage 0"),
    (_by_train_step, f"--zero-stage 0 {FP16} {ACCUMULATED}"),
    (_by_train_step, f"--zero-stage 1 --bf16 {ACCUMULATED}"),
    (_by_train_step, "--zero-stage 1 --cpu-optimizer"),
    (_by_train_step, f"--zero-stage 2 {FP16} --lora-rank 2"),
    (_by_train_step, f"--zero-stage 2 --bf16 --cpu-optimizer {ACCUMULATED}"),
    (_by_train_step, f"--zero-stage 3 --bf16 {ACCUMULATED}"),
    (_by_train_step, f"--zero-stage 3 {FP16} --cpu-optimizer"),
    (_by_its_own_deepspeed, "--zero-stage 2"),
]
UNUSED = [(_with_an_unused_head, f"{FP16} {engine}") for engine in ("", "--zero-stage 0", "--zero-stage 2")]


def _built(script, flags):
    args = get_args(f"{TINY} {flags}".split())
    args.deepspeed_extra["zero_optimization"] = {"reduce_bucket_size": 1000}  # a GPU's default takes gigabytes
    initialize_distributed(args)
    return script(args)


def _run_scripts(scripts, layout):
    found = {}
    for script, flags in scripts:
        model, optimizer, step = _built(script, f"{layout} {flags}")
        disturb(model)
        found[f"{script.__name__} {flags}"] = [step() for _ in range(3)], replica_state(model, optimizer)
    return found


@pytest.mark.parametrize("scripts", [SCRIPTS, DEEPSPEED_SCRIPTS, UNUSED], ids=["DDP", "DeepSpeed", "no gradient"])
def test_every_engine_and_script_keeps_the_replicas_equal(scripts):
    needs(*["deepspeed"] * (scripts is not SCRIPTS))
    ranks, layout = placed(TP)
    with on_gpus():
        first, second = launch(_run_scripts, ranks, scripts, layout).succeeded().values
    for case, (results, state) in first.items():
        assert results == second[case][0], case
        assert differing(state, second[case][1]) == [], case


def test_so_they_do_where_zero_partitions_them():
    """This takes four ranks, and so runs on the CPU."""
    needs("deepspeed")
    scripts = [SCRIPTS[1], SCRIPTS[-1], *DEEPSPEED_SCRIPTS[2:]]
    first, *others = launch(_run_scripts, 4, scripts, TP).succeeded().values
    for case, (_, state) in first.items():
        assert [differing(state, other[case][1]) for other in others] == [[]] * 3, case


def _overflow_in_the_second_copy(layout):
    found = []
    for engine in ("", *(f"--zero-stage {stage}" for stage in range(4))):
        model, optimizer, step = _built(_by_train_step, f"{layout} {FP16} {engine} --on-overflow skip")
        factors = iter([1, math.inf if dist.get_rank() else 1, 1])
        unwrap(model).get_parameter(POSITIONS).register_hook(lambda grad, factors=factors: grad * next(factors))
        found.append(([step() for _ in range(3)], replica_state(model, optimizer)))
    return found


def test_an_overflow_in_one_ranks_copy_skips_the_step_on_all():
    needs("deepspeed")
    ranks, layout = placed(TP)
    with on_gpus():
        by_rank = launch(_overflow_in_the_second_copy, ranks, layout).succeeded().values
    for first, second in zip(*by_rank, strict=True):
        assert first[0] == second[0] == [0, 1, 0]
        assert differing(first[1], second[1]) == []


def _broadcasts_in_a_step():
    model, optimizer, step = _built(_by_pytorchs_optimizer, TP)
    calls, broadcast = [], dist.broadcast
    dist.broadcast = lambda *args, **keywords: calls.append(1) or broadcast(*args, **keywords)
    step()
    by_hooks = len(calls)
    _train_step(model, FP16_Optimizer(optimizer), get_args(f"{TINY} {TP} {ACCUMULATED}".split()))
    return by_hooks - len(trained_replicas(model)), len(calls) - by_hooks


def test_our_optimizer_needs_only_one_broadcast_a_step():
    assert launch(_broadcasts_in_a_step, 2).succeeded().values == [(0, 1)] * 2


def _step_past_the_engine():
    model, _, _ = _built(_by_train_step, f"--zero-stage 2 {FP16}")
    model.backward(_loss(model))
    with pytest.raises(MastercopyError, match="train_step"):
        model.step()


def test_our_deepspeed_engine_refuses_a_step_that_would_miss_its_loss_scale():
    needs("deepspeed")
    launch(_step_past_the_engine, 1).succeeded()


def _watch_the_program():
    seen = {"norms": []}
    spies.after("__init__", lambda trainer: disturb(trainer.engine.model))
    spies.after(
        "save", lambda trainer: seen.update(state=replica_state(trainer.engine.model, trainer.engine.optimizer))
    )
    update = Engine.update
    Engine.update = lambda *args: seen["norms"].append(result := update(*args)) or result
    return seen


PROMPT = "--cloze-eval --continuous-prompt --prefix-prompt 2"


@pytest.mark.parametrize(
    ("flags", "is_on_gpus"),
    [
        (f"--model-family llama --lora-rank 2 {PROMPT} --bf16 --checkpoint-activations", True),
        (f"--block-lm {FP16} --zero-stage 3", True),
        pytest.param("--block-lm --compile --hidden-dropout 0", True, marks=pytest.mark.long),
        (f"--block-lm {PROMPT} --freeze-transformer", False),
    ],
    ids=["LoRA and a prompt", "a head", "compiled", "only a prompt, on the CPU"],
)
def test_a_program_keeps_them_equal_and_saves(flags, is_on_gpus, monkeypatch):
    monkeypatch.setenv("STANDIN_ATOMICS", "1")
    ranks, layout = placed(f"{TP} {flags}", global_batch=8)
    run = partial(finetune, f"{layout} --hidden-size 32 --epochs 1 --no-validation", shape=SHAPE)
    with on_gpus() if is_on_gpus else nullcontext():
        first, second = run(ranks, _watch_the_program).succeeded().values
    assert first["norms"] == second["norms"]
    assert differing(first["state"], second["state"]) == []

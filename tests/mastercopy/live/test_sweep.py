"""Engines, settings, optimizers and architectures: each case is exact, or is left to the stock code by name."""

import os
import random

import pytest

from tests.gpu.support import needs
from tests.support import architectures, quantizer
from tests.support.cases import Case, prove

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
AUTOTP = {"tensor_parallel": {"autotp_size": 2}}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
FLAT_SETTINGS = [
    {"round_robin_gradients": True},
    {"parameter_alignment": True},
    {"contiguous_gradients": False},
    {"overlap_comm": True},
    OFFLOAD,
]
STAGE_3_SETTINGS = [
    {"sub_group_size": 300},
    {"stage3_param_persistence_threshold": 0},
    {"stage3_param_persistence_threshold": 10**6},
    {"stage3_max_reuse_distance": 0},
    {"zero_hpz_partition_size": 2},
    {"offload_param": {"device": "cpu"}},
    OFFLOAD,
]


@pytest.mark.parametrize(
    "case",
    [
        Case("gpt2", "zero2", "fp16", ranks=3, zero={"round_robin_gradients": True, "parameter_alignment": True}),
        Case("lora", "zero3", zero={"zero_hpz_partition_size": 2}, arguments=EVALUATING),
        Case("llama", "zero3", "fp16", zero={"zero_hpz_partition_size": 2, **quantizer.REPEATABLE}),
        Case("neox", "zero1", config=AUTOTP),
        pytest.param(Case("llama", "zero2", optimizer="muon", ranks=3), marks=pytest.mark.long),
        pytest.param(Case("prompt", "zero3"), marks=pytest.mark.long),
        pytest.param(Case("ia3", "zero3", ranks=1), marks=pytest.mark.long),
        pytest.param(Case("mixtral", "zero3", arguments={"learning_rate": 0}), marks=pytest.mark.long),
        Case("t5", "ddp", "fp32", "schedule_free_adamw", ranks=1, arguments=EVALUATING),
        Case("llama", "sharded-at-load", "fp32"),
        Case("llama", "zero1", "fp32", config={"compile": {"deepcompile": True}}, left_to_stock="deepcompile"),
    ],
    ids=str,
)
def test_common_layouts(case):
    prove(case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case("mixtral", "fsdp2", on_gpu=True),
        Case("gpt2", "fsdp1", on_gpu=True, arguments=EVALUATING),
        pytest.param(Case("llama", "fsdp1-flat", "fp32", on_gpu=True), marks=pytest.mark.long),
        pytest.param(
            Case("llama", "zero3", optimizer="muon", zero={"zero_hpz_partition_size": 2}, on_gpu=True),
            marks=pytest.mark.long,
        ),
    ],
    ids=str,
)
def test_common_layouts_on_the_gpu_path(case):
    needs("transformers", "accelerate", *["deepspeed"] * case.engine.startswith("zero"), ranks=2)
    prove(case)


def _draw_deepspeed(rng, case):
    stage = int(case.engine[-1])
    case.precision = rng.choice(["bf16", "bf16", "fp16", "fp32"])
    for settings in rng.sample(
        [[], FLAT_SETTINGS, FLAT_SETTINGS, STAGE_3_SETTINGS][stage], rng.randint(0, 2 * bool(stage))
    ):
        case.zero |= settings
    if case.model in ("llama", "neox") and rng.random() < 0.6:
        case.config |= AUTOTP
        case.ranks = rng.choice([2, 4])
    elif not architectures.is_adapter(case.model) and rng.random() < 0.2:
        case.optimizer = "muon"
    elif stage == 1 and case.precision == "bf16" and rng.random() < 0.5:
        case.config["data_types"] = {"grad_accum_dtype": "fp32"}
    if "zero_hpz_partition_size" in case.zero:
        case.ranks = rng.choice([2, 4])
        if case.precision != "fp32" and case.model in ("llama", "neox", "gpt2") and not case.config:
            case.zero |= quantizer.REPEATABLE
    if rng.random() < 0.3 and case.precision == "fp32" and stage < 3 and not case.config:  # the stock code is exact
        case.left_to_stock = "deepcompile"
        case.config["compile"] = {"deepcompile": True}


def _draw_pytorch(rng, case):
    case.precision = rng.choice(["bf16", "fp32"])
    if case.engine == "ddp":
        case.optimizer = rng.choice([case.optimizer, "schedule_free_adamw", "adafactor"])
        case.left_to_stock = "exp_avg_sq_col" if case.optimizer == "adafactor" else ""
    else:
        case.ranks = max(2, case.ranks)
        case.on_gpu = case.engine != "sharded-at-load"  # Accelerate leaves FSDP off on a CPU
    if case.engine == "sharded-at-load":
        case.model = rng.choice(["llama", "mixtral"])
    if case.engine.startswith("fsdp2") and case.model == "t5":  # Accelerate parts its tied embeddings
        case.model = "gpt2"
    if case.engine == "fsdp1-flat":  # it cannot mix frozen and trained parameters in a unit
        case.model = rng.choice(["llama", "gpt2", "mixtral", "t5"])


def draw(seed):
    rng = random.Random(seed)
    engines = ["zero0", *["zero1", "zero2", "zero3"] * 3, "ddp", "ddp", "sharded-at-load"]
    engines += ["fsdp2", "fsdp2-gathered", "fsdp1", "fsdp1-flat", "fsdp1-unsharded"]
    case = Case(rng.choice(architectures.NAMES), rng.choice(engines), ranks=rng.choice([1, 2, 2, 3]))
    case.optimizer = rng.choice(
        ["adamw_torch", "adamw_torch", "adamw_torch_fused", "amsgrad", "nesterov", "nadam", "rmsprop"]
    )
    case.on_gpu = rng.random() < 0.15
    (_draw_deepspeed if case.engine.startswith("zero") else _draw_pytorch)(rng, case)
    for more in (EVALUATING, {"gradient_accumulation_steps": 2}, {"learning_rate": 0}):
        if rng.random() < 0.2:
            case.arguments |= more
    return case


FIRST_SEED = int(os.environ.get("SWEEP_SEED", "0"))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 80), ids=lambda seed: f"{seed}-{draw(seed)}")
def test_sweep(seed):
    prove(draw(seed))

"""The Llama family, LoRA and P-tuning under every engine and precision, on the CPU and on the GPU path."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.conftest import write_data
from tests.gpu.support import placed
from tests.support import llamas
from tests.support.launch import launch, on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    assert_same_files,
    assert_same_tensors,
    finetune,
    finetune_flags,
    logged,
    manifest,
    moments,
    pretrain,
    relative_error,
    run_each,
    weights,
)

TP = "--model-parallel-size 2"
FP16 = "--fp16 --initial-loss-scale 64"
ENGINES = ["", TP, *(f"--zero-stage {stage}" for stage in range(4))]
PRECISIONS = {"": 1e-3, FP16: 2e-2, "--bf16": 0.15}  # with the error that they may bring to the moments
PROMPT = "--continuous-prompt --num-prompt-tokens 3 --prefix-prompt 1"
RECIPES = {
    "llama": "--load-pretrained {base}/qwen3",
    "lora": "--load-pretrained {base}/llama2 --lora-rank 4 --checkpoint-activations",
    "prompt": f"--load-pretrained {{base}}/ck/glm {PROMPT} --freeze-transformer",
}
# The second step has one example, so that a rank is left without any.
STEPS = f"--cloze-eval --epochs 1 --global-batch-size 20 --lr 1e-3 {NO_DROPOUT}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The models, and each recipe's plain run."""
    folder, before = tmp_path_factory.mktemp("base"), Path.cwd()
    write_data(folder)
    os.chdir(folder)
    for name in ("qwen3", "llama2"):
        llamas.save(name)
    pretrain("--train-iters 4").succeeded()
    each_recipe(folder, "--batch-size 20")
    os.chdir(before)
    return folder


def each_recipe(base, layout, ranks=1):
    runs = [f"{STEPS} {flags.format(base=base)} {layout} --experiment-name {name}" for name, flags in RECIPES.items()]
    launch(run_each, ranks, "finetune", [finetune_flags(flags, shape="") for flags in runs]).succeeded()


def _cases():
    """Each engine meets one precision on the CPU, and DDP and ZeRO-3 another on the GPU path. The rest are long."""
    for row, engine in enumerate(ENGINES):
        for column, precision in enumerate(PRECISIONS):
            for on_gpu in (False, True):
                # ZeRO-2 in fp32 shows most sharply if the ranks' gradients arrive in different orders.
                is_quick = (row + on_gpu) % 3 == column or (engine, precision) == ("--zero-stage 2", "")
                is_quick &= not on_gpu or engine in ("", "--zero-stage 3")
                marks = [pytest.mark.gpu] * on_gpu + [pytest.mark.long] * (not is_quick)
                yield pytest.param(engine, precision, on_gpu, marks=marks)
    for precision in PRECISIONS:
        yield pytest.param("--fsdp", precision, False, marks=pytest.mark.long)
    for engine in ("", "--zero-stage 3"):
        yield engine, f"{FP16} --fp32-layernorm --fp32-embedding --fp32-modules mlp", False


@pytest.mark.parametrize(("engine", "precision", "on_gpu"), list(_cases()))
def test_each_recipe_follows_its_plain_run_and_keeps_its_frozen_bits(base, engine, precision, on_gpu):
    ranks, layout = placed(engine, global_batch=10) if on_gpu else (2, f"{engine} --batch-size 5")
    with on_gpus() if on_gpu else nullcontext():
        each_recipe(base, f"{layout} {precision}", ranks)
    tolerance = PRECISIONS[FP16 if FP16 in precision else precision]
    for name in RECIPES:
        found, plain = Path("ck", name, "2"), base / "ck" / name / "2"
        assert logged(name, "loss") == pytest.approx(logged(base / "runs" / name, "loss"), rel=tolerance, abs=tolerance)
        assert logged(name, "grad_norm") == pytest.approx(logged(base / "runs" / name, "grad_norm"), rel=tolerance)
        assert relative_error(moments(found), moments(plain)) < tolerance
        frozen = manifest(found)["frozen"]
        assert (bool(frozen), manifest(found)["widened"]) == (name != "llama", [])
        assert_same_tensors(*({key: weights(folder)[key] for key in frozen} for folder in (found, plain)))


@pytest.mark.parametrize("precision", ["", pytest.param("--bf16", marks=pytest.mark.long)])
def test_zero_3_gathers_every_weight_when_it_keeps_none(base, precision):
    """By default DeepSpeed keeps weights as small as ours whole, which would hide one that is used ungathered."""
    limits = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")
    zero = {"stage": 3, **{f"stage3_{name}": 0 for name in limits}}
    Path("zero3.json").write_text(json.dumps({"zero_optimization": zero}))
    each_recipe(base, f"--deepspeed --deepspeed_config zero3.json --batch-size 5 {precision}", 2)
    for name in RECIPES:
        assert relative_error(moments(f"ck/{name}/2"), moments(base / "ck" / name / "2")) < PRECISIONS[precision]


@pytest.mark.parametrize(
    "recipe", ["lora", pytest.param("prompt", marks=pytest.mark.long), pytest.param("llama", marks=pytest.mark.long)]
)
def test_a_run_passes_from_ddp_to_tensor_parallel_to_zero_3_and_follows_an_unbroken_one(base, recipe):
    flags = f"{STEPS} {RECIPES[recipe].format(base=base)} --global-batch-size 8 --epochs 3"
    finetune(f"{flags} --experiment-name whole", shape="").succeeded()
    for ranks, layout in ((2, ""), (2, TP), (3, "--zero-stage 3"), (4, f"{TP} --zero-stage 3"), (1, "")):
        finetune(f"{flags} {layout} --resume --exit-interval 2", ranks, shape="").succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("whole", "loss"), abs=1e-4)
    assert len(logged("glm", "loss")) == 9
    assert relative_error(moments("ck/glm/9"), moments("ck/whole/9")) < 1e-3
    if recipe != "llama":
        frozen = [Path("ck/glm", tag, "model-00001-of-00002.safetensors") for tag in ("2", "9")]
        assert frozen[0].samefile(frozen[1])


@pytest.mark.parametrize("recipe", [pytest.param(name, marks=pytest.mark.long) for name in RECIPES])
def test_a_run_passes_from_fsdp_to_zero_3_to_tensor_parallel_and_back(base, recipe):
    flags = f"{STEPS} {RECIPES[recipe].format(base=base)} --global-batch-size 8 --epochs 3"
    finetune(f"{flags} --experiment-name whole", shape="").succeeded()
    for ranks, layout in ((3, "--fsdp"), (2, "--zero-stage 3"), (2, TP), (4, "--fsdp --fsdp-shard-size 2"), (1, "")):
        finetune(f"{flags} {layout} --resume --exit-interval 2", ranks, shape="").succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("whole", "loss"), abs=1e-4)
    assert relative_error(moments("ck/glm/9"), moments("ck/whole/9")) < 1e-3


@pytest.mark.parametrize(
    "layout",
    [
        f"{TP} {FP16}",
        "--zero-stage 3 --bf16 --async-save",
        pytest.param(f"--fsdp {FP16} --async-save", marks=pytest.mark.long),
    ],
)
def test_lora_with_a_prompt_and_dropout_resumes_to_the_last_bit(base, layout):
    flags = f"{RECIPES['lora'].format(base=base)} {PROMPT} --cloze-eval --epochs 1 --global-batch-size 6 {layout}"
    flags += " --lora-dropout 0.2 --attention-dropout 0.1 --hidden-dropout 0.1"
    finetune(f"{flags} --experiment-name whole", 2, shape="").succeeded()
    for _ in range(2):
        finetune(f"{flags} --resume --exit-interval 2", 2, shape="").succeeded()
    assert_same_files("ck/glm/4", "ck/whole/4")


@pytest.mark.long
@pytest.mark.parametrize("layout", ["--compile", f"--compile {TP} --bf16 --lora-dropout 1e-9", "--reference-kernels"])
def test_other_kernels_give_the_same_run(base, layout):
    each_recipe(base, layout, 2 if TP in layout else 1)
    for name in RECIPES:
        error = relative_error(moments(f"ck/{name}/2"), moments(base / "ck" / name / "2"))
        assert error < PRECISIONS["--bf16" if "--bf16" in layout else ""]

"""Summing gradients: over microbatches in fp32, and over ranks in buckets."""

import shlex

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mastercopy
from arguments import Settings, get_args
from engines import buckets, ddp
from mastercopy.live.wrappers import unwrap
from pretrain_gpt2 import initialize_distributed
from tests.gpu.support import RANKS, TP
from tests.support.exact import run
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_files, logged, moments, pretrain_flags
from train_utils import get_model, get_optimizer, get_optimizer_param_groups, setup_model_and_optimizer, train_step

TINY = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --vocab-size 8 --max-position-embeddings 8"
MICROBATCHES = 17
BIAS = "transformer.final_layernorm.bias"


def _one_update(flags, small, own_ddp):
    """Each microbatch gives a bias a gradient of `small`, but the first, which gives it 1."""
    args = get_args(shlex.split(f"{TINY} {flags} --gradient-accumulation-steps {MICROBATCHES} --clip-grad 0"))
    initialize_distributed(args)
    if own_ddp:
        model = DistributedDataParallel(get_model(args).module)
        optimizer = get_optimizer(get_optimizer_param_groups(model), args)
    else:
        model, optimizer, _ = setup_model_and_optimizer(args)
    grads = iter([1.0] + [small] * (MICROBATCHES - 1))
    bias = unwrap(model).get_parameter(BIAS)
    bias.register_hook(lambda grad: torch.full_like(grad, next(grads)))

    def forward_step(*_):
        return model(torch.zeros(1, 2, dtype=torch.long, device=bias.device))[0].mean(), [], None

    train_step(None, model, optimizer, None, args, None, forward_step)
    mastercopy.save("ck", model, optimizer)


def summed_gradient(ranks, flags, small, own_ddp=False):
    launch(_one_update, ranks, flags, small, own_ddp).succeeded()
    return float(moments("ck")[f"{BIAS}.exp_avg"][0] / 0.1)


BF16, FP16 = "--bf16", "--fp16 --loss-scale 1"
# Beside 1, these round away. Their sum is exact in fp32.
SMALL = {BF16: 3 * 2**-11, FP16: 3 * 2**-14}


@pytest.mark.parametrize(
    ("ranks", "precision", "layout"),
    [
        (1, BF16, ""),
        (2, BF16, ""),
        (2, FP16, "--fp32-embedding"),
        (2, BF16, "--zero-stage 2"),
        (2, FP16, "--zero-stage 2 --cpu-optimizer"),
        (2, FP16, "--zero-stage 3"),
        (2, BF16, "--zero-stage 3 --cpu-optimizer"),
    ],
)
def test_small_gradients_are_not_lost_beside_a_large_one(ranks, precision, layout):
    small = SMALL[precision] * (1 + 2**-5)
    assert summed_gradient(ranks, f"{precision} {layout}", small) == pytest.approx(1 + 16 * small, rel=1e-6)


@pytest.mark.parametrize("layout", ["--zero-stage 0", "--zero-stage 1", "--zero-stage 1 --cpu-optimizer", ""])
def test_where_the_reduction_is_in_half_precision_the_sum_is_rounded_for_it(layout):
    found = summed_gradient(2, f"{BF16} {layout}", SMALL[BF16], own_ddp=not layout)
    assert found == pytest.approx(1 + 16 * SMALL[BF16], abs=2**-8)


@pytest.mark.gpu
def test_on_the_gpu_path_too():
    with on_gpus():
        assert summed_gradient(RANKS, BF16, SMALL[BF16]) == pytest.approx(1 + 16 * SMALL[BF16], rel=1e-6)


def _small_buckets():
    """Return a list that gets, for each bucket, whether it was sent during a backward pass."""
    buckets.BUCKET_VALUES = 1000
    send, early = buckets.Bucket.send, []
    buckets.Bucket.send = lambda bucket: (early.append(torch._C._current_graph_task_id() >= 0), send(bucket))
    return early


def _with_the_ddp_wrapper():
    ddp.LanguageModel = type(None)


def _accumulating(flags):
    return f"pretrain {pretrain_flags(f'--train-iters 3 --eval-iters 0 --gradient-accumulation-steps 3 {flags}')}"


def test_fp32_buckets_give_the_bits_of_the_ddp_wrapper_and_are_sent_early():
    layouts = [
        "--bf16 --fp32-layernorm",
        "--fp16 --initial-loss-scale 1e9 --fp32-embedding --checkpoint-activations",
        "--bf16 --optimizer muon",
        "--bf16 --lora-rank 2",
    ]
    seen = {}
    for name, prepare in {"buckets": _small_buckets, "wrapper": _with_the_ddp_wrapper}.items():
        lines = [_accumulating(f"{flags} --experiment-name {name}{number}") for number, flags in enumerate(layouts)]
        seen[name] = run(*lines, ranks=2, prepare=prepare).succeeded().values[0]
    assert set(seen["buckets"]) == {True}
    assert sum(logged("buckets1", "retries")) > 0
    for number in range(len(layouts)):
        assert_same_files(f"ck/buckets{number}/3", f"ck/wrapper{number}/3")


def test_fp32_buckets_resume_to_the_same_bits():
    line = _accumulating(f"--bf16 --save-interval 1 {TP}")
    run(f"{line} --experiment-name whole", f"{line} --load ck/whole/1", ranks=6, prepare=_small_buckets).succeeded()
    assert_same_files("ck/glm/3", "ck/whole/3")


def _leaving_a_layer_unused():
    initialize_distributed(get_args([]))
    model = nn.Linear(2, 2)
    model.unused = nn.Linear(2, 2)
    wrapped = ddp.DDPEngine(Settings()).data_parallel(model)
    wrapped(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="did not receive grad"):
        wrapped(torch.ones(2))


def test_a_weight_without_a_gradient_is_an_error_as_under_any_ddp():
    launch(_leaving_a_layer_unused, 2).succeeded()


class _OlderDDP(DistributedDataParallel):
    def __init__(self, module, process_group, init_sync, gradient_as_bucket_view):
        super().__init__(module, process_group=process_group, gradient_as_bucket_view=gradient_as_bucket_view)


def _buckets_ready_before_the_first_layer(takes_sizes):
    initialize_distributed(get_args([]))
    ddp.BUCKET_MEGABYTES = 1
    if not takes_sizes:
        ddp.DistributedDataParallel = _OlderDDP
    model, events = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), []
    average = ddp._average_in_fp32

    def noting(group, bucket):
        events.append("bucket")
        return average(group, bucket)

    ddp._average_in_fp32 = noting
    model[0].weight.register_hook(lambda _: events.append("first layer"))
    wrapped, steps = ddp.DDPEngine(Settings(fp32_allreduce=True)).data_parallel(model), []
    for _ in range(3):
        events.clear()
        wrapped(torch.ones(512)).sum().backward()
        steps.append(events.index("first layer"))
    return steps


@pytest.mark.parametrize("takes_sizes", [True, False])
def test_gradients_are_reduced_while_the_backward_pass_goes_on(takes_sizes):
    first, *later = launch(_buckets_ready_before_the_first_layer, 2, takes_sizes).succeeded().values[0]
    assert first >= 3
    assert later == [first, first]

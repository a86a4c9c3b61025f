"""How a rank takes its GPU and its cores, and which kernels it lets PyTorch and Apex run."""

import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from commands import grid
from mastercopy.runtime.device import current_device
from model.kv_cache import KeyValueCache
from ops.dispatch import PackedAttention, attention
from ops.override import KernelOverride
from ops.packed_attention import SequenceInfo
from tests.gpu import counting
from tests.gpu.support import FP16, RANKS, gpu_ids, needs
from tests.support.launch import HAS_REAL_GPU, ROOT, launch, on_gpus
from tests.support.programs import NO_DROPOUT, logged, manifest, moments, pretrain, relative_error, weights
from training import hardware

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _on_gpus():
    with on_gpus(), mock.patch.dict(os.environ):
        yield


def _as_a_slurm_task(gpus):
    """With --gpus-per-task 1, each task sees one GPU. Only on the stand-in can both know theirs as number 0."""
    task = os.environ["LOCAL_RANK"]
    own = gpus[int(task)] if HAS_REAL_GPU else "0"
    os.environ.update(CUDA_VISIBLE_DEVICES=own, SLURM_GPUS_PER_TASK="1", SLURM_LOCALID=task)


@pytest.mark.parametrize("layout", ["", "--zero-stage 3"])
def test_slurm_may_give_each_task_a_gpu_of_its_own(layout):
    needs(*["deepspeed"] * bool(layout))
    pretrain(f"--train-iters 1 {layout}", 2, partial(_as_a_slurm_task, gpu_ids(2))).succeeded()
    assert manifest("ck/glm/1")["record"]["progress"]["samples"] == 8


def test_two_ranks_share_a_gpu_only_over_gloo():
    (os.environ["CUDA_VISIBLE_DEVICES"],) = gpu_ids(1)  # the fixture restores it
    pretrain("--train-iters 1", 2).refused("more processes than GPUs", "ranks 0 and 1", "--distributed-backend gloo")
    pretrain("--train-iters 1 --distributed-backend gloo", 2).succeeded()


def test_a_grid_deals_the_visible_gpus_out_to_its_cells():
    gpus = gpu_ids(5)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    (slots,) = launch(grid._slots, 1, 2, None).succeeded().values
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == [",".join(gpus[:2]), ",".join(gpus[2:4])]


def test_compiling_for_a_gpu_needs_a_c_compiler():
    os.environ["CC"] = "no-such-compiler"
    pretrain("--train-iters 1 --compile", RANKS).refused("--compile needs a C compiler", "CC")


def _threads(variables, cores_of_ranks):
    """On a pretended machine."""
    del os.environ["OMP_NUM_THREADS"]
    os.environ.update(variables)
    hardware.usable_cores = lambda: set(cores_of_ranks[int(os.environ["RANK"])])
    chosen = []
    torch.set_num_threads = chosen.append
    return chosen


@pytest.mark.parametrize(
    ("variables", "cores", "wanted"),
    [
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}, [range(16)] * 2, [8]),
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}, [range(6), range(6, 12)], [6]),
        ({"OMP_NUM_THREADS": "3", "LOCAL_WORLD_SIZE": "2"}, [range(16)] * 2, []),
        ({}, [range(16)] * 2, [8]),
    ],
    ids=["torchrun", "bound to cores", "the user's choice", "another launcher"],
)
def test_an_optimizer_on_the_host_gets_the_ranks_share_of_the_cores(variables, cores, wanted):
    needs("deepspeed")
    flags = "--train-iters 0 --eval-iters 0 --zero-stage 1 --cpu-optimizer" + " --distributed-backend gloo" * (
        RANKS == 1
    )
    assert pretrain(flags, 2, partial(_threads, variables, cores)).succeeded().values == [wanted] * 2


def _attention_backends():
    counts = counting.start()

    def backends(work):
        counts.attention.clear()
        work()
        return sorted({name.split()[0] for name in counts.attention})

    def qkv(tokens):
        return torch.ones(3, tokens, 2, 64, dtype=torch.bfloat16, device=current_device())

    def packed(*sequences, dropout=0.0):
        PackedAttention(sequences).attend(*qkv(sum(each.length for each in sequences)), dropout, 1.0)

    def decode():
        cache = KeyValueCache([SequenceInfo(127)], 1, 1, current_device())
        cache.attend(*qkv(127), 0.0, 1.0)
        cache.advance([0])
        cache.attend(*qkv(1), 0.0, 1.0)

    def stock_layer():
        query, key, value = recurring
        with KernelOverride():
            F.scaled_dot_product_attention(query, key[:, :1], value[:, :1], None, 0.125, True, enable_gqa=True)

    one_query, recurring = (qkv(tokens).transpose(1, 2).unsqueeze(1) for tokens in (1, 256))
    found = {
        "PyTorch's choice": backends(lambda: F.scaled_dot_product_attention(*recurring, is_causal=True)),
        "pretraining": backends(lambda: packed(SequenceInfo(256), SequenceInfo(256))),
        "pretraining with dropout": backends(lambda: packed(SequenceInfo(256), SequenceInfo(256), dropout=0.125)),
        "a stock layer with dropout": backends(stock_layer),
        "a length that may never recur": backends(lambda: packed(SequenceInfo(77), SequenceInfo(77))),
        "a prefix": backends(lambda: packed(SequenceInfo(128, 50), SequenceInfo(128, 60))),
        "uneven": backends(lambda: packed(SequenceInfo(77), SequenceInfo(30), dropout=0.1)),
        "decoding": backends(decode),
        "a single token": backends(lambda: attention(*one_query, is_causal=True)),
    }
    return found, torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_gets_only_causal_batches_of_recurring_lengths_without_dropout():
    backends, still_enabled = launch(_attention_backends, 1).succeeded().values[0]
    preferred = backends.pop("PyTorch's choice")
    assert HAS_REAL_GPU or preferred == ["cudnn"]  # on an A100 it is FlashAttention
    assert backends == {
        "pretraining": preferred,
        "pretraining with dropout": ["flash"],
        "a stock layer with dropout": ["flash"],
        "a length that may never recur": ["flash"],
        "a prefix": ["varlen"],
        "uneven": ["varlen"],
        "decoding": ["flash"],
        "a single token": ["flash"],
    }
    assert still_enabled


def _with_apex():
    sys.path.insert(0, str(ROOT / "tests/support/fake_apex"))
    import apex

    return apex.calls


SUB_GROUPS = '{"zero_optimization": {"stage": 3, "sub_group_size": 1000}}'


@pytest.mark.parametrize(
    ("layout", "used"),
    [
        ("", {"layer norm"}),
        ("--zero-stage 2", {"adam", "layer norm"}),
        ("--zero-stage 0", {"layer norm"}),
        ("--deepspeed --deepspeed_config sub-groups.json", {"layer norm"}),
        ("--no-apex", set()),
    ],
)
def test_apex_is_used_where_it_is_right(layout, used):
    needs(*["deepspeed"] * ("zero" in layout or "deepspeed" in layout))
    Path("sub-groups.json").write_text(SUB_GROUPS)
    flags = f"--train-iters 4 --eval-iters 0 --lr 1e-3 {FP16} {NO_DROPOUT}"
    pretrain(f"{flags} --experiment-name plain").succeeded()
    for _ in range(2):
        (calls,) = pretrain(f"{flags} {layout} --resume --exit-interval 2", 1, _with_apex).succeeded().values
    assert set(calls) == used
    assert {scalars["step"] for scalars in manifest("ck/glm/4")["optimizer_scalars"].values()} == {4}
    assert logged("glm", "loss") == pytest.approx(logged("plain", "loss"), rel=1e-3)
    assert relative_error(moments("ck/glm/4"), moments("ck/plain/4")) < 1e-2
    assert relative_error(weights("ck/glm/4"), weights("ck/plain/4")) < 1e-3


def _with_pypis_apex():
    Path("apex.py").write_text("raise SyntaxError")
    Path("amp_C.py").write_text("")
    sys.path.insert(0, str(Path.cwd()))


def test_an_unrelated_package_named_apex_is_passed_over():
    pretrain("--train-iters 1", 1, _with_pypis_apex).succeeded()
    assert logged("glm", "skipped") == [0]

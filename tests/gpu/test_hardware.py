"""How a rank takes its GPU and its cores, and which kernels it lets PyTorch and Apex run."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from commands import grid
from kernels.dispatch import PackedAttention, attention
from kernels.packed_attention import SequenceInfo
from mastercopy.device import current_device
from model.kv_cache import KeyValueCache
from tests.gpu.support import FP16, needs
from tests.support.launch import ROOT, launch, on_gpus
from tests.support.programs import NO_DROPOUT, logged, manifest, moments, pretrain, relative_error, weights
from training import hardware

pytestmark = pytest.mark.gpu


@pytest.fixture
def _standin():
    with on_gpus(real=False):
        yield


def _as_a_slurm_task():
    """With --gpus-per-task 1, each task sees one GPU, which it knows as number 0."""
    os.environ.update(CUDA_VISIBLE_DEVICES="0", SLURM_GPUS_PER_TASK="1", SLURM_LOCALID=os.environ["LOCAL_RANK"])


@pytest.mark.usefixtures("_standin")
@pytest.mark.parametrize("layout", ["", "--zero-stage 3"])
def test_slurm_may_give_each_task_a_gpu_of_its_own(layout):
    needs(*["deepspeed"] * bool(layout))
    pretrain(f"--train-iters 1 {layout}", 2, _as_a_slurm_task).succeeded()
    assert manifest("ck/glm/1")["record"]["progress"]["samples"] == 8


@pytest.mark.usefixtures("_standin")
def test_two_ranks_share_a_gpu_only_over_gloo():
    os.environ["CUDA_VISIBLE_DEVICES"] = "5"  # the fixture restores it
    pretrain("--train-iters 1", 2).refused("more processes than GPUs", "ranks 0 and 1", "--distributed-backend gloo")
    pretrain("--train-iters 1 --distributed-backend gloo", 2).succeeded()


@pytest.mark.usefixtures("_standin")
def test_a_grid_deals_the_visible_gpus_out_to_its_cells():
    os.environ["CUDA_VISIBLE_DEVICES"] = "7,2,4,1,0"
    (slots,) = launch(grid._slots, 1, 2, None).succeeded().values
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["7,2", "4,1"]


@pytest.mark.usefixtures("_standin")
def test_compiling_for_a_gpu_needs_a_c_compiler():
    os.environ["CC"] = "no-such-compiler"
    pretrain("--train-iters 1 --compile", 2).refused("--compile needs a C compiler", "CC")


def _threads(variables, cores_of_ranks):
    """On a pretended machine."""
    del os.environ["OMP_NUM_THREADS"]
    os.environ.update(variables)
    hardware.usable_cores = lambda: set(cores_of_ranks[int(os.environ["RANK"])])
    chosen = []
    torch.set_num_threads = chosen.append
    return chosen


@pytest.mark.usefixtures("_standin")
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
    flags = "--train-iters 0 --eval-iters 0 --zero-stage 1 --cpu-optimizer"
    assert pretrain(flags, 2, partial(_threads, variables, cores)).succeeded().values == [wanted] * 2


def _attention_backends():
    from tests.standin import counts

    def backends(work):
        counts.attention.clear()
        work()
        return sorted({name.split()[0] for name in counts.attention})

    def qkv(tokens):
        return torch.ones(3, tokens, 2, 64, dtype=torch.bfloat16, device=current_device())

    def packed(*sequences, dropout=0.1):
        PackedAttention(sequences).attend(*qkv(sum(each.length for each in sequences)), dropout, 1.0)

    def decode():
        cache = KeyValueCache([SequenceInfo(127)], 1, 1, current_device())
        cache.attend(*qkv(127), 0.0, 1.0)
        cache.advance([0])
        cache.attend(*qkv(1), 0.0, 1.0)

    one_query = qkv(1).transpose(1, 2).unsqueeze(1)
    found = {
        "pretraining": backends(lambda: packed(SequenceInfo(256), SequenceInfo(256))),
        "a length that may never recur": backends(lambda: packed(SequenceInfo(77), SequenceInfo(77))),
        "a prefix": backends(lambda: packed(SequenceInfo(128, 50), SequenceInfo(128, 60))),
        "uneven, without dropout": backends(lambda: packed(SequenceInfo(77), SequenceInfo(30), dropout=0.0)),
        "decoding": backends(decode),
        "a single token": backends(lambda: attention(*one_query, is_causal=True)),
    }
    return found, torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.usefixtures("_standin")
def test_cudnn_gets_only_causal_batches_of_recurring_lengths():
    backends, still_enabled = launch(_attention_backends, 1).succeeded().values[0]
    assert backends == {
        "pretraining": ["cudnn"],
        "a length that may never recur": ["flash"],
        "a prefix": ["varlen"],
        "uneven, without dropout": ["varlen"],
        "decoding": ["flash"],
        "a single token": ["flash"],
    }
    assert still_enabled


def _with_apex():
    sys.path.insert(0, str(ROOT / "tests/support/fake_apex"))
    import apex

    return apex.calls


SUB_GROUPS = '{"zero_optimization": {"stage": 3, "sub_group_size": 1000}}'


@pytest.mark.usefixtures("_standin")
@pytest.mark.parametrize(
    ("layout", "used"),
    [
        ("", {"adam", "layer norm"}),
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


@pytest.mark.usefixtures("_standin")
def test_an_unrelated_package_named_apex_is_passed_over():
    pretrain("--train-iters 1", 1, _with_pypis_apex).succeeded()
    assert logged("glm", "skipped") == [0]

"""The checks catch each fault that they claim to, and accept the harmless cases that resemble it."""

import os
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mastercopy
from mastercopy import CheckpointError
from mastercopy.checkpoint import saving
from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.live import checks
from mastercopy.live.fsdp1 import Fsdp1Store
from mastercopy.live.masters import set_master
from mastercopy.live.zero.stage2 import Stage2Store
from mastercopy.live.zero.stage3 import Stage3Store
from mastercopy.runtime.device import current_device
from tests.gpu.support import needs
from tests.support.engines import Job, join, layers
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_files, assert_same_tensors


@contextmanager
def refused(message, job=None):
    """Expect the block to fail on every rank, with nothing published and nothing changed."""
    before = job.snapshot() if job else {}
    with pytest.raises(CheckpointError, match=message):
        yield
    assert not [name for name in os.listdir() if "refused" in name]
    assert_same_tensors(job.snapshot() if job else {}, before)


def _masters_that_do_not_round():
    for engine in ("fp16", 0, 1, 2, 3):
        job = Job(engine).step()
        mastercopy.save("good", job.model, job.optimizer)
        weight = job.module[2].weight
        if dist.get_rank() == 1:
            getattr(weight, "ds_tensor", weight).data.view(-1)[-1] += 1
        for attempt in (lambda: mastercopy.save("refused", job.model), lambda: mastercopy.fp32_state_dict(job.model)):  # noqa: B023
            with refused(r"master does not round .*: 2\.weight\. .*zero_optimization", job):
                attempt()
        mastercopy.load("good", job.model, job.optimizer)  # the layout is sound, so this repairs it
        mastercopy.save("again", job.model, job.optimizer)
        assert_same_files("again", "good")


def _masters_elsewhere():
    """The engine's order of parameters is not the one that it reports."""
    job = Job(2, round_robin_gradients=True).step()
    mastercopy.save("good", job.model, job.optimizer)
    job.step()
    job.optimizer.round_robin_bit16_groups = job.optimizer.bit16_groups
    with refused("master does not round", job):
        mastercopy.save("refused", job.model, job.optimizer)
    for write in (
        lambda: mastercopy.load("good", job.model, job.optimizer),
        lambda: mastercopy.restore_fp32(job.model),
    ):
        for parameter in job.module.parameters():
            set_master(parameter, torch.zeros(parameter.shape))
        with refused("master does not round", job):
            write()


def _ranks_that_differ():
    model = layers()
    model.append(nn.LayerNorm(6) if dist.get_rank() else nn.Identity())
    with refused(r"different tensors: 3\.weight.*Pipeline"):
        mastercopy.save("refused", model)
    with refused(r"different values of 0\.weight.*DDP"):
        mastercopy.save("refused", layers(seed=dist.get_rank()))

    job = Job("ddp").step()
    state = job.inner.state[job.module[1].bias]
    state["exp_avg_sq"][3] *= 1 + dist.get_rank()
    with refused(r"different values of 1\.bias\.exp_avg_sq", job):
        mastercopy.save("refused", job.model, job.optimizer)
    state["step"] += dist.get_rank()
    with refused(r"1\.bias\.step \(the ranks differ", job):
        mastercopy.save("refused", job.model, job.optimizer)

    job = Job(2).step()
    job.inner.param_groups[0]["lr"] *= 1 + dist.get_rank()
    with refused(r"param_groups\[0\]\.lr \(the ranks differ", job):
        mastercopy.save("refused", job.model, job.optimizer)
    if dist.get_rank() == 1:  # a part of the weight whose master another rank holds
        job.module[0].weight.data[0, 0] += 1
    with refused(r"different values of 0\.weight", job):
        mastercopy.save("refused", job.model)


def _buffers():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).to(current_device())
    job = Job("ddp", module=model).step()
    mean = model[1].running_mean.clone()
    with mock.patch.object(saving, "MAX_FILE_BYTES", 24):  # each rank writes some of the files
        mastercopy.save("norm", job.module)
    mastercopy.load("norm", job.model)
    assert torch.equal(model[1].running_mean, mean)
    model.register_buffer("queue", torch.full((3,), dist.get_rank(), device=current_device()))
    with mock.patch.object(saving, "MAX_FILE_BYTES", 24):
        mastercopy.save("queue", job.module)
    assert NativeCheckpoint(Path("queue")).read("queue").tolist() == [0, 0, 0]
    model.queue.fill_(-1)
    mastercopy.load("queue", job.model)
    assert model.queue.tolist() == [dist.get_rank()] * 3


def _shards_of_zeros():
    model = layers()
    model[1].weight = nn.Parameter(torch.zeros(7, 7, device=current_device()))
    model[1].out_features = 14
    with refused(r"1\.weight has shape \[7, 7\], and its layer declares \[14, 7\]"):
        mastercopy.save("refused", model)


def _missing_state():
    job = Job("ddp").step()
    del job.inner.state[job.module[1].bias]["exp_avg"]
    with refused(r"has stepped, but lacks 1\.bias\.exp_avg", job):
        mastercopy.save("refused", job.model, job.optimizer)
    del job.inner.state[job.module[1].bias]
    with refused(r"has stepped, but lacks 1\.bias", job):
        mastercopy.save("refused", job.model, job.optimizer)
    job.module[1].bias.grad = None  # as for a parameter that no batch has used
    mastercopy.save("unused", job.model, job.optimizer)
    job.inner.state["steps"] = 3
    with refused(r"cannot be saved: state\['steps'\]"):
        mastercopy.save("refused", job.model, job.optimizer)

    job = Job("ddp")
    job.inner.add_param_group({"params": [nn.Parameter(torch.ones(5))]})
    with refused(r"a parameter of shape \[5\] that is not in the model"):
        mastercopy.save("refused", job.model, job.optimizer)

    for stage in (1, 3):
        job = Job(stage)
        mastercopy.save("fresh", job.model, job.optimizer)
        job.step().inner.state.clear()
        with refused(r"has stepped, but lacks 0\.weight", job):
            mastercopy.save("refused", job.model, job.optimizer)
        mastercopy.load("fresh", job.model, job.optimizer)
        mastercopy.save("fresh", job.model, job.optimizer)


def _cached_weights():
    mastercopy.save("other", layers(seed=1))
    wanted = Job("ddp", seed=1).loss()
    for engine in ("fsdp1", "fsdp2", 3):
        job = Job(engine, **{"zero_hpz_partition_size": 2} if engine == 3 else {}).step()
        with torch.no_grad():
            job.loss()  # the engine now holds gathered or secondary copies
        mastercopy.load("other", job.model)
        torch.testing.assert_close(job.loss(), wanted, rtol=0.02 if engine == 3 else 0, atol=0)

    def keep_the_secondary(self, tensor, prepare=Stage3Store.writable_weight):
        secondary = tensor.ds_secondary_tensor
        weight = prepare(self, tensor)
        tensor.ds_secondary_tensor = secondary
        return weight

    mastercopy.save("first", layers())
    with mock.patch.object(Stage3Store, "writable_weight", keep_the_secondary), refused(r"not compute with.*ZeRO\+\+"):
        mastercopy.load("first", job.model)
    job = Job(2)
    with mock.patch.object(Stage2Store, "share_weight"), refused("does not compute with the loaded values of 0.weight"):
        mastercopy.load("other", job.model)
    job = Job("fsdp1")
    with torch.no_grad():
        job.loss()
    with mock.patch.object(Fsdp1Store, "begin_writing"), refused("does not compute with the loaded values of 0.weight"):
        mastercopy.load("other", job.model)


def _plant_all():
    join()
    _masters_that_do_not_round()
    _masters_elsewhere()
    _ranks_that_differ()
    _buffers()
    _shards_of_zeros()
    _missing_state()
    _cached_weights()


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_each_planted_fault_is_refused_by_name(where):
    needs("deepspeed", ranks=2 if where == "gpu" else 1)
    with on_gpus() if where == "gpu" else nullcontext():
        launch(_plant_all, 2).succeeded()


@given(st.integers(2, 5000), st.sampled_from([torch.float32, torch.bfloat16, torch.int8]), st.randoms())
def test_a_gpus_fingerprint_sees_one_bit_and_a_swap(size, dtype, rng):
    values = (torch.arange(size) % 100 + 1).to(dtype)
    flipped, swapped = values.clone(), values.clone()
    flipped.view(torch.uint8)[rng.randrange(values.nbytes)] ^= 1 << rng.randrange(8)
    at = rng.randrange(size - 1)
    swapped[[at, at + 1]] = values[[at + 1, at]]
    sums = [int(checks._weighted_sum(each)) for each in (values, values.clone(), flipped, swapped, -values)]
    assert sums[0] == sums[1]
    assert sums[0] not in sums[2:]

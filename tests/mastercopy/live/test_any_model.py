"""The library under each wrapper and with other optimizers."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mastercopy
from fp16 import FP16_Module, FP16_Optimizer
from mastercopy import CheckpointError
from mastercopy.live import zero
from tests.mastercopy.checkpoint.test_checkpoints import Tied, adam_for, train
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_files, assert_same_tensors, manifest, weights


def _wrapped(kind):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = Tied(seed=5)
    if "fsdp" in kind:
        mesh, policy = dist.init_device_mesh("cpu", (dist.get_world_size(),)), MixedPrecisionPolicy(torch.bfloat16)
        for module in (model.norm, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    if "part" in kind:
        model.norm = torch.compile(model.norm, backend="eager")
    model = FP16_Module(model) if "half" in kind else model
    model = nn.parallel.DistributedDataParallel(model) if "ddp" in kind else model
    model = torch.compile(model, backend="eager") if "compile" in kind else model
    optimizer = FP16_Optimizer(adam_for(model)) if "half" in kind else adam_for(model)
    mastercopy.load("plain", model, optimizer)
    mastercopy.save("again", model, optimizer)
    train(model, optimizer)
    model(torch.arange(3))  # under FSDP2 this leaves gathered bf16 weights in place
    mastercopy.save("later", model, optimizer)
    return mastercopy.fp32_state_dict(model, optimizer)


@pytest.mark.parametrize("kind", ["ddp", "compile ddp half", "part", "fsdp"])
def test_any_nesting_of_wrappers_gives_the_same_files(kind):
    model = Tied()
    optimizer = adam_for(model)
    train(model, optimizer)
    mastercopy.save("plain", model, optimizer)
    for found in on_ranks(_wrapped, 2, kind):
        assert_same_tensors(found, weights("later") | {"head.weight": weights("later")["words.weight"]})
    assert_same_files("again", "plain")
    train(model, optimizer)
    torch.testing.assert_close(found, model.state_dict(), atol=2e-3, rtol=0)
    assert manifest("later")["widened"] == []


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "NAdam", "Adagrad", "Adamax"])
def test_other_optimizers_continue_exactly(name):
    def build(seed):
        model = Tied(seed)
        return model, getattr(torch.optim, name)(
            model.parameters(), lr=0.01, **({"momentum": 0.9} if name == "SGD" else {})
        )

    first, second = build(0), build(1)
    train(*first)
    mastercopy.save("one", *first)
    mastercopy.load("one", *second)
    train(*first)
    train(*second)
    assert_same_tensors(first[0].state_dict(), second[0].state_dict())


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_what_cannot_be_saved_is_refused_by_name():
    model = Tied()
    optimizer = torch.optim.Adafactor(model.parameters())
    train(model, optimizer)
    with pytest.raises(CheckpointError, match=r"words\.weight\.col_var"):
        mastercopy.save("one", model, optimizer)
    with pytest.raises(CheckpointError, match=r"count is a placeholder"):
        mastercopy.save("one", copy.deepcopy(model).to("meta"))
    model.count = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    with pytest.raises(CheckpointError, match="count is quantised"):
        mastercopy.save("one", model)
    model.count, model.norm.bias.data = torch.ones(2, dtype=torch.int8), torch.empty(0)
    with pytest.raises(CheckpointError, match=r"norm\.bias is an empty placeholder"):
        mastercopy.save("one", model)
    assert not Path("one").exists()


def _remembered(stage):
    model = Tied()
    wanted = copy.deepcopy(model.state_dict())
    mastercopy.remember_fp32(model)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
    }
    engine, *_ = zero.import_deepspeed().initialize(model=model, optimizer=adam_for(model), config=config)
    assert torch.equal(mastercopy.fp32_state_dict(engine)["frozen.weight"], wanted["frozen.weight"])
    mastercopy.restore_fp32(engine)
    assert_same_tensors(mastercopy.fp32_state_dict(engine), wanted)
    engine.backward(engine(torch.arange(11, device=engine.device)))
    engine.step()
    if stage in (1, 2):
        with pytest.raises(CheckpointError, match="Pass the engine"):
            mastercopy.fp32_state_dict(engine.module)
    elif stage:
        assert_same_tensors(mastercopy.fp32_state_dict(engine.module), mastercopy.fp32_state_dict(engine))


@pytest.mark.parametrize("stage", range(4))
def test_values_backed_up_before_an_engine_rounds_them_are_kept(stage):
    on_ranks(_remembered, 2, stage)

"""What we do not understand is refused by name when training starts."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mastercopy
import mpu
from mastercopy import CheckpointError
from mastercopy.live import zero
from mastercopy.live.zero import settings
from tests.support import quantizer
from tests.support.engines import Job, deepspeed_config, layers
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_files, assert_same_tensors, logged, pretrain, weights


def test_every_key_of_deepspeeds_zero_section_has_a_verdict():
    fields = zero.import_deepspeed().runtime.zero.config.DeepSpeedZeroConfig.model_fields
    known = settings.UNDERSTOOD_ZERO_KEYS | settings.REFUSED_ZERO_KEYS.keys()
    assert {name.removeprefix("stage3_") for name in fields} == known


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"zero_optimization": {"zenflow": {}}}, "zenflow"),
        ({"zero_optimization": {"mics_shard_size": 2}}, "mics_shard_size"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.device nvme"),
        ({"zero_optimization": {"offload_optimizer": {"super_offload": True}}}, "super_offload"),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 4}}}, "weight_quantization"),
        ({"expert_parallel": {"enabled": True}}, "expert_parallel"),
        ({"compile": {"deepcompile": True}}, "deepcompile"),
        ({"_comment": "mine", "wandb": {"enabled": True}, "zero_optimization": {"zenflow": None}}, None),
    ],
)
def test_settings_are_refused_by_name(config, name):
    assert [name in refusal for refusal in settings.refusals(config)] == [True] * bool(name)


def test_an_unknown_section_is_refused_only_where_deepspeed_may_act_on_it(monkeypatch):
    config = {"novelty": {"enabled": True}}
    assert not list(settings.refusals(config))
    monkeypatch.setattr(zero.import_deepspeed(), "__version__", "0.21.0")
    assert "novelty" in next(settings.refusals(config))


@pytest.mark.parametrize("quantised", [False, True])
def test_the_trainer_takes_zero_plus_plus_and_settings_that_do_nothing(quantised):
    plus_plus = {"stage": 3, "zero_hpz_partition_size": 2, "zero_quantized_weights": quantised}
    config = {"zero_optimization": plus_plus, "compile": {"deepcompile": True}, "mine": {"enabled": True}}
    Path("ds.json").write_text(json.dumps(config))
    flags = "--deepspeed --deepspeed_config ds.json --fp16 --loss-scale 64 --train-iters 4 --save-interval 2"
    assert "deepcompile in ds.json has no effect" in pretrain(flags, 2, quantizer.imitate).succeeded().output
    pretrain(f"{flags} --load ck/glm/2 --experiment-name resumed", 2, quantizer.imitate).succeeded()
    assert logged("resumed", "loss") == pytest.approx(logged("glm", "loss")[2:], rel=1e-3)
    if not quantised:
        assert_same_files("ck/resumed/4", "ck/glm/4")


def test_the_trainer_refuses_them_before_it_reads_its_data():
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2, "zenflow": {}}}))
    pretrain("--deepspeed --deepspeed_config ds.json --train-data absent.txt").refused("ds.json", "zenflow")


class Lookahead:
    def __init__(self, optimizer):
        self.optimizer, self.state = optimizer, {}


class Counting:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def state_dict(self):
        return self.optimizer.state_dict()


def _refused_at_the_start():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    deepspeed = zero.import_deepspeed()

    def engine_of(model, stage=0, **more):
        optimizer = torch.optim.AdamW(model.parameters())
        config = {"train_micro_batch_size_per_gpu": 1} if stage is None else deepspeed_config(stage)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **more)[0]

    def refused(message, *arguments):
        with pytest.raises(CheckpointError, match=message):
            mastercopy.restore_fp32(*arguments)
        with pytest.raises(CheckpointError, match=message):
            mastercopy.save("refused", *arguments)

    model = layers()
    adam = torch.optim.AdamW(model.parameters())
    refused("ZeroRedundancyOptimizer.optim", model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))
    refused("Lookahead.state", model, Lookahead(adam))
    mastercopy.save("counted", model, Counting(adam))
    theirs = type("FullyShardedDataParallel", (nn.Sequential,), {"__module__": "fairscale.nn"})
    refused("fairscale's FullyShardedDataParallel", nn.Sequential(theirs(model)))
    refused("Pass the FSDP wrapper", Job("fsdp1").module)

    experts = deepspeed.moe.layer.MoE(6, nn.Linear(6, 6), num_experts=2, ep_size=2)
    refused("expert parallelism.*ep_size 2", engine_of(nn.Sequential(experts), None))
    mpu.initialize_model_parallel(2)
    refused("mpu splits the model over 2", engine_of(layers(), mpu=mpu))
    for stages in (1, 2):
        pipeline = deepspeed.PipelineModule(list(layers()), num_stages=stages, loss_fn=nn.functional.mse_loss)
        if stages == 1:
            mastercopy.save("one-stage", engine_of(pipeline, None))
        else:
            refused("pipeline parallelism", engine_of(pipeline, None))
    dist.barrier()


def test_unknown_wrappers_and_parallelisms_are_refused_at_the_start():
    on_ranks(_refused_at_the_start, 2)
    assert not Path("refused").exists()
    assert_same_tensors(weights("one-stage"), weights("counted"))

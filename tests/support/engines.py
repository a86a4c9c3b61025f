"""A small model under each engine, in a loop of the test's own."""

import os

import torch
import torch.distributed as dist
from torch import nn

from fp16 import FP16_Module, FP16_Optimizer
from mastercopy.live import zero
from mastercopy.runtime.device import current_device, has_gpu, select_gpu


def join():
    if has_gpu():
        select_gpu(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu() else "gloo")


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 7), nn.Linear(7, 6)).to(current_device())


def deepspeed_config(stage, **more):
    settings = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 10, **more}
    return {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": settings}


class Job:
    """`engine` is ddp, fp16, fsdp1, fsdp2 or a ZeRO stage."""

    def __init__(self, engine, seed=0, module=None, optimizer=torch.optim.AdamW, **settings):
        self.module = self.model = layers(seed) if module is None else module
        self._is_deepspeed = isinstance(engine, int)
        if engine == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel

            self.model = FullyShardedDataParallel(self.module, device_id=current_device(), use_orig_params=True)
        elif engine == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.module, mesh=dist.init_device_mesh(current_device().type, (dist.get_world_size(),)))
        elif not self._is_deepspeed:
            self.model = nn.parallel.DistributedDataParallel(
                FP16_Module(self.module) if engine == "fp16" else self.module
            )
        self.optimizer = self.inner = optimizer(self.model.parameters(), lr=0.05)
        if engine == "fp16":
            self.optimizer = FP16_Optimizer(self.inner)
        if self._is_deepspeed:
            config = deepspeed_config(engine, **settings) | {"zero_allow_untested_optimizer": True}
            self.model, self.optimizer, *_ = zero.import_deepspeed().initialize(
                model=self.module, optimizer=self.inner, config=config
            )

    def loss(self):
        inputs = torch.linspace(-1, dist.get_rank() + 1, 24, device=current_device()).view(4, 6)
        return (self.model(inputs.bfloat16() if self._is_deepspeed else inputs).float() - 1).square().mean()

    def step(self):
        if self._is_deepspeed:
            self.model.backward(self.loss())
            self.model.step()
            return self
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
        return self

    def snapshot(self):
        """This rank's weights, masters and moments, wherever they lie."""
        weights = [getattr(each, "ds_tensor", each) for each in self.module.parameters()]
        state = [value for entries in self.inner.state.values() for value in entries.values()]
        tensors = [*weights, *self.inner.state, *state]
        return {index: each.detach().clone() for index, each in enumerate(tensors)}

"""LoRA: adding trainable low-rank adapters to frozen linear layers, and merging them into the weights."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from mastercopy.checkpoint.source import Source, View
from mastercopy.live.zero import is_partitioned
from model.backbone import Backbone, LoraConfig
from mpu.layers import Linear
from ops.dispatch import adapted_linear, dropout

_A, _B = ".lora_A.weight", ".lora_B.weight"  # as in PEFT's files


def is_adapter_tensor(name: str) -> bool:
    return name.endswith((_A, _B))


def add_adapters(model: Backbone, config: LoraConfig) -> None:
    for block in model.blocks():
        for name in config.layers:
            layer = block.get_submodule(name)
            layer.lora_A, layer.lora_B = _factors(layer, config.rank)
            layer.forward = partial(_forward, layer, config.scale, model.options.lora_dropout)


def _factors(layer: Any, rank: int) -> tuple[nn.Module, nn.Module]:
    """Build LoRA's A and B. The factor on the layer's sharded side is sharded too; the other is replicated."""
    inputs, outputs = layer.in_features, layer.out_features
    if isinstance(layer, mpu.RowParallelLinear):
        down = mpu.RowParallelLinear(inputs, rank, bias=False, input_is_parallel=True, init_method=None)
        return down, Linear(rank, outputs, bias=False)
    if isinstance(layer, mpu.ColumnParallelLinear):
        alike: dict[str, Any] = {"stride": layer.stride, "input_is_copied": layer.input_is_copied}
        up = mpu.ColumnParallelLinear(rank, outputs, bias=False, gather_output=False, init_method=None, **alike)
        return Linear(inputs, rank, bias=False, in_region=layer.input_is_copied), up
    return Linear(inputs, rank, bias=False), Linear(rank, outputs, bias=False)


def _forward(layer: Any, scale: float, probability: float, rows: Tensor) -> Tensor:
    drops = probability and layer.training
    is_whole = mpu.get_model_parallel_world_size() == 1
    # Check for ZeRO-3 first: under ZeRO-3, reading `lora_A.weight` would trigger an all-gather.
    if is_whole and not drops and not is_partitioned(layer.weight):
        output = adapted_linear(rows, layer.weight, layer.bias, layer.lora_A.weight, layer.lora_B.weight, scale)
        if output is not None:
            return output
    output = type(layer).forward(layer, rows)
    if drops:
        is_split = isinstance(layer, mpu.RowParallelLinear) and not is_whole
        with mpu.get_cuda_rng_tracker().fork() if is_split else nullcontext():
            rows = dropout(rows, probability)
    return output + layer.lora_B(scale * layer.lora_A(rows))


def initial_value(name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Initialise a LoRA factor as PEFT does. B is zero, so the adapted model starts equal to the base model."""
    if name.endswith(_B):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=rng)


class Base(View):
    """A view of a checkpoint without its adapters."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, {name for name in source.tensors if not is_adapter_tensor(name)})
        model = {key: value for key, value in source.record["model"].items() if key != "lora"}
        self.record = source.record | {"model": model}


class Merged(Base):
    """A view of a checkpoint with its adapters added to their layers' weights, in fp32."""

    def __init__(self, source: Source, config: LoraConfig) -> None:
        super().__init__(source)
        self._scale = config.scale
        self._layers = {f"{name.removesuffix(_A)}.weight" for name in source.tensors if name.endswith(_A)}
        self.widened = source.widened - self._layers

    def read(self, name: str) -> Tensor:
        weight = self.inner.read(name)
        if name not in self._layers:
            return weight
        layer = name.removesuffix(".weight")
        return weight + self._scale * (self.inner.read(layer + _B) @ self.inner.read(layer + _A))


def merged(source: Source) -> Source:
    config = LoraConfig.recorded(source.record.get("model", {}))
    return Merged(source, config) if config else source

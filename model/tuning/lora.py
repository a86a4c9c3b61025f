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
from model.tuning.token_rows import add_trained_rows
from mpu.layers import Linear
from ops.dispatch import adapted_linear, dropout

_A, _B = ".lora_A.weight", ".lora_B.weight"  # as in PEFT's files
_ROWS = ".lora_rows.weight"  # what is added to the rows of `LoraConfig.tokens` in a word table
_PLAIN_LAYERS = (nn.Linear, mpu.ColumnParallelLinear, mpu.RowParallelLinear)


def is_adapter_tensor(name: str) -> bool:
    return name.endswith((_A, _B, _ROWS))


def add_adapters(model: Backbone, config: LoraConfig) -> None:
    for block in model.blocks():
        layers: dict[str, Any] = dict(block.named_modules())
        for name in config.layers:
            layer = layers.get(name)
            if layer is not None and layer.weight.requires_grad:  # blocks may differ, and some layers are never used
                layer.lora_A, layer.lora_B = _factors(layer, config.rank, name in config.transposed)
                layer.forward = partial(_forward, layer, config.scale, model.options.lora_dropout)
    if config.tokens:
        add_trained_rows(model.word_tables(), config.tokens)


def _factors(layer: Any, rank: int, is_transposed: bool) -> tuple[nn.Module, nn.Module]:
    """Build LoRA's A and B. The factor on the layer's sharded side is sharded too; the other is replicated."""
    inputs, outputs = (layer.nx, layer.nf) if is_transposed else (layer.in_features, layer.out_features)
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
    if is_whole and not drops and type(layer) in _PLAIN_LAYERS and not is_partitioned(layer.weight):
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
    if name.endswith((_B, _ROWS)):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=rng)


class Base(View):
    """A view of a checkpoint without its adapters. The trained rows of its word tables are added to those."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, {name for name in source.tensors if not is_adapter_tensor(name)})
        self.config = LoraConfig.recorded(source.record["model"])
        model = {key: value for key, value in source.record["model"].items() if key != "lora"}
        self.record = source.record | {"model": model}
        self.widened = source.widened - _weights_with(_ROWS, source)

    def read(self, name: str) -> Tensor:
        weight = self.inner.read(name)
        rows = name.removesuffix(".weight") + _ROWS
        if self.config is None or rows not in self.inner.tensors:
            return weight
        return weight.index_add(0, torch.tensor(self.config.tokens), self.inner.read(rows))


class Merged(Base):
    """A view of a checkpoint with its adapters added to their layers' weights, in fp32."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._layers = _weights_with(_A, source)
        self.widened -= self._layers

    def read(self, name: str) -> Tensor:
        weight = super().read(name)
        if self.config is None or name not in self._layers:
            return weight
        layer = name.removesuffix(".weight")
        update = self.config.scale * (self.inner.read(layer + _B) @ self.inner.read(layer + _A))
        is_transposed = layer.endswith(tuple(f".{each}" for each in self.config.transposed))
        return weight + (update.T if is_transposed else update)


def _weights_with(suffix: str, source: Source) -> set[str]:
    return {f"{name.removesuffix(suffix)}.weight" for name in source.tensors if name.endswith(suffix)}


def factors_in(source: Source) -> list[str]:
    """Name the tensors that PEFT's file holds."""
    return [name for name in source.tensors if name.endswith((_A, _B))]


def merged(source: Source) -> Source:
    return Merged(source) if LoraConfig.recorded(source.record.get("model", {})) else source

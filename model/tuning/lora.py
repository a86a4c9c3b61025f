"""LoRA: adding trainable low-rank adapters to frozen linear layers, and merging them into the weights."""

from contextlib import nullcontext
from dataclasses import dataclass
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
        add_to_block(block, config, model.options.lora_dropout)
    if config.tokens:
        add_trained_rows(model.word_tables(), config.tokens)


def add_to_block(block: nn.Module, config: LoraConfig, dropout: float) -> None:
    layers: dict[str, Any] = dict(block.named_modules())
    for name in config.layers:
        layer = layers.get(name)
        if layer is not None and layer.weight.requires_grad:  # blocks may differ, and some layers are never used
            layer.lora_A, layer.lora_B = _factors(layer, config.rank, name in config.transposed)
            layer.forward = AdaptedForward(layer, config.scale, dropout)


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


@dataclass(eq=False)
class AdaptedForward:
    """The `forward` of a layer that has LoRA's factors."""

    layer: Any
    scale: float
    dropout: float

    def may_fuse(self) -> bool:
        """Return whether the layer and its factors may be computed as one operation."""
        layer = self.layer
        is_whole = mpu.get_model_parallel_world_size() == 1 and not is_partitioned(layer.weight)
        return is_whole and not (self.dropout and layer.training) and type(layer) in _PLAIN_LAYERS

    def __call__(self, rows: Tensor) -> Tensor:
        layer = self.layer
        if self.may_fuse():  # checked first: under ZeRO-3, reading `lora_A.weight` would trigger an all-gather
            factors = layer.lora_A.weight, layer.lora_B.weight
            if (output := adapted_linear(rows, layer.weight, layer.bias, *factors, self.scale)) is not None:
                return output
        return type(layer).forward(layer, rows) + self.update(rows)

    def update(self, rows: Tensor) -> Tensor:
        """Return what the factors add to the layer's output."""
        layer = self.layer
        if self.dropout and layer.training:
            is_split = isinstance(layer, mpu.RowParallelLinear) and mpu.get_model_parallel_world_size() > 1
            with mpu.get_cuda_rng_tracker().fork() if is_split else nullcontext():
                rows = dropout(rows, self.dropout)
        return layer.lora_B(self.scale * layer.lora_A(rows))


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

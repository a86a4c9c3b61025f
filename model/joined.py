"""Linear layers that read the same input, such as q, k and v, run as one product.

They stay layers of their own, so their tensors keep the names of Transformers' and PEFT's. Only their memory is joined.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from model.tuning.lora import AdaptedForward
from ops.dispatch import adapted_linear, linear
from ops.fused import SideBySide, side_by_side


def _lay_side_by_side(parameters: Sequence[Tensor]) -> None:
    """Move the parameters into one block of memory, in which their rows follow each other."""
    block = torch.cat([each.detach() for each in parameters])
    for parameter, rows in zip(parameters, block.split(list(map(len, parameters))), strict=True):
        parameter.data = rows


class JoinedLayers:
    """Calls its layers one by one, or after `join` as one. It owns no parameter."""

    def __init__(self, *layers: nn.Module) -> None:
        self._layers: Sequence[Any] = layers
        self._parts: dict[str, list[Tensor]] = {}  # each layer's parameter of that name, once they are joined
        self._adapter: AdaptedForward | None = None

    def join(self) -> None:
        """Join the layers, unless only some have LoRA. Their hooks no longer run, and their weights must stay put."""
        by_layer = [dict(layer.named_parameters()) for layer in self._layers]
        if any(each.keys() != by_layer[0].keys() for each in by_layer):
            return
        self._parts = {name: [each[name] for each in by_layer] for name in by_layer[0]}
        for parameters in self._parts.values():
            _lay_side_by_side(parameters)
        if isinstance(forward := self._layers[0].forward, AdaptedForward):
            self._adapter = forward
            # [outputs, layers, 1]: which layer each output belongs to
            self._owners = torch.block_diag(*(each.new_ones(len(each), 1) for each in self._parts["weight"]))[..., None]

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        """Return each layer's output, or one tensor that has them side by side."""
        if not self._parts:
            return [layer(rows) for layer in self._layers]
        weight, bias = self._joined("weight"), self._joined("bias") if "bias" in self._parts else None
        if not self._adapter:
            return [linear(rows, weight, bias)]
        if self._adapter.may_fuse():
            b = (self._joined("lora_B.weight")[:, None] * self._owners).flatten(1)  # the Bs are its diagonal's blocks
            output = adapted_linear(rows, weight, bias, self._joined("lora_A.weight"), b, self._adapter.scale)
            if output is not None:
                return [output]
        outputs = self._split(linear(rows, weight, bias))
        return [output + layer.forward.update(rows) for output, layer in zip(outputs, self._layers, strict=True)]

    def apart(self, rows: Tensor) -> Sequence[Tensor]:
        """Return each layer's output."""
        outputs = self(rows)
        return outputs if len(outputs) > 1 else self._split(outputs[0])

    def _joined(self, name: str) -> Tensor:
        parameters = self._parts[name]
        needs_autograd = parameters[0].requires_grad and torch.is_grad_enabled()
        return SideBySide.apply(*parameters) if needs_autograd else side_by_side(parameters)

    def _split(self, output: Tensor) -> Sequence[Tensor]:
        return output.split_with_sizes([each.shape[0] for each in self._parts["weight"]], 1)

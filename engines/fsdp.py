"""Training under PyTorch's FSDP2.

Each rank keeps a shard of every parameter in fp32, which is its master weight. FSDP rounds and gathers a block's
parameters while the block runs, and averages their gradients in fp32. This module scales the loss and clips.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import mpu
from arguments import Settings
from engines.engine import Engine
from engines.optimizers import ParamGroups, build_optimizer
from fp16.gradients import clip_factor
from mastercopy import MastercopyError
from mastercopy.live.dtensor import is_distributed, local_values
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device
from model.backbone import Backbone
from ops.dispatch import gradient_norms


class FSDPEngine(Engine):
    """Shards the weights, gradients and optimizer state over all ranks, or over each `--fsdp-shard-size` of them."""

    forward_is_collective = True

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        # FSDP gathers a block's weights in one dtype. If any layer needs fp32, all stay fp32 and are cast on use.
        if args.keeps_layers_in_fp32:
            self.weight_dtype = torch.float32
        self.gathered_dtype = self.weight_dtype

    @contextmanager
    def building(self) -> Iterator[None]:
        with super().building(), torch.device("meta"):
            yield

    def set_up(self, module: nn.Module, param_groups: ParamGroups | None) -> None:
        self.model = module
        backbone = unwrap(module)
        names = {parameter: name for name, parameter in backbone.named_parameters()}
        self._mesh = mpu.sharding_mesh(self.args.fsdp_shard_size)
        self._shard(backbone, trains=param_groups is not None)
        if param_groups is not None:
            shards = dict(backbone.named_parameters())  # sharding has replaced every parameter
            groups = [group | {"params": [shards[names[each]] for each in group["params"]]} for group in param_groups]
            self.optimizer = build_optimizer(groups, self.args, self.suits_apex)
            self._trained = {name: shard for name, shard in shards.items() if shard.requires_grad}

    def _shard(self, backbone: Any, trains: bool) -> None:
        """Shard a model that is on the meta device, and allocate this rank's shards."""
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        for name, parameter in backbone.named_parameters():
            if not parameter.dim():
                raise MastercopyError(f"--fsdp cannot shard {name}, which is a single number. Use --zero-stage 3.")
            if trains and parameter.is_floating_point():
                parameter.data = parameter.data.float()
        policy = MixedPrecisionPolicy(self.weight_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A rank's batch may leave a parameter unused. The rank must then send zeros, or the others would wait.
        sends_zeros = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # PyTorch 2.11 cannot
        if not (blocks := _separable_blocks(backbone)):
            ranks.log("Notice: this model's layers cannot be gathered one at a time, so --fsdp gathers all at once.")
        for unit in (*blocks, backbone):
            unit.register_forward_hook(_without_views)
            if not sends_zeros:
                unit.register_forward_hook(_start_gradients_at_zero)
            fully_shard(unit, mesh=self._mesh, mp_policy=policy)
        if sends_zeros:
            backbone.set_reduce_scatter_unused_params(True)
        backbone.register_forward_hook(_reshard_unless_training)
        backbone.to_empty(device=current_device())

    @contextmanager
    def microbatch(self, is_last: bool) -> Iterator[None]:
        # Every microbatch adds to the gradients' shards. Only the last one averages them over the model's copies.
        if self._mesh.ndim > 1:
            unwrap(self.model).set_requires_all_reduce(is_last)
        yield

    def backward(self, loss: Tensor) -> None:
        self.scaler.backward(loss.float())

    def _own_gradients(self) -> dict[str, Tensor]:
        """Return this rank's shards of the gradients, by name. A small parameter has none on the later ranks."""
        shards = {name: local_values(each.grad) for name, each in self._trained.items() if each.grad is not None}
        return {name: shard for name, shard in shards.items() if shard.numel()}

    def _scaled_norm(self) -> Tensor:
        self._gradients = self._own_gradients()
        if self._gradients:
            square = torch.stack(list(gradient_norms(list(self._gradients.values()), 2))).double().square().sum()
        else:
            square = torch.zeros((), dtype=torch.float64, device=current_device())
        dist.all_reduce(square, group=self._mesh.get_group("shard"))
        return square.sqrt()

    def _apply_gradients(self, scaled_norm: float, max_norm: float) -> float:
        gradients, self._gradients = self._gradients, {}
        scale = self.scaler.loss_scale
        norm = scaled_norm / scale
        if math.isfinite(norm):
            factor = clip_factor(norm, max_norm) / scale
            if gradients and factor != 1:
                torch._foreach_mul_(list(gradients.values()), factor)
            self.optimizer.step()
        self.scaler.update_scale(not math.isfinite(norm))
        if self.scaler.consecutive_overflows:  # autograd never sees a shard, and so runs none of its hooks
            for name, gradient in gradients.items():
                self._inspect(name, gradient)
        self.optimizer.zero_grad()
        return norm


def _separable_blocks(backbone: Backbone) -> list[nn.Module]:
    """Return the blocks that can be gathered alone: each has a forward pass, and shares no parameter with the rest."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    if not backbone.runs_hooks_of_blocks:
        return []
    everywhere = uses(backbone)
    runnable = [block for block in backbone.blocks() if type(block).forward is not nn.Module.forward]
    return [block for block in runnable if all(everywhere[each] == count for each, count in uses(block).items())]


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy any output that is a view. Editing a view in place would drop the hook that gathers for the backward."""
    return tree_map_only(Tensor, lambda each: each.clone() if each.requires_grad and each._is_view() else each, output)


def _start_gradients_at_zero(module: nn.Module, inputs: Any, output: Any) -> None:
    """Give each gathered parameter a gradient of zeros when the backward pass reaches its block."""
    gathered = [each for each in module.parameters() if each.requires_grad and not is_distributed(each)]

    def start(_: Any) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    outputs = [each for each in tree_leaves(output) if isinstance(each, Tensor) and each.requires_grad]
    torch.autograd.graph.register_multi_grad_hook(outputs, start, mode="any")


def _reshard_unless_training(backbone: Any, *_: Any) -> None:
    """Free the weights outside the blocks. FSDP keeps them for a backward pass, and would miss a load before it."""
    if not torch.is_grad_enabled():
        backbone.reshard()

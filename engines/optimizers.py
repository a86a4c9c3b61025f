"""Building a run's optimizer, and dividing a model's parameters into its groups."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from arguments.settings import MUON
from engines.muon import Matrix, Muon
from mastercopy import MastercopyError
from mastercopy.formats.glm_names import HEAD_PREFIXES
from mastercopy.live.notes import split_of
from mastercopy.live.wrappers import is_a, unwrap
from model.backbone import Backbone
from model.registry import FAMILIES
from mpu.layers import Linear
from ops.dispatch import adam_kernel, apex_kernel

# Optimizer parameter groups. A group's optional "lr_scale" multiplies the scheduled learning rate.
ParamGroups = Iterable[dict[str, Any]]

_LINEAR_LAYERS = nn.Linear, Linear, mpu.ColumnParallelLinear, mpu.RowParallelLinear
_PYTORCH_NORMS = nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase


def parameter_groups(model: nn.Module, head_lr_scale: float = 1, optimizer: str = "adam") -> list[dict[str, Any]]:
    """Split the trainable parameters into two groups: decayed weights, then undecayed biases and norms.

    Norm layers are recognised by class: PyTorch's norms, and each model family's `norm_layers`.
    A classifier head with a rate of its own gets two more groups. For Muon, its matrices get a last one.
    """
    module = unwrap(model)
    matrices = _matrices(module) if optimizer == MUON else {}
    norms = (*_PYTORCH_NORMS, *(kind for family in FAMILIES.values() for kind in family.norm_layers))
    norms += module.own_norms() if isinstance(module, Backbone) else ()
    named = module.state_dict(keep_vars=True) if head_lr_scale != 1 else {}  # these names are the same in all families
    head = {tensor for name, tensor in named.items() if name.startswith(HEAD_PREFIXES)}
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for is_head, is_decayed in product((False, True) if head else (False,), (True, False)):
        settings = ({} if is_decayed else {"weight_decay": 0.0}) | ({"lr_scale": head_lr_scale} if is_head else {})
        groups[is_head, is_decayed] = {"params": [], **settings}
    for name, parameter in module.named_parameters():
        path, _, attribute = name.rpartition(".")
        is_decayed = attribute != "bias" and not isinstance(module.get_submodule(path), norms)
        if parameter.requires_grad and parameter not in matrices:
            groups[parameter in head, is_decayed]["params"].append(parameter)
    if optimizer == MUON:
        return [*groups.values(), {"params": list(matrices), "matrices": list(matrices.values())}]
    return list(groups.values())


def _matrices(model: Any) -> dict[Tensor, Matrix]:
    """Return the trained weights of the linear layers and experts in a model's blocks, LoRA's factors among them."""
    matrices = {}
    for block in model.blocks():
        for name, weight in block.named_parameters():
            layer = block.get_submodule(name.rpartition(".")[0])
            is_linear = isinstance(layer, _LINEAR_LAYERS) or is_a(layer, "transformers", "Conv1D")
            if weight.requires_grad and (weight.dim() == 2 if is_linear else weight.dim() == 3 and "experts" in name):
                parts = layer.stride if isinstance(layer, mpu.ColumnParallelLinear) else 1
                matrices[weight] = Matrix(parts, split_of(weight))
    if not matrices:
        raise MastercopyError("--optimizer muon is for the matrices in a model's layers, and none is trained. Drop it.")
    return matrices


def _adam_settings(args: Settings) -> dict[str, Any]:
    betas = args.adam_beta1, args.adam_beta2
    return {"lr": args.lr, "betas": betas, "eps": args.adam_eps, "weight_decay": args.weight_decay}


def _with_kernels(groups: ParamGroups, args: Settings) -> list[dict[str, Any]]:
    """Choose the kernel of each group that names none. As for PyTorch, a script may pass bare parameters."""
    listed: list[Any] = list(groups)
    listed = listed if listed and isinstance(listed[0], dict) else [{"params": listed}]
    for group in listed:
        group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        group |= adam_kernel(group["params"], args.is_rank_invariant) | group
    return listed


def _adam(groups: ParamGroups, args: Settings, may_use_apex: bool) -> torch.optim.Optimizer:
    if apex := may_use_apex and apex_kernel("FusedAdam"):
        return apex(groups, **_adam_settings(args))
    return torch.optim.AdamW(_with_kernels(groups, args), **_adam_settings(args))


def _muon(groups: ParamGroups, args: Settings, may_use_apex: bool) -> torch.optim.Optimizer:
    groups = _with_kernels(groups, args)
    if not any("matrices" in group for group in groups):
        raise MastercopyError("--optimizer muon must know the model's layers. Call setup_model_and_optimizer.")
    return Muon(groups, args.is_rank_invariant, **_adam_settings(args))


_OPTIMIZERS: dict[str, Callable[[ParamGroups, Settings, bool], torch.optim.Optimizer]] = {"adam": _adam, MUON: _muon}


def build_optimizer(groups: ParamGroups, args: Settings, may_use_apex: bool) -> torch.optim.Optimizer:
    """Build the optimizer that `--optimizer` names, with the flags' settings."""
    return _OPTIMIZERS[args.optimizer](groups, args, may_use_apex)

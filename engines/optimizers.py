"""Building a run's optimizer, and dividing a model's parameters into its groups."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from torch import nn

from arguments import Settings
from mastercopy.formats.glm_names import HEAD_PREFIXES
from mastercopy.live.wrappers import unwrap
from model.backbone import Backbone
from model.registry import FAMILIES
from ops.dispatch import adamw

# Optimizer parameter groups. A group's optional "lr_scale" multiplies the scheduled learning rate.
ParamGroups = Iterable[dict[str, Any]]

_PYTORCH_NORMS = nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase


def parameter_groups(model: nn.Module, head_lr_scale: float = 1) -> list[dict[str, Any]]:
    """Split the trainable parameters into two groups: decayed weights, then undecayed biases and norms.

    Norm layers are recognised by class: PyTorch's norms, and each model family's `norm_layers`.
    A classifier head with a rate of its own gets two more groups.
    """
    module = unwrap(model)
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
        if parameter.requires_grad:
            groups[parameter in head, is_decayed]["params"].append(parameter)
    return list(groups.values())


def _adam(groups: ParamGroups, args: Settings, may_use_apex: bool) -> torch.optim.Optimizer:
    settings = {"lr": args.lr, "eps": args.adam_eps, "weight_decay": args.weight_decay}
    return adamw(may_use_apex, args.is_rank_invariant)(groups, betas=(args.adam_beta1, args.adam_beta2), **settings)


_OPTIMIZERS: dict[str, Callable[[ParamGroups, Settings, bool], torch.optim.Optimizer]] = {"adam": _adam}


def build_optimizer(groups: ParamGroups, args: Settings, may_use_apex: bool) -> torch.optim.Optimizer:
    """Build the optimizer that `--optimizer` names, with the flags' settings."""
    return _OPTIMIZERS[args.optimizer](groups, args, may_use_apex)

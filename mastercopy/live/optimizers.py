"""What we know of optimizers: which state each kind keeps, and whether a wrapper keeps any of its own."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mastercopy.live.wrappers import OptimizerWrapper, is_a, optimizer_layers

# Arguments of PyTorch's optimizers that add state, with the key that each adds.
SWITCHES = {"amsgrad": "max_exp_avg_sq", "momentum": "momentum_buffer", "centered": "grad_avg"}
_ADAM_NAMES = re.compile(r"(Fused|DeepSpeedCPU)Adam")


def class_name(optimizer: Any) -> str:
    return type(optimizer).__name__


def pytorch_base(optimizer: Any) -> type | None:
    """The optimizer of PyTorch's that this is, or derives from."""
    bases = [base for base in type(optimizer).__mro__ if base.__module__.startswith("torch.optim.")]
    return bases[0] if len(bases) > 1 else None


def expected_keys(optimizer: Any, group: dict[str, Any]) -> frozenset[str] | None:
    """The state that a step leaves for a parameter of this group, or None if we do not know the optimizer."""
    if _ADAM_NAMES.fullmatch(class_name(optimizer)):
        return frozenset({"step", "exp_avg", "exp_avg_sq"})
    base = pytorch_base(optimizer)
    if base in (None, torch.optim.LBFGS, torch.optim.SparseAdam):
        return None
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return None
    return _keys_after_a_step(base, **{key: group[key] for key in SWITCHES if key in optimizer.defaults})


@cache
def _keys_after_a_step(kind: type, **switches: Any) -> frozenset[str]:
    parameter = torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    optimizer = kind([parameter], **switches)
    optimizer.step()
    return frozenset(key for key, value in optimizer.state[parameter].items() if value is not None)


def state_out_of_reach(given: Any, innermost: Any) -> Iterator[str]:
    """Names for what the optimizer or its wrappers keep outside the innermost one's `state` and `param_groups`.

    It needs no step to have been taken.
    """
    if innermost is not None and not (hasattr(innermost, "param_groups") and hasattr(innermost, "state")):
        yield f"all that {class_name(innermost)} holds, as it is no PyTorch optimizer"
        return
    for layer in dict.fromkeys([*optimizer_layers(given), *optimizer_layers(innermost)]):
        if not _is_understood_wrapper(layer):
            yield from (f"{class_name(layer)}.{name}" for name in _own_state(layer, innermost))


def _is_understood_wrapper(layer: Any) -> bool:
    return (
        isinstance(layer, OptimizerWrapper)
        or is_a(layer, "accelerate", "AcceleratedOptimizer")
        or is_a(layer, "deepspeed", "DeepSpeedOptimizer", "DeepSpeedZeRoOffload")
    )


def _own_state(layer: Any, innermost: Any) -> Iterator[str]:
    state = getattr(innermost, "state", None)
    for name, value in vars(layer).items():
        if name == "optimizer" or value is state or name in ("param_groups", "defaults"):
            continue
        leaves = tree_leaves(value)
        has_optimizer = any(isinstance(leaf, Optimizer) and leaf.state is not state for leaf in leaves)
        # A wrapper's tensors are slow weights or the like. An optimizer's own may be scratch space.
        has_tensors = any(isinstance(leaf, Tensor) and not leaf.requires_grad for leaf in leaves)
        if has_optimizer or (layer is not innermost and (has_tensors or name == "state")):
            yield name
            return
    if getattr(type(layer), "state_dict", Optimizer.state_dict) is not Optimizer.state_dict:
        try:
            saved = layer.state_dict()
        except (KeyError, RuntimeError):  # under ZeRO-3 it cannot list its parameters between steps
            return
        yield from (key for key, value in saved.items() if not _is_in(key, value))


def _is_in(key: str, value: Any) -> bool:
    """Whether an entry of a `state_dict` is the plain optimizer's, or nests just that."""
    return key in ("state", "param_groups") or (isinstance(value, dict) and value.keys() == {"state", "param_groups"})

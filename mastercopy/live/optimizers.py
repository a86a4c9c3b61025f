"""Finding which state an optimizer keeps, and wrapping several optimizers as one."""

import inspect
import re
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from mastercopy.errors import Unsupported
from mastercopy.live.wrappers import OptimizerWrapper, is_a, optimizer_layers

# Arguments of PyTorch's optimizers that add state, with the key that each adds.
OPTIONAL_STATE_KEYS = {"amsgrad": "max_exp_avg_sq", "momentum": "momentum_buffer", "centered": "grad_avg"}
_ADAM_NAMES = re.compile(r"(Fused|DeepSpeedCPU)Adam")


def pytorch_base(optimizer: Any) -> type | None:
    """Return the nearest `torch.optim` class that `optimizer` is an instance of, or None if that is `Optimizer`."""
    bases = [base for base in type(optimizer).__mro__ if base.__module__.startswith("torch.optim.")]
    return bases[0] if len(bases) > 1 else None


def expected_keys(optimizer: Any, group: dict[str, Any]) -> frozenset[str] | None:
    """Return the state keys that a step creates for a parameter of this group, or None for an unknown optimizer."""
    if _ADAM_NAMES.fullmatch(type(optimizer).__name__):
        return frozenset({"step", "exp_avg", "exp_avg_sq"})
    base = pytorch_base(optimizer)
    if base in (None, torch.optim.LBFGS, torch.optim.SparseAdam):
        return None
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return None
    return _keys_after_a_step(base, **{key: group[key] for key in OPTIONAL_STATE_KEYS if key in optimizer.defaults})


@cache
def _keys_after_a_step(kind: type, **switches: Any) -> frozenset[str]:
    return _step_a_dummy(kind, (2, 2), switches)


def _step_a_dummy(kind: type, shape: tuple[int, ...], settings: dict[str, Any]) -> frozenset[str]:
    parameter = torch.ones(shape, dtype=torch.float32, device="cpu", requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    optimizer = kind([parameter], **settings)
    optimizer.step()
    return frozenset(key for key, value in optimizer.state[parameter].items() if value is not None)


def keys_for_shape(optimizer: Any, group: dict[str, Any], shape: tuple[int, ...]) -> frozenset[str] | None:
    """Step a dummy parameter of `shape` and return its state keys, or None if the optimizer fails on the dummy.

    Keys can depend on the shape: Adafactor factors a matrix's moments, but not the moments of ZeRO's flat vector.
    """
    try:
        accepted = inspect.signature(type(optimizer)).parameters
        settings = {key: group[key] for key in optimizer.defaults if key in accepted}
        with torch.random.fork_rng(devices=[]):
            return _step_a_dummy(type(optimizer), shape, settings)
    except Exception:  # a third-party optimizer may need a GPU or a closure
        return None


def unreachable_state(given: Any, innermost: Any) -> Iterator[str]:
    """Yield the names of state that is kept outside the innermost optimizer's `state` and `param_groups`.

    `given` is the optimizer with all its wrappers. This works before the first step, too.
    """
    if isinstance(given, OptimizerList):
        for each, inner in zip(given.given, given.innermost, strict=True):
            yield from unreachable_state(each, inner if innermost is given else innermost)  # an engine replaces `inner`
        return
    if innermost is not None and not (hasattr(innermost, "param_groups") and hasattr(innermost, "state")):
        yield f"all that {type(innermost).__name__} holds, as it is not a PyTorch optimizer"
        return
    for layer in dict.fromkeys([*optimizer_layers(given), *optimizer_layers(innermost)]):
        is_known = isinstance(layer, OptimizerWrapper) or is_a(layer, "accelerate", "AcceleratedOptimizer")
        if not (is_known or is_a(layer, "deepspeed", "DeepSpeedOptimizer", "DeepSpeedZeRoOffload")):
            yield from (f"{type(layer).__name__}.{name}" for name in _own_state(layer, innermost))


def _own_state(layer: Any, innermost: Any) -> Iterator[str]:
    """Yield the attributes or `state_dict` keys in which `layer`, an optimizer or its wrapper, keeps extra state."""
    state = getattr(innermost, "state", None)
    for name, value in vars(layer).items():
        if name == "optimizer" or value is state or name in ("param_groups", "defaults"):
            continue
        leaves = tree_leaves(value)
        has_optimizer = any(isinstance(leaf, Optimizer) and leaf.state is not state for leaf in leaves)
        # Tensors count as state only on a wrapper, like Lookahead's slow weights. On an optimizer they may be scratch.
        has_tensors = any(isinstance(leaf, Tensor) and not leaf.requires_grad for leaf in leaves)
        if has_optimizer or (layer is not innermost and (has_tensors or name == "state")):
            yield name
            return
    if getattr(type(layer), "state_dict", Optimizer.state_dict) is not Optimizer.state_dict:
        try:
            saved = layer.state_dict()
        except (KeyError, RuntimeError):  # under ZeRO-3 an optimizer cannot list its parameters between steps
            return
        for key, value in saved.items():
            nests_plain_state = isinstance(value, dict) and value.keys() == {"state", "param_groups"}
            if key not in ("state", "param_groups") and not nests_plain_state:
                yield key


class OptimizerList:
    """Several optimizers, such as Muon and AdamW, presented as one. Their groups and state are shared, not copied."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.given = list(optimizers)
        if wrong := [each for each in optimizers if not hasattr(each, "param_groups")]:
            raise Unsupported(f"the list of optimizers holds a {type(wrong[0]).__name__}, which is not one.")
        self.innermost = [[*optimizer_layers(each)][-1] for each in optimizers]
        self.param_groups: list[dict[str, Any]] = []
        self._owners: dict[int, Any] = {}  # maps the id of a group or a parameter to its optimizer
        for given, optimizer in zip(self.given, self.innermost, strict=True):
            if any(is_a(layer, "deepspeed", "DeepSpeedOptimizer") for layer in optimizer_layers(given)):
                raise Unsupported("a DeepSpeed engine has one optimizer. Pass that alone, and not in a list of others.")
            for group in optimizer.param_groups:
                self._add(group, optimizer)
        self.state = _StateOfAll(self)

    def _add(self, group: dict[str, Any], optimizer: Any) -> None:
        if shared := [param for param in group["params"] if id(param) in self._owners]:
            raise Unsupported(
                f"two optimizers of the list train the same parameter, of shape {list(shared[0].shape)}, and a "
                "checkpoint holds one state for it. Save the model once with each of them, to two paths."
            )
        self.param_groups.append(group)
        self._owners |= {id(each): optimizer for each in (group, *group["params"])}

    def owner(self, group_or_param: Any) -> Any:
        """Return the optimizer that owns a parameter group, a parameter or any other key of an optimizer's `state`."""
        holders = (each for each in self.innermost if group_or_param in each.state)
        return self._owners.get(id(group_or_param)) or next(holders)


class _StateOfAll(MutableMapping[Any, Any]):
    def __init__(self, optimizers: OptimizerList) -> None:
        self._owner = optimizers.owner
        self._states = [each.state for each in optimizers.innermost]

    def __getitem__(self, param: Any) -> Any:
        return self._owner(param).state[param]

    def __setitem__(self, param: Any, state: Any) -> None:
        self._owner(param).state[param] = state

    def __delitem__(self, param: Any) -> None:
        del self._owner(param).state[param]

    def __iter__(self) -> Iterator[Any]:
        return (param for state in self._states for param in state)

    def __len__(self) -> int:
        return sum(map(len, self._states))

    def get(self, param: Any, default: Any = None) -> Any:
        return self._owner(param).state.get(param, default)  # `state` is a defaultdict: indexing adds an entry


def as_one(optimizer: Any) -> Any:
    if isinstance(optimizer, list | tuple):
        return OptimizerList(optimizer) if len(optimizer) > 1 else as_one(next(iter(optimizer), None))
    if isinstance(optimizer, Iterable) and not hasattr(optimizer, "param_groups"):
        raise Unsupported(f"the optimizer is a {type(optimizer).__name__}. Give one optimizer, or a list of them.")
    return optimizer

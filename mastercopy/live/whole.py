"""Context managers that temporarily put unsharded tensors into a sharded module, for code unaware of sharding."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import replacing

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks")
_ENGINES = ("deepspeed.", "torch.distributed.fsdp.")


@contextmanager
def holding(state: LiveState, value_of: Callable[[str], Tensor]) -> Iterator[Any]:
    """Yield the unwrapped module, with each tensor temporarily replaced by `value_of(name)`.

    DeepSpeed's and FSDP's hooks are removed inside the block, so using the module starts no collective.
    """
    stand_ins: dict[Tensor, Tensor] = {}
    for name in state.tensors:
        live = state.tensor(name)
        value = value_of(name)
        stand_ins[live] = nn.Parameter(value, live.requires_grad) if isinstance(live, nn.Parameter) else value
    with state.unwrapped(), ExitStack() as stack:
        for layer in state.module.modules():
            hooks = {kind: _without_engines(vars(layer)[kind]) for kind in _HOOKS}
            stack.enter_context(replacing(layer, **hooks))
            for table in (layer._parameters, layer._buffers):
                swapped = {key: live for key, live in table.items() if live in stand_ins}
                stack.callback(table.update, swapped)
                table.update({key: stand_ins[live] for key, live in swapped.items()})
        yield state.module


def _without_engines(hooks: dict[int, Any]) -> dict[int, Any]:
    kept = {key: hook for key, hook in hooks.items() if not str(getattr(hook, "__module__", "")).startswith(_ENGINES)}
    return OrderedDict(kept) if len(kept) < len(hooks) else hooks


@contextmanager
def whole_module(state: LiveState, names: Container[str], on_this_rank: bool) -> Iterator[Any]:
    """Yield the unwrapped module with unsharded fp32 CPU copies of `names`, and its other tensors on the meta device.

    Every rank must enter. If `on_this_rank` is False, the rank only joins the gathers and gets the module unchanged.
    """
    if not on_this_rank:
        for name in state.tensors:
            if name in names:
                state.read(name)
        yield state.module
        return

    def value_of(name: str) -> Tensor:
        if name in names:
            return state.read(name).to("cpu", copy=True)
        return torch.empty(state.tensors[name].shape, dtype=state.tensors[name].dtype, device="meta")

    with holding(state, value_of) as module:
        yield module

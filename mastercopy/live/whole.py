"""Letting code that knows nothing of sharding see a module with whole tensors."""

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
    """Gives the bare module, which inside the block holds other tensors and starts no engine's collective."""
    values: dict[Tensor, Tensor] = {}
    for name in state.tensors:
        live, value = state.tensor(name), value_of(name)
        values[live] = nn.Parameter(value, live.requires_grad) if isinstance(live, nn.Parameter) else value
    with state.unwrapped(), ExitStack() as stack:
        for layer in state.module.modules():
            hooks = {kind: _without_engines(vars(layer)[kind]) for kind in _HOOKS}
            stack.enter_context(replacing(layer, **hooks))
            for table in (layer._parameters, layer._buffers):
                swapped = {key: live for key, live in table.items() if live in values}
                stack.callback(table.update, swapped)
                table.update({key: values[live] for key, live in swapped.items()})
        yield state.module


def _without_engines(hooks: dict[int, Any]) -> dict[int, Any]:
    kept = {
        key: hook for key, hook in hooks.items() if not (getattr(hook, "__module__", "") or "").startswith(_ENGINES)
    }
    return OrderedDict(kept) if len(kept) < len(hooks) else hooks


@contextmanager
def whole_module(state: LiveState, names: Container[str], on_this_rank: bool) -> Iterator[Any]:
    """The bare module with fp32 copies of `names` on the CPU, and its other tensors on the meta device.

    All ranks enter. A rank that is not to have the copies gets the module as it is.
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

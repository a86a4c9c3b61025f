"""Keeping replicas in sync. A replica is a parameter of which every tensor-parallel rank holds a full copy.

Each rank computes a replica's gradient by itself, and on GPUs the results differ in their last bits.
So the first rank broadcasts its gradient. Weights and optimizer state then stay bit-identical.
An average would also change the bits of gradients that are already equal.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mastercopy.runtime.device import current_device

_group: Any = None
# Maps a replicated parameter to its gradient hook's handle, or to None if the optimizer does the broadcast.
_hooks = WeakIdKeyDictionary()


def set_group(group: Any) -> None:
    """Set the tensor-parallel process group. Pass None if the model is not sharded."""
    global _group
    _group = group


def get_group() -> Any:
    return _group


def is_replica(parameter: Tensor) -> bool:
    """Return whether a parameter is replicated across tensor-parallel ranks. `model_parallel` marks a shard."""
    return _group is not None and not getattr(parameter, "model_parallel", False)


def share(grads: Sequence[Tensor]) -> None:
    """Broadcast `grads` in place from the first tensor-parallel rank. Every rank of the group must call this."""
    grads = [grad for grad in grads if grad.numel()]
    if _group is None or not grads:
        return
    # An offloaded optimizer keeps its gradients on the CPU, and NCCL can send only GPU tensors.
    flat = torch.cat([grad.reshape(-1) for grad in grads]).to(current_device())
    dist.broadcast(flat, group=_group, group_src=0)
    if dist.get_rank(_group) > 0:
        parts = flat.to(grads[0].device).split([grad.numel() for grad in grads])
        torch._foreach_copy_(grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])


def share_in_backward(parameters: Iterable[Tensor]) -> None:
    """Add backward hooks that broadcast replicated parameters' gradients, unless their optimizer does so.

    This works with a script's own optimizer or engine, and costs a broadcast for each tensor.
    """
    if _group is None:
        return
    for parameter in parameters:
        if parameter.requires_grad and is_replica(parameter) and parameter not in _hooks:
            _hooks[parameter] = parameter.register_hook(_shared_copy)


def leave_to_optimizer(parameters: Iterable[Tensor]) -> None:
    """Exempt parameters from `share_in_backward`, because their optimizer calls `share` before each update."""
    for parameter in filter(is_replica, parameters):
        if hook := _hooks.get(parameter):
            hook.remove()
        _hooks[parameter] = None


def _shared_copy(grad: Tensor) -> Tensor:
    grad = grad.clone()  # autograd may hand the same tensor to other nodes
    share([grad])
    return grad

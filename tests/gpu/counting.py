"""The counters of `tests/standin/counts.py`, on whichever device this rank has.

On a real GPU, PyTorch's sync debug mode reports the waits, and a dispatch mode sees the operators.
"""

import warnings
from functools import cache

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import standin
from tests.standin import counts

_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_local_scalar_dense"}
_ATTENTION = {
    "_scaled_dot_product_cudnn_attention": "cudnn",
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_flash_attention_forward": "varlen",
}


@cache
def start():
    """Return the counters, which count from now on."""
    if not standin.is_installed():
        _count_waits()
        _Operators().__enter__()
    return counts


def is_pinned(tensor):
    if not standin.is_installed():
        return tensor.is_pinned()
    from tests.standin import tensors

    return tensors.is_pinned(tensor)


def _count_waits():
    show, synchronize = warnings.showwarning, torch.cuda.synchronize

    def count_or_show(message, *where):
        if "called a synchronizing CUDA operation" in str(message):
            counts.waits[counts.caller()] += 1
        else:
            show(message, *where)

    def counted(*args):
        """The debug mode does not report a wait for the whole device."""
        counts.waits[counts.caller()] += 1
        synchronize(*args)

    warnings.filterwarnings("always", "called a synchronizing CUDA operation")
    warnings.showwarning, torch.cuda.synchronize = count_or_show, counted
    torch.cuda.set_sync_debug_mode("warn")


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, tensors = func.overloadpacket.__name__, _tensors(args, kwargs | {"out": None}, result)
        if all(each.is_cpu for each in tensors):
            if func.namespace == "c10d" and dist.get_world_size() > 1:
                counts.host_rounds[counts.caller()] += 1
        elif not (func.is_view or name in _NO_LAUNCH):
            counts.launches[name] += 1
            counts.touch(name, tensors)
            if name in _ATTENTION:
                counts.attention[_ATTENTION[name]] += 1
            if name in ("copy_", "_to_copy") and (kwargs.get("non_blocking") or args[2:] == (True,)):
                source = args[name == "copy_"]
                if source.is_cpu and not source.is_pinned():
                    counts.unpinned_copies[counts.caller()] += 1
        return result

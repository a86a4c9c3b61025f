"""Tensors on the stand-in device are plain `torch.Tensor`s, whose storage is a CPU tensor's."""

import torch
from torch import Tensor

from tests.standin.runtime import DEVICE, NAME, memory

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# DeepSpeed patches `torch.empty` while it builds a model.
_empty, _set_storage = torch.empty, torch.ops.aten.set_.source_Storage_storage_offset
_HOST = torch.device("cpu")
_SCALARS = {int, float, bool, type(None), torch.dtype, torch.device, torch.Size}


def on_device(value):
    return isinstance(value, Tensor) and not value.is_cpu and value.device.type == NAME


def pin(tensor, *_):
    """A copy of a host tensor that counts as page-locked."""
    if not is_pinned(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().is_page_locked = True
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def to_host(tensor):
    """The same memory, as a CPU tensor."""
    if not on_device(tensor):
        return tensor
    view = _empty(0, dtype=tensor.dtype, device=_HOST)
    return view.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_device(host, into=None):
    """The same memory, as a tensor on the device: a new one, or `into`."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    storage = _storage_over(host.untyped_storage())
    _set_storage.redispatch(CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _storage_over(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host, storage.allocation = host, _Allocation(host.nbytes())
    return storage


def allow_resizing():
    """FSDP frees a storage and later allocates it again, under the same tensors.

    Here the memory stays, and is filled with NaN so that a read of it shows.
    """
    resize, nbytes = torch.UntypedStorage.resize_, torch.UntypedStorage.nbytes

    def resize_in_place(storage, size):
        if not hasattr(storage, "host"):
            return resize(storage, size)
        if size > storage.host.nbytes():
            raise RuntimeError("the stand-in cannot grow a storage past its first size")
        storage.host[min(size, storage.allocation.size) :].fill_(255)
        storage.allocation = _Allocation(size)
        return storage

    def size_in_use(storage):
        return storage.allocation.size if hasattr(storage, "allocation") else nbytes(storage)

    torch.UntypedStorage.resize_ = resize_in_place
    torch.UntypedStorage.nbytes = torch.UntypedStorage.size = size_in_use


class _Allocation:
    def __init__(self, size):
        self.size, self._memory = size, memory
        memory.allocated += size
        memory.peak = max(memory.peak, memory.allocated)

    def __del__(self):
        self._memory.allocated -= self.size


def map_tensors(function, value):
    """For an operator's arguments and results. PyTorch's own `tree_map` would double the cost of a small kernel."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, each) for each in value]
    if isinstance(value, tuple):
        return tuple([map_tensors(function, each) for each in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found

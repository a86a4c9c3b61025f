"""Other people's code says `torch.cuda`, `.cuda()` and `device="cuda"`. These lead to the stand-in too."""

import functools
import warnings

import torch
import torch.utils._device

from tests.standin.runtime import DEVICE, FUNCTIONS
from tests.standin.tensors import on_device, pin, to_host


def _translated(value):
    names_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return DEVICE if names_cuda else value


def _translating(function):
    @functools.wraps(function)
    def call(*args, **keywords):
        return function(*map(_translated, args), **{name: _translated(value) for name, value in keywords.items()})

    return call


def _pinning(to):
    """PyTorch pins the result of a copy to the host that does not wait, with an allocator that the stand-in lacks."""

    @functools.wraps(to)
    def call(tensor, *args, **keywords):
        if keywords.get("non_blocking") and args == ("cpu",) and on_device(tensor):
            return pin(to_host(tensor).clone())
        return to(tensor, *args, **keywords)

    return call


def _allocate(operator, *args, **keywords):
    return operator(*args, **keywords | {"device": DEVICE})


def register():
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(FUNCTIONS)
    torch.utils._device._device_constructors()  # `with torch.device(...)` must remember the real `torch.tensor`
    torch.tensor, torch.as_tensor = _translating(torch.tensor), _translating(torch.as_tensor)
    torch.Tensor.to = _pinning(_translating(torch.Tensor.to))
    torch.Tensor.cuda = lambda tensor, device=None, non_blocking=False: tensor.to(DEVICE, non_blocking=non_blocking)
    torch.Tensor.pin_memory = pin
    torch.Tensor.record_stream = lambda *_: None
    # Every other factory allocates through one of these two.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # on a CUDA build, they replace its own
        for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            library.impl(operator, functools.partial(_allocate, operator), "CUDA", allow_override=True)
    return library

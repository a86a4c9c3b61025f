"""Our Triton kernels on the stand-in. They run in Triton's interpreter, which shows each load and store."""

import importlib
import inspect
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tests.standin import counts
from tests.standin.tensors import map_tensors, on_device, tensors_in, to_host

_addressed = WeakIdKeyDictionary()


@cache
def _builtins(owner):
    """What the interpreter replaces in a module or class of Triton's. It would look for them at each launch."""
    return inspect.getmembers(owner, importlib.import_module("triton.language.core").is_builtin)


def _last_address(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + last * tensor.element_size()


def _require_device(tensors):
    if not all(map(on_device, tensors)):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")


def addresses_of(tensors):
    """A kernel that finds these addresses in a table may use the tensors, for as long as they live."""
    _require_device(tensors)
    assert all(each.is_contiguous() for each in tensors)
    _addressed.update((each, None) for each in tensors)
    return [to_host(each).data_ptr() for each in tensors]


def launch(kernel, grid, *arguments, **constants):
    _require_device(tensors_in(arguments))
    counts.launches[kernel.__name__] += 1
    arguments = map_tensors(to_host, arguments)
    tensors, moved = tensors_in(arguments), Counter()
    if "table" in kernel.arg_names:
        tensors += map(to_host, _addressed)
    firsts, lasts = (np.array(list(map(end, tensors)), np.int64) for end in (torch.Tensor.data_ptr, _last_address))
    interpreter = importlib.import_module("triton.runtime.interpreter")
    memory = interpreter._interpreter

    def watch(addresses, mask):
        used = addresses[mask].astype(np.int64)
        if not len(used):
            return
        (holders,) = np.nonzero((firsts <= used.min()) & (used.max() <= lasts))
        if not len(holders):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        moved[holders[0]] += len(used) * tensors[holders[0]].element_size()

    def load(addresses, mask, *more):
        watch(addresses, mask)
        return memory.load(addresses, mask, *more)

    def store(addresses, values, mask):
        watch(addresses, mask)
        return memory.store(addresses, values, mask)

    convert = interpreter._convert_float

    def round_to_nearest(values, source, target, *more):
        """The interpreter truncates to bf16, where a GPU rounds."""
        if not (source.is_fp32() and target.is_bf16()):
            return convert(values, source, target, *more)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    patch_language, patched = interpreter._patch_lang, {}

    def patch_once(function):
        """The interpreter would search Triton's modules again for each call of `tl.sum` and the like."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def patch_builtins(owner, builder, scope):
        for name, member in _builtins(owner):
            interpreter._patch_attr(owner, name, member, builder, scope)

    # These checks of int32 sums assert nothing outside Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    watched = SimpleNamespace(**vars(memory) | {"load": load, "store": store})
    patches = mock.patch.multiple(
        interpreter,
        _interpreter=watched,
        _convert_float=round_to_nearest,
        _patch_lang=patch_once,
        _patch_builtin=patch_builtins,
    )
    with patches, np.errstate(all="ignore"):
        kernel[grid](*arguments, **constants)
    if counts.traffic is not None:
        counts.traffic.extend((kernel.__name__, tuple(tensors[index].shape), size) for index, size in moved.items())
    tensors.clear()  # the interpreter keeps `load` and `store`

"""A safe unpickler, which never imports or calls the classes and functions that a file refers to.

It builds plain data and dense tensors. Any other object becomes a `Placeholder`.
"""

import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Placeholder:
    """An inert stand-in for a pickled object of an unknown class. It keeps the pickled arguments and state."""

    __slots__ = ("__dict__", "pickled_arguments", "pickled_state")
    pickled_name = ""  # the name of the class or function, with its module
    pickled_arguments: tuple[Any, ...]
    pickled_state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.pickled_arguments = arguments
        placeholder.pickled_state = None
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.pickled_state = state
        if isinstance(state, dict):
            vars(self).update(state)

    def __call__(self, *_: Any) -> "Placeholder":
        return self

    def __repr__(self) -> str:
        return f"<{type(self).pickled_name}>"

    def _ignore(self, *_: Any) -> None:
        """Discard the items that a pickle adds to a subclass of `dict`, `list` or `set`."""

    __setitem__ = append = extend = add = _ignore


class UnreadTensor(Placeholder):
    """A stand-in for a sparse, quantised or distributed tensor, or for another subclass of `Tensor`."""


class _Storage(NamedTuple):
    data: Tensor  # bytes
    dtype: torch.dtype | None  # None if the tensor is quantised, or names its own dtype


def _placeholder_class(name: str) -> type[Placeholder]:
    base = UnreadTensor if name.startswith("torch._utils._rebuild") else Placeholder
    return type(base.__name__, (base,), {"pickled_name": name})


def _tensor(storage: _Storage, offset: int, size: Any, stride: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    if flags or storage.dtype is None:  # `flags` marks a conjugate or negated view
        return UnreadTensor()
    return storage.data.view(storage.dtype).as_strided(size, stride, offset)


def _tensor_with_dtype(storage: _Storage, *arguments: Any) -> Any:
    offset, size, stride, grad, hooks, dtype, *flags = arguments
    return _tensor(storage._replace(dtype=dtype), offset, size, stride, grad, hooks, *flags)


def _tensor_with_attributes(build: Callable[..., Any], kind: type[Placeholder], arguments: Any, _state: Any) -> Any:
    is_plain = kind.pickled_name in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return build(*arguments) if is_plain else UnreadTensor()


def _numpy_scalar(dtype: Placeholder, data: Any) -> Any:
    """Return a NumPy scalar, such as a learning rate that NumPy computed, as a Python number."""
    code = dtype.pickled_arguments[0]
    if not re.fullmatch(r"b1|[iu][1248]|f[248]", code):
        return _placeholder_class("numpy.generic")()
    byte_order = ">" if dtype.pickled_state[1] == ">" else "<"
    return np.frombuffer(data, byte_order + code).item()


_BUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.getattr": lambda _, name: _placeholder_class(str(name)),  # a nested class, or a method
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # how protocol 2 writes bytes
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, dtype, *_: Tensor.to(data, dtype=dtype),
}


# Subclass the pure-Python unpickler. The C version trusts a memo size in the file, so a bad byte can exhaust memory.
class Unpickler(pickle._Unpickler):
    """A safe unpickler. `storage(key, size)` returns the bytes of a `torch.save` storage."""

    # Read a bytearray as bytes. Python would first allocate and zero it, at whatever length a damaged file claims.
    dispatch = dict(pickle._Unpickler.dispatch)
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]

    def __init__(self, file: IO[bytes], storage: Callable[[str, int], Tensor] | None = None) -> None:
        super().__init__(file, encoding="utf-8")
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name in _DTYPES:
            return _DTYPES[full_name]
        if build := _BUILDERS.get(full_name):
            # A pickle can set attributes on what we return, so wrap the shared builder in a new function.
            return lambda *arguments: build(*arguments)
        return _placeholder_class(full_name)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # a pickled `nn.Module`'s class, which PyTorch saves with its source code
            return saved[1]
        if self._storage is None:
            raise pickle.UnpicklingError("a tensor where none belongs")
        _, kind, key, _, count, *_ = saved
        dtype = _STORAGE_DTYPES.get(kind.pickled_name.rpartition(".")[2])
        return _Storage(self._storage(key, count * (dtype.itemsize if dtype else 1)), dtype)


def holds_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_placeholder, value.values()))
    if isinstance(value, list | tuple | set):
        return any(map(holds_placeholder, value))
    return isinstance(value, Placeholder) or callable(value)

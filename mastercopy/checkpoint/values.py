"""Encoding Python values as JSON that preserves their exact types, as a safe replacement for pickle."""

from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mastercopy.runtime.device import current_device

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_PLAIN = (type(None), bool, int, float, str)
_TAGGED = "mastercopy_tagged"  # the dict key that marks a value as encoded by `pack`
_MAX_NUMEL = 1 << 22


def dtype_from_name(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(value: Any) -> Any:
    """Encode a value as JSON, tagging each object with its type. Raise `TypeError` for an unsupported type.

    A subclass of a supported type is refused too, as it would be decoded as its base class.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [encode(each) for each in value]
    if kind in _SEQUENCES.values():
        items = [encode(each) for each in value]
        return {kind.__name__: items if kind is tuple else sorted(items, key=repr)}  # sets sort alike on all ranks
    if kind in _MAPPINGS.values():
        attributes = getattr(value, "__dict__", None)  # such as the `_metadata` of a state dict
        pairs = [[encode(key), encode(each)] for key, each in value.items()]
        return {kind.__name__: pairs} | ({"attributes": encode(attributes)} if attributes else {})
    if kind is deque:
        return {"deque": encode(list(value)), "maxlen": value.maxlen}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is Tensor and value.requires_grad:
        raise TypeError("it holds a tensor that requires a gradient. Detach that")
    is_dense = kind is Tensor and value.layout == torch.strided
    if is_dense and not (value.is_complex() or value.is_quantized or value.is_meta):
        return _encode_array("tensor", value, dtype=dtype_name(value.dtype), on_host=value.is_cpu)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return _encode_array("array" if kind is np.ndarray else "number", value, dtype=value.dtype.str)
    raise TypeError(f"it holds a {kind.__name__}" + (f" of {value.dtype}" if hasattr(value, "dtype") else ""))


def _encode_array(tag: str, array: Any, **fields: Any) -> dict[str, Any]:
    if np.prod(array.shape) > _MAX_NUMEL:
        raise TypeError(f"it holds an array of more than {_MAX_NUMEL:,} values")
    if 0 in array.shape:  # nested lists do not keep the shape of an empty array
        fields["shape"] = list(array.shape)
    return {tag: array.tolist(), **fields}


def decode(value: Any, device: torch.device | None = None) -> Any:
    """Reverse `encode`. Tensors saved from a GPU go to `device`, by default this rank's device."""
    if isinstance(value, list):
        return [decode(each, device) for each in value]
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items()))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, device))
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag](dict(decode(content, device)))
        if "attributes" in value:
            vars(mapping).update(decode(value["attributes"], device))
        return mapping
    if tag == "deque":
        return deque(decode(content, device), value["maxlen"])
    if tag == "dtype":
        return dtype_from_name(content)
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag == "tensor":
        place = "cpu" if value["on_host"] else device or current_device()
        tensor = torch.tensor(content, dtype=dtype_from_name(value["dtype"]), device=place)
        return tensor.view(value.get("shape", tensor.shape))
    array = np.array(content, dtype=value["dtype"])
    return array[()] if tag == "number" else array.reshape(value.get("shape", array.shape))


def pack(value: Any) -> Any:
    """Return `value` unchanged if plain JSON preserves it. Otherwise encode it with type tags."""
    return value if _is_plain(value) else {_TAGGED: encode(value)}


def unpack(value: Any) -> Any:
    return decode(value[_TAGGED]) if isinstance(value, dict) and _TAGGED in value else value


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and key != _TAGGED and _is_plain(each) for key, each in value.items())
    return all(map(_is_plain, value)) if type(value) is list else type(value) in _PLAIN

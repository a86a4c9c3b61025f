"""What a source really holds, and how two differ. Tensors are read one at a time."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mastercopy.exports.tensors import DTYPES, dtype_name
from mastercopy.live.masters import HALF_DTYPES, fits_in
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import HuggingFaceFiles
from mastercopy.sources.originals import plain_name
from mastercopy.sources.pickles import read_pickle

TRUE_FP32, UNDECIDED = "true fp32", "constant"
_HALVES = {name: dtype for name, dtype in DTYPES.items() if dtype in HALF_DTYPES}
_ELEMENTS_AT_ONCE = 1 << 22
_FLOAT4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(_ELEMENTS_AT_ONCE)


def _as_numbers(chunk: Tensor) -> Tensor:
    """The values in double precision. PyTorch cannot convert packed float4, so that is looked up."""
    if chunk.dtype == torch.float4_e2m1fn_x2:
        packed = chunk.view(torch.uint8).long()
        return torch.tensor(_FLOAT4_VALUES, dtype=torch.float64)[torch.stack([packed & 15, packed >> 4], 1).flatten()]
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64)


def _is_finite(value: Tensor) -> bool:
    # The float8 and float4 types have no `isfinite`.
    return all((_as_numbers(chunk) if value.itemsize == 1 else chunk).isfinite().all() for chunk in _chunks(value))


def precision_of(source: Source, name: str, value: Tensor) -> str:
    stored = source.stored_as.get(name, value.dtype)
    if stored != torch.float32:
        return "half" if stored in HALF_DTYPES else "exact"
    finite = [chunk.nan_to_num(0, 0, 0) for chunk in _chunks(value)] if value.isnan().any() else _chunks(value)
    # bf16 first: its values mostly fit fp16 too, while the reverse is rare.
    half = next((half for half in ("bf16", "fp16") if all(fits_in(chunk, _HALVES[half]) for chunk in finite)), None)
    if half is None:
        return "partly widened" if name in source.widened else TRUE_FP32
    is_constant = not value.numel() or bool(value.min() == value.max())
    return UNDECIDED if is_constant and name not in source.widened else f"widened {half}"


def placeholders(source: Source) -> list[str]:
    return [name for name, info in source.tensors.items() if info.shape == (0,) and name not in source.buffers]


def _oversized_files(source: Source) -> Iterator[str]:
    """`torch.save` writes the whole buffer that a tensor is a view of."""
    for path in source.paths if isinstance(source, HuggingFaceFiles) else []:
        if path.suffix != ".safetensors":
            tensors = [value for value in read_pickle(path).values() if isinstance(value, Tensor)]
            needed, size = sum(tensor.nbytes for tensor in tensors), path.stat().st_size
            if size > 2 * needed + 512 * (len(tensors) + 4):
                yield f"{path.name} has {size:,} bytes for {needed:,} of tensors: it drags a larger buffer along"


def describe(source: Source) -> dict[str, Any]:
    groups: dict[tuple[str, str, str], dict[str, Any]] = {}
    not_finite = []
    for name, info in source.tensors.items():
        value = source.read(name)
        key = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), dtype_name(source.stored_as.get(name, info.dtype))
        precision = precision_of(source, name, value)
        group = groups.setdefault(
            (*key, precision), {"name": key[0], "dtype": key[1], "precision": precision, "tensors": 0, "values": 0}
        )
        group["tensors"] += 1
        group["values"] += value.numel()
        if not _is_finite(value):
            not_finite.append(name)
    totals: dict[str, int] = {}
    for group in groups.values():
        totals[group["precision"]] = totals.get(group["precision"], 0) + group["values"]
    return {
        "step": source.record.get("iteration"),
        "has_optimizer": source.has_optimizer,
        "unread_state": source.unread_state + source.unread_other,
        "groups": list(groups.values()),
        "values_by_precision": totals,
        "not_finite": not_finite,
        "placeholders": placeholders(source),
        "oversized_files": list(_oversized_files(source)),
    }


def _difference(one: Tensor, other: Tensor) -> dict[str, Any] | None:
    if one.dtype != other.dtype and torch.float4_e2m1fn_x2 in (one.dtype, other.dtype):
        return {"change": "dtype"}
    if one.shape != other.shape:
        return {"change": "shape", "shapes": [list(one.shape), list(other.shape)]}
    pairs = list(zip(_chunks(one), _chunks(other), strict=True))
    if one.dtype == other.dtype and all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs):
        return None
    change = "values"
    for name, half in _HALVES.items() if one.dtype == other.dtype == torch.float32 else ():
        if any(all(torch.equal(pair[i].to(half).float(), pair[1 - i]) for pair in pairs) for i in (0, 1)):
            change = f"{name} rounding"
    largest, squares, norm = 0.0, 0.0, 0.0
    for pair in pairs:
        a, b = map(_as_numbers, pair)
        gap = (a - b).abs().nan_to_num(math.inf, math.inf)
        largest = max(largest, float(gap.max()) if len(gap) else 0.0)
        squares, norm = squares + float(gap.square().sum()), norm + float(a.abs().square().sum())
    figures = {"max_abs": largest, "relative": math.sqrt(squares / norm) if norm else math.inf}
    return {"change": change, **{key: value if math.isfinite(value) else None for key, value in figures.items()}}


def _by_common_name(source: Source, other: Source) -> dict[str, str]:
    """Names without PEFT's additions, and without a first part, such as `bert.`, that only this source has."""
    names = {plain_name(alias): name for alias, name in ({n: n for n in source.tensors} | source.ties).items()}
    theirs = {plain_name(name) for name in (*other.tensors, *other.ties)}
    for name in [name for name in names if name not in theirs]:
        if (shorter := name.partition(".")[2]) in theirs and shorter not in names:
            names[shorter] = names.pop(name)
    return names


def compare(first: Source, second: Source) -> dict[str, Any]:
    ours, theirs = _by_common_name(first, second), _by_common_name(second, first)
    common = [name for name in ours if name in theirs]
    found = {name: _difference(first.read(ours[name]), second.read(theirs[name])) for name in common}
    changed = {name: difference for name, difference in found.items() if difference}
    return {
        "identical": len(common) - len(changed),
        "changed": changed,
        "only_rounding": bool(changed) and all(each["change"].endswith("rounding") for each in changed.values()),
        "only_in_first": [name for name in ours if name not in theirs and name not in first.ties],
        "only_in_second": [name for name in theirs if name not in ours and name not in second.ties],
    }

"""Describing and comparing sources, for `mastercopy inspect` and `diff`. Tensors are read one at a time."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.values import dtype_name
from mastercopy.errors import CheckpointError, some_of
from mastercopy.formats.exports.tensors import DTYPES
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from mastercopy.formats.imports.originals import plain_name
from mastercopy.formats.imports.pickles import read_pickle

_HALVES = {name: dtype for name, dtype in DTYPES.items() if dtype in HALF_DTYPES}
_ELEMENTS_AT_ONCE = 1 << 22
_FLOAT4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(_ELEMENTS_AT_ONCE)


def _as_double(chunk: Tensor) -> Tensor:
    """Convert values to double precision. Packed float4 goes through a table, as PyTorch cannot convert it."""
    if chunk.dtype == torch.float4_e2m1fn_x2:
        packed = chunk.view(torch.uint8).long()
        return torch.tensor(_FLOAT4_VALUES, dtype=torch.float64)[torch.stack([packed & 15, packed >> 4], 1).flatten()]
    return chunk.to(torch.complex128 if chunk.is_complex() else torch.float64)


def precision_of(source: Source, name: str, value: Tensor) -> str:
    """Classify the precision of a tensor's values.

    Return "half" for a tensor stored in half precision, and "exact" for other non-fp32 dtypes. An fp32 tensor is
    "true fp32", "widened bf16", "widened fp16", "partly widened", or "constant" if its values cannot tell.
    """
    stored = source.stored_as.get(name, value.dtype)
    if stored != torch.float32:
        return "half" if stored in HALF_DTYPES else "exact"
    finite = [chunk.nan_to_num(0, 0, 0) for chunk in _chunks(value)] if value.isnan().any() else _chunks(value)
    # Try bf16 first: bf16 values mostly fit fp16 too, while the reverse is rare.
    half = next((half for half in ("bf16", "fp16") if all(fits_in(chunk, _HALVES[half]) for chunk in finite)), None)
    if half is None:
        return "partly widened" if name in source.widened else "true fp32"
    is_constant = not value.numel() or bool(value.min() == value.max())
    return "constant" if is_constant and name not in source.widened else f"widened {half}"


def placeholders(source: Source) -> list[str]:
    """Return the names of parameters that were saved as empty tensors, as ZeRO-3 leaves them in a model."""
    empty = [name for name, info in source.tensors.items() if info.shape == (0,) and name not in source.buffers]
    return [] if source.is_checksummed else empty  # mastercopy never saves placeholders


def refuse_placeholders(source: Source) -> None:
    if empty := placeholders(source):
        raise CheckpointError(f"{source.location} holds empty placeholders for {some_of(empty)}, not their weights.")


def _oversized_files(source: Source) -> Iterator[str]:
    """Yield a note for each pickle far larger than its tensors. `torch.save` writes the whole buffer behind a view."""
    for path in source.paths if isinstance(source, HuggingFaceFiles) else []:
        if path.suffix != ".safetensors":
            tensors = [value for value in read_pickle(path).values() if isinstance(value, Tensor)]
            needed = sum(tensor.nbytes for tensor in tensors)
            size = path.stat().st_size
            if size > 2 * needed + 512 * (len(tensors) + 4):
                yield f"{path.name} has {size:,} bytes for {needed:,} of tensors: it drags a larger buffer along"


def describe(source: Source) -> dict[str, Any]:
    """Summarise a source: its step, its tensors grouped by name pattern and precision, and any problems."""
    groups: dict[tuple[str, str, str], dict[str, Any]] = {}
    totals: Counter[str] = Counter()
    not_finite = []
    for name, info in source.tensors.items():
        value = source.read(name)
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)  # layers.3.bias -> layers.*.bias
        dtype = dtype_name(source.stored_as.get(name, info.dtype))
        precision = precision_of(source, name, value)
        empty = {"name": pattern, "dtype": dtype, "precision": precision, "tensors": 0, "values": 0}
        group = groups.setdefault((pattern, dtype, precision), empty)
        group["tensors"] += 1
        group["values"] += value.numel()
        totals[precision] += value.numel()
        # The float8 and float4 types have no `isfinite`.
        chunks = map(_as_double, _chunks(value)) if value.itemsize == 1 else _chunks(value)
        if not all(chunk.isfinite().all() for chunk in chunks):
            not_finite.append(name)
    return {
        "step": source.record.get("iteration"),
        "has_optimizer": source.has_optimizer,
        "unread_state": source.unread_state + source.unread_other,
        "groups": list(groups.values()),
        "values_by_precision": dict(totals),
        "not_finite": not_finite,
        "placeholders": placeholders(source),
        "oversized_files": list(_oversized_files(source)),
    }


def _rounds_to(exact: Tensor, rounded: Tensor, half: torch.dtype) -> bool:
    return all(torch.equal(a.to(half).float(), b) for a, b in zip(_chunks(exact), _chunks(rounded), strict=True))


def _difference(one: Tensor, other: Tensor) -> dict[str, Any] | None:
    """Describe how two tensors differ, or return None if they are identical bit for bit."""
    if one.dtype != other.dtype and torch.float4_e2m1fn_x2 in (one.dtype, other.dtype):
        return {"change": "dtype"}
    if one.shape != other.shape:
        return {"change": "shape", "shapes": [list(one.shape), list(other.shape)]}
    pairs = list(zip(_chunks(one), _chunks(other), strict=True))
    if one.dtype == other.dtype and all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs):
        return None
    change = "values"
    if one.dtype == other.dtype == torch.float32:
        for name, half in _HALVES.items():
            if _rounds_to(one, other, half) or _rounds_to(other, one, half):
                change = f"{name} rounding"
    largest = squares = norm = 0.0
    for pair in pairs:
        a, b = map(_as_double, pair)
        gap = (a - b).abs().nan_to_num(math.inf, math.inf)
        largest = max(largest, float(gap.max()) if len(gap) else 0.0)
        squares += float(gap.square().sum())
        norm += float(a.abs().square().sum())
    figures = {"max_abs": largest, "relative": math.sqrt(squares / norm) if norm else math.inf}
    return {"change": change, **{key: value if math.isfinite(value) else None for key, value in figures.items()}}


def _by_common_name(source: Source, other: Source) -> dict[str, str]:
    """Map normalized tensor names, which match those of `other` where possible, to the names in `source`.

    Normalizing drops what PEFT adds to a name, and a leading prefix such as `bert.` that `other` lacks.
    """
    names = {plain_name(alias): name for alias, name in ({n: n for n in source.tensors} | source.ties).items()}
    theirs = {plain_name(name) for name in (*other.tensors, *other.ties)}
    for name in [name for name in names if name not in theirs]:
        _, _, shorter = name.partition(".")
        if shorter in theirs and shorter not in names:
            names[shorter] = names.pop(name)
    return names


def compare(first: Source, second: Source) -> dict[str, Any]:
    ours = _by_common_name(first, second)
    theirs = _by_common_name(second, first)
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

"""Exporting weights as plain safetensors files, in a chosen precision."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint import saving, tensorfile
from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.checkpoint.values import dtype_name
from mastercopy.errors import CheckpointError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Rounded(View):
    """A view of a source with its fp32 tensors rounded to `dtype`. Reading a value that overflows is an error."""

    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        super().__init__(source)
        fp32 = {name: info for name, info in self.tensors.items() if info.dtype == torch.float32}
        self.tensors |= {name: TensorInfo(info.shape, dtype) for name, info in fp32.items()}

    def read(self, name: str) -> Tensor:
        value = self.inner.read(name)
        if value.dtype == self.tensors[name].dtype:
            return value
        rounded = value.to(self.tensors[name].dtype)
        if not saving.all_finite(rounded):
            overflowed = value[rounded.isinf() & value.isfinite()]
            if overflowed.numel():
                problem = f"holds {float(overflowed.abs().max()):g}, which overflows {dtype_name(rounded.dtype)}"
                raise CheckpointError(f"{name} {problem}. Export in fp32 or bf16.")
        return rounded


def write_tensors(source: Source, names: dict[str, str], folder: Path, stem: str = "model") -> None:
    """Write tensors as `<stem>.safetensors`. `names` maps each name in the file to the source's name.

    With the stem "model", large output is sharded and gets an index. Any other stem gives a single file.
    """
    infos = {stored: source.tensors[name] for stored, name in names.items()}
    layout = tensorfile.shard_files(stem, infos, saving.MAX_FILE_BYTES if stem == "model" else 1 << 62)
    for file, tensors in layout.items():
        tensorfile.write_files(folder, {file: tensors}, ((file, source.read(names[stored])) for stored in tensors))
    if len(layout) > 1:
        (folder / f"{stem}.safetensors.index.json").write_bytes(tensorfile.shard_index(layout))


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_safetensors(source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Write a source's tensors and a config.json. Tied tensors go under each name, as `load_state_dict` expects."""
    write_tensors(source, {name: name for name in source.tensors} | source.ties, folder)
    write_json(folder / "config.json", {**source.record.get("model", {}), "dtype": dtype_name(dtype)})

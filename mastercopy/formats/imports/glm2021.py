"""The reader for checkpoints of the 2021 GLM codebase. It recovers the fp32 masters from the optimizer state."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, stored_dtype
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.checkpoint.split import Split
from mastercopy.errors import CheckpointError
from mastercopy.formats.glm_names import optimizer_groups
from mastercopy.formats.imports.flat_groups import MOMENTS, FlatGroups, numbered_files
from mastercopy.formats.imports.pickles import borrowed, read_pickle, tensors_in
from mastercopy.runtime import ranks

MODEL_FILES = "mp_rank_*_model_states.pt"
# Name suffix -> (dimension, stride) of a tensor's tensor-parallel split, which the files do not record.
_SPLITS = {
    "word_embeddings.weight": (0, 1),
    "query_key_value.weight": (0, 3),
    "query_key_value.bias": (0, 3),
    "dense_h_to_4h.weight": (0, 1),
    "dense_h_to_4h.bias": (0, 1),
    "attention.dense.weight": (1, 1),
    "dense_4h_to_h.weight": (1, 1),
}
_GLM_TENSOR_NAMES = {"word_embeddings.weight", "transformer.layers.0.attention.query_key_value.weight"}


def model_file(rank: int) -> str:
    return MODEL_FILES.replace("*", f"{rank:02d}")


def split_by_name(name: str) -> tuple[int, int] | None:
    """Return the (dimension, stride) along which the 2021 code splits a tensor, or None if it is replicated."""
    return next((split for ending, split in _SPLITS.items() if name.endswith(ending)), None)


def _own_name(name: str) -> str:
    return re.sub(r"^(module\.)*(model\.)?", "", name)


def holds_glm(folder: Path) -> bool:
    """Return whether `folder` is a 2021 GLM checkpoint. DeepSpeed uses the same file names, so check the contents."""
    files = sorted(folder.glob(MODEL_FILES))
    content = read_pickle(files[0]) if files else {}
    if not isinstance(content.get("module"), dict):
        return False
    if "global_steps" not in content:
        return True
    names = {_own_name(str(name)) for name in content["module"]}
    return "iteration" in content and names >= _GLM_TENSOR_NAMES


class _Shard:
    """The weights and optimizer state that one model-parallel rank saved. Its tensors are memory-mapped."""

    def __init__(self, path: Path, rank: int) -> None:
        self.content = read_pickle(path)
        self.weights = {_own_name(name): t for name, t in tensors_in(self.content["module"], path).items()}
        self._groups = optimizer_groups(list(self.weights))
        self._state: dict[tuple[str, str], Tensor] = {}
        self._flat: FlatGroups | None = None
        self.step = 0
        self.scaler: Any = None
        if zero_files := numbered_files(path.parent, rf".*zero_pp_rank_(\d+)_mp_rank_{rank:02d}_?optim_states\.pt"):
            partitions = [read_pickle(file)["optimizer_state_dict"] for file in zero_files]
            self._read_flat(partitions)
            self.scaler = partitions[0].get("loss_scaler")
        elif optimizer := self.content.get("optimizer"):
            self._read_optimizer(optimizer)

    def _read_flat(self, partitions: list[dict[str, Any]]) -> None:
        shapes = [{name: tuple(self.weights[name].shape) for name in group} for group in self._groups]
        self._flat = FlatGroups(partitions, shapes)
        self.step = self._flat.steps[0]

    def _read_optimizer(self, optimizer: Mapping[str, Any]) -> None:
        """Read the optimizer state saved in the model file. Its tensors are unnamed, so match them by position."""
        self.scaler = optimizer.get("loss_scaler")
        inner = optimizer.get("optimizer_state_dict", optimizer)
        if "fp32_groups_flat" in optimizer:  # DeepSpeed's fp16 optimizer without ZeRO
            self._read_flat([{FlatGroups.masters_key: optimizer["fp32_groups_flat"], FlatGroups.optimizer_key: inner}])
            return
        if [len(group["params"]) for group in inner["param_groups"]] != list(map(len, self._groups)):
            return
        master_groups = optimizer.get("fp32_from_fp16", optimizer.get("fp32_groups", []))
        for names, masters in zip(self._groups, master_groups, strict=False):
            self._state |= {(name, "master"): master for name, master in zip(names, masters, strict=False)}
        for names, group in zip(self._groups, inner["param_groups"], strict=True):
            for name, key in zip(names, group["params"], strict=True):
                state = inner["state"].get(key, {})
                self._state |= {(name, moment): state[moment] for moment in MOMENTS if moment in state}
                self.step = int(state.get("step", group.get("step", 0)))

    def has(self, name: str, key: str) -> bool:
        return self._flat.has(key) if self._flat else (name, key) in self._state

    def read(self, name: str, key: str) -> Tensor:
        """Return this rank's shard of a tensor. `key` is "weight", "master" or the name of a moment."""
        if key == "weight":
            return borrowed(self.weights[name])
        return self._flat.read(name, key) if self._flat else borrowed(self._state[name, key])

    def masters_match_weights(self) -> bool:
        """Return whether every weight has a master that rounds to it. The unnamed masters are used only if so."""
        return all(
            self.has(name, "master") and torch.equal(self.read(name, "master").to(weight.dtype), borrowed(weight))
            for name, weight in self.weights.items()
        )


class Glm2021Checkpoint(Source):
    """A checkpoint of the 2021 GLM codebase, with its model-parallel shards joined."""

    kind = "2021 GLM checkpoint"

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        try:
            files = numbered_files(folder, r"mp_rank_(\d+)_model_states\.pt")
            self._shards = [_Shard(file, rank) for rank, file in enumerate(files)]
            self._list_tensors()
            self.record = self._describe(folder.name)
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise CheckpointError(f"{folder} is not laid out as a GLM checkpoint ({error!r}).") from error

    def _list_tensors(self) -> None:
        first = self._shards[0]
        for name, weight in first.weights.items():
            shape = list(weight.shape)
            if split := self._split(name):
                shape[split.dim] = split.size
            self.tensors[name] = TensorInfo(tuple(shape), stored_dtype(weight.dtype))
            if any(shard.weights[name].shape != weight.shape for shard in self._shards):
                raise ValueError(f"the files disagree on the shape of {name}")
            if all(shard.has(name, key) for shard in self._shards for key in MOMENTS):
                self.moments[name] = list(MOMENTS)
                self.scalars[name] = {"step": first.step}
        if all(shard.masters_match_weights() for shard in self._shards):
            self._weights = "master"
            return
        self._weights = "weight"
        self.widened = {name for name, weight in first.weights.items() if weight.dtype in HALF_DTYPES}
        if any(first.has(name, "master") for name in first.weights):
            ranks.warn(f"the optimizer state in {self.location} does not belong to its weights, and is left out.")
            self.moments.clear()
            self.scalars.clear()

    def _split(self, name: str) -> Split | None:
        if (found := split_by_name(name)) is None:
            return None
        dim, stride = found
        count = len(self._shards)
        return Split(dim, self._shards[0].weights[name].shape[dim] * count, count, stride)

    def _describe(self, tag: str) -> dict[str, Any]:
        content = self._shards[0].content
        record: dict[str, Any] = {
            "model": self._model_settings(),
            "iteration": int(content.get("iteration", content.get("total_iters", 0))),
            "has_optimizer": bool(self.moments),
            "weights_only": tag == "release",
            "from_2021": True,
        }
        if schedule := content.get("lr_scheduler") or content.get("client_lr_scheduler"):
            record["schedule"] = {key: schedule[key] for key in ("warmup_iter", "num_iters")}
        scaler = self._shards[0].scaler
        if hasattr(scaler, "cur_hysteresis"):
            record["loss_scale"] = {
                "scale": scaler.cur_scale,
                "hysteresis": scaler.cur_hysteresis,
                "clean_steps": scaler.cur_iter - scaler.last_overflow_iter - 1,
            }
        return record

    def _model_settings(self) -> dict[str, Any]:
        """Infer the model's settings from its tensors' shapes. The number of attention heads cannot be inferred."""
        shape: dict[str, Any] = {}
        if positions := self.tensors.get("transformer.position_embeddings.weight"):
            block_lm = "transformer.block_position_embeddings.weight" in self.tensors
            rows, hidden_size = positions.shape
            layers = {name.split(".")[2] for name in self.tensors if name.startswith("transformer.layers.")}
            shape = {"num_layers": len(layers), "hidden_size": hidden_size, "block_lm": block_lm}
            shape["max_position_embeddings"] = rows - 1 if block_lm else rows
        if embedding := self.tensors.get("word_embeddings.weight"):
            shape["vocab_size"], hidden_size = embedding.shape
            qkv = self.tensors.get("transformer.layers.0.attention.query_key_value.weight")
            if qkv and qkv.shape[0] != 3 * hidden_size:
                raise CheckpointError(f"{self.location} lacks {model_file(len(self._shards))}, or more files after it.")
        return shape

    def read(self, name: str) -> Tensor:
        return self.read_moment(name, self._weights)

    def read_moment(self, name: str, key: str) -> Tensor:
        split = self._split(name)
        whole = split.join([s.read(name, key) for s in self._shards]) if split else self._shards[0].read(name, key)
        return whole.to(self.tensors[name].dtype)

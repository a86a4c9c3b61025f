"""Checkpoints of the 2021 GLM codebase, with the fp32 masters recovered from their optimizer state."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.errors import CheckpointError
from mastercopy.glm_names import optimizer_groups
from mastercopy.live.masters import HALF_DTYPES
from mastercopy.live.split import Split
from mastercopy.paging import borrowed
from mastercopy.sources.base import Source, TensorInfo, stored_dtype
from mastercopy.sources.flat_groups import MOMENTS, FlatGroups, numbered_files
from mastercopy.sources.pickles import read_pickle, tensors_in

MODEL_FILES = "mp_rank_*_model_states.pt"
# The files do not say how a tensor was split. Name ending -> dimension and stride.
_SPLITS = {
    "word_embeddings.weight": (0, 1),
    "query_key_value.weight": (0, 3),
    "query_key_value.bias": (0, 3),
    "dense_h_to_4h.weight": (0, 1),
    "dense_h_to_4h.bias": (0, 1),
    "attention.dense.weight": (1, 1),
    "dense_4h_to_h.weight": (1, 1),
}
_TELLING_NAMES = {"word_embeddings.weight", "transformer.layers.0.attention.query_key_value.weight"}


def model_file(rank: int) -> str:
    return MODEL_FILES.replace("*", f"{rank:02d}")


def split_by_name(name: str) -> tuple[int, int] | None:
    return next((split for ending, split in _SPLITS.items() if name.endswith(ending)), None)


def _own_name(name: str) -> str:
    """Without the wrappers' prefixes."""
    return re.sub(r"^(module\.)*(model\.)?", "", name)


def holds_glm(folder: Path) -> bool:
    """DeepSpeed's engine writes files of the same name for any model, so those are told by GLM's tensors."""
    files = sorted(folder.glob(MODEL_FILES))
    content = read_pickle(files[0]) if files else {}
    if not isinstance(content.get("module"), dict):
        return False
    if "global_steps" not in content:
        return True
    names = {_own_name(str(name)) for name in content["module"]}
    return "iteration" in content and names >= _TELLING_NAMES


class _Shard:
    """What one model-parallel rank saved. Its tensors are memory-mapped."""

    def __init__(self, path: Path, rank: int) -> None:
        self.content = read_pickle(path)
        self.weights = {_own_name(name): t for name, t in tensors_in(self.content["module"], path).items()}
        self._groups = optimizer_groups(list(self.weights))
        self._state: dict[tuple[str, str], Tensor] = {}
        self._flat: FlatGroups | None = None
        self.step, self.scaler = 0, None
        if zero_files := numbered_files(path.parent, rf".*zero_pp_rank_(\d+)_mp_rank_{rank:02d}_?optim_states\.pt"):
            shapes = [{name: tuple(self.weights[name].shape) for name in group} for group in self._groups]
            self._flat = FlatGroups([read_pickle(file)["optimizer_state_dict"] for file in zero_files], shapes)
            self.step, self.scaler = self._flat.steps[0], self._flat.scaler
        elif optimizer := self.content.get("optimizer"):
            self._read_optimizer(optimizer)

    def _read_optimizer(self, optimizer: Mapping[str, Any]) -> None:
        self.scaler = optimizer.get("loss_scaler")
        inner = optimizer.get("optimizer_state_dict", optimizer)
        if "fp32_groups_flat" in optimizer:  # DeepSpeed's fp16 optimizer without ZeRO
            shapes = [{name: tuple(self.weights[name].shape) for name in group} for group in self._groups]
            partition = {
                "single_partition_of_fp32_groups": optimizer["fp32_groups_flat"],
                "base_optimizer_state": inner,
            }
            self._flat = FlatGroups([partition], shapes)
            self.step = self._flat.steps[0]
            return
        if [len(group["params"]) for group in inner["param_groups"]] != list(map(len, self._groups)):
            return
        for names, masters in zip(
            self._groups, optimizer.get("fp32_from_fp16", optimizer.get("fp32_groups", [])), strict=False
        ):
            self._state |= {(name, "master"): master for name, master in zip(names, masters, strict=False)}
        for names, group in zip(self._groups, inner["param_groups"], strict=True):
            for name, key in zip(names, group["params"], strict=True):
                state = inner["state"].get(key, {})
                self._state |= {(name, moment): state[moment] for moment in MOMENTS if moment in state}
                self.step = int(state.get("step", group.get("step", 0)))

    def has(self, name: str, key: str) -> bool:
        return self._flat.has(key) if self._flat else (name, key) in self._state

    def read(self, name: str, key: str) -> Tensor:
        if key == "weight":
            return borrowed(self.weights[name])
        return self._flat.read(name, key) if self._flat else borrowed(self._state[name, key])

    def masters_are_true(self) -> bool:
        """Unnamed masters are trusted only if each rounds to its weight."""
        return all(
            self.has(name, "master") and torch.equal(self.read(name, "master").to(weight.dtype), borrowed(weight))
            for name, weight in self.weights.items()
        )


class Glm2021Checkpoint(Source):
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
                self.moments[name], self.scalars[name] = list(MOMENTS), {"step": first.step}
        if all(shard.masters_are_true() for shard in self._shards):
            self._weights = "master"
            return
        self._weights = "weight"
        self.widened = {name for name, weight in first.weights.items() if weight.dtype in HALF_DTYPES}
        if any(first.has(name, "master") for name in first.weights):
            ranks.warn(f"the optimizer state in {self.location} does not belong to its weights, and is left out.")
            self.moments, self.scalars = {}, {}

    def _split(self, name: str) -> Split | None:
        if (found := split_by_name(name)) is None:
            return None
        count = len(self._shards)
        return Split(found[0], self._shards[0].weights[name].shape[found[0]] * count, count, found[1])

    def _describe(self, tag: str) -> dict[str, Any]:
        content, scaler = self._shards[0].content, self._shards[0].scaler
        record: dict[str, Any] = {
            "model": self._shape(),
            "iteration": int(content.get("iteration", content.get("total_iters", 0))),
            "has_optimizer": bool(self.moments),
            "weights_only": tag == "release",
            "from_2021": True,
        }
        if schedule := content.get("lr_scheduler") or content.get("client_lr_scheduler"):
            record["schedule"] = {key: schedule[key] for key in ("warmup_iter", "num_iters")}
        if hasattr(scaler, "cur_hysteresis"):
            seen = vars(scaler)
            clean = seen["cur_iter"] - seen["last_overflow_iter"] - 1
            record["loss_scale"] = {
                "scale": seen["cur_scale"],
                "hysteresis": seen["cur_hysteresis"],
                "clean_steps": clean,
            }
        return record

    def _shape(self) -> dict[str, Any]:
        """All that the tensors tell: the number of heads is not among it."""
        shape: dict[str, Any] = {}
        if positions := self.tensors.get("transformer.position_embeddings.weight"):
            block_lm = "transformer.block_position_embeddings.weight" in self.tensors
            rows, width = positions.shape
            layers = {name.split(".")[2] for name in self.tensors if name.startswith("transformer.layers.")}
            shape = {"num_layers": len(layers), "hidden_size": width, "block_lm": block_lm}
            shape["max_position_embeddings"] = rows - block_lm
        if words := self.tensors.get("word_embeddings.weight"):
            shape["vocab_size"], width = words.shape
            qkv = self.tensors.get("transformer.layers.0.attention.query_key_value.weight")
            if qkv and qkv.shape[0] != 3 * width:
                raise CheckpointError(f"{self.location} lacks {model_file(len(self._shards))}, or more files after it.")
        return shape

    def read(self, name: str) -> Tensor:
        return self.read_moment(name, self._weights)

    def read_moment(self, name: str, key: str) -> Tensor:
        split = self._split(name)
        whole = split.join([s.read(name, key) for s in self._shards]) if split else self._shards[0].read(name, key)
        return whole.to(self.tensors[name].dtype)

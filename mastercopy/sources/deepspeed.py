"""A folder that DeepSpeed's `save_checkpoint` wrote, at any ZeRO stage, read without DeepSpeed."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.live.masters import HALF_DTYPES
from mastercopy.paging import borrowed
from mastercopy.sources.base import Source
from mastercopy.sources.flat_groups import MOMENTS, FlatGroups, numbered_files, run_across
from mastercopy.sources.pickles import read_pickle

MODEL_FILES = "*mp_rank_*_model_states.pt"
Shapes = Sequence[Mapping[str, tuple[int, ...]]]


class _Partitions:
    """Stage 3: each rank holds an equal, padded piece of every parameter, and lays its pieces end to end."""

    def __init__(self, ranks: Sequence[Mapping[str, Any]], shapes: Shapes) -> None:
        if ranks[0]["partition_count"] != len(ranks):
            raise CheckpointError(
                f"{ranks[0]['partition_count']} ranks saved optimizer files, and {len(ranks)} are here."
            )
        self._pieces = {"master": [rank["fp32_flat_groups"] for rank in ranks]}
        states = [[state for _, state in sorted(rank["optimizer_state_dict"]["state"].items())] for rank in ranks]
        if len(states[0]) == len(self._pieces["master"][0]):
            self._pieces |= {key: [[s[key] for s in rank] for rank in states] for key in MOMENTS if key in states[0][0]}
        self.step = int(states[0][0].get("step", 0)) if states[0] else 0
        self._places, start = {}, 0
        for name, shape in (entry for group in shapes for entry in group.items()):
            size = -(-math.prod(shape) // len(ranks))
            self._places[name], start = (start, size, shape), start + size

    def has(self, key: str) -> bool:
        return key in self._pieces

    def read(self, name: str, key: str) -> Tensor:
        start, size, shape = self._places[name]
        return _joined([run_across(rank, start, size, name) for rank in self._pieces[key]], shape)


def _joined(pieces: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.cat([borrowed(piece.flatten()) for piece in pieces])[: math.prod(shape)].view(tuple(shape))


class DeepSpeedCheckpoint(Source):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        if any(folder.glob("*mp_rank_01*")) or any(folder.glob("layer_*")) or any(folder.glob("*expert*")):
            raise CheckpointError(
                f"{folder} was saved under tensor, pipeline or expert parallelism, and does not say how to join it."
            )
        self._folder = folder
        self._readers: dict[tuple[str, str], Callable[[], Tensor]] = {}
        try:
            self._open(folder)
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise CheckpointError(f"{folder} is not laid out as a DeepSpeed checkpoint ({error!r}).") from error

    def _open(self, folder: Path) -> None:
        by_rank = numbered_files(folder, r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")
        models = [read_pickle(path) for path in by_rank or [folder / "mp_rank_00_model_states.pt"]]
        files = numbered_files(folder, r".*zero_pp_rank_(\d+)_mp_rank_00_?optim_states\.pt")
        optimizers, first = [read_pickle(path)["optimizer_state_dict"] for path in files], models[0]
        stage = (
            (first.get("ds_config") or {})
            .get("zero_optimization", {})
            .get("stage", 3 if by_rank else 2 if files else 0)
        )
        self.kind = f"DeepSpeed ZeRO-{stage} checkpoint"
        self.ties, self.buffers = dict(first.get("shared_params") or {}), set(first.get("buffer_names", ()))
        seen: dict[object, str] = {}
        for name, weight in first["module"].items():
            if not isinstance(weight, Tensor) or name in self.ties:
                continue
            # Stage 0 lists no ties, but they share their memory.
            owner = seen.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
            if owner != name and stage == 0 and weight.numel():
                self.ties[name] = owner
            else:
                self._offer(name, tuple(weight.shape), weight.dtype, partial(borrowed, weight))
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            if fragments := [
                model["frozen_param_fragments"][name] for model in models if model.get("frozen_param_fragments")
            ]:
                self._offer(name, tuple(shape), fragments[0].dtype, partial(_joined, fragments, shape))
            self.frozen.add(name)
        if optimizers:
            self._take_partitioned(optimizers, first["param_shapes"])
        elif by_rank:
            raise CheckpointError(
                f"{folder} lacks the *_optim_states.pt files, which hold the weights of a ZeRO-3 run."
            )
        elif stage:
            self.lacks = "the *_optim_states.pt files, which hold its fp32 masters"
        else:
            self._take_unnamed(first.get("optimizer") or {})
        # Under ZeRO-3 a frozen parameter that the save left out is still listed, as a placeholder.
        self.tensors = {name: info for name, info in self.tensors.items() if info.shape != (0,) or name in self.buffers}
        self.ties = {alias: name for alias, name in self.ties.items() if name in self.tensors}
        self.schedule: dict[str, Any] | None = first.get("lr_scheduler")
        self.loss_scale: dict[str, Any] = (
            getattr(optimizers[0].get("loss_scaler"), "__dict__", {}) if optimizers else {}
        )
        self.record = {"iteration": first.get("global_steps", 0), "has_optimizer": bool(self.moments)}

    def _offer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Tensor]) -> None:
        self.list_stored(name, shape, dtype)
        self._readers[name, "master"] = read

    def _take_partitioned(self, optimizers: list[Mapping[str, Any]], listed: Any) -> None:
        shapes = [{name: tuple(shape) for name, shape in group.items()} for group in listed]
        groups = (_Partitions if "fp32_flat_groups" in optimizers[0] else FlatGroups)(optimizers, shapes)
        for name, shape in (entry for group in shapes for entry in group.items()):
            self.ties.pop(name, None)
            self._offer(name, shape, torch.float32, partial(groups.read, name, "master"))
            if keys := [key for key in MOMENTS if groups.has(key)]:
                self.moments[name], self.scalars[name] = keys, {"step": groups.step}
                self._readers |= {(name, key): partial(groups.read, name, key) for key in keys}

    def _take_unnamed(self, optimizer: Mapping[str, Any]) -> None:
        """Stage 0 stores masters without names: each belongs to the next half weight that it rounds to."""
        separate = [master for group in optimizer.get("fp32_groups", []) for master in group]
        waiting = [
            name
            for name, dtype in self.stored_as.items()
            if dtype in HALF_DTYPES and name not in self.frozen | self.buffers
        ]
        for held in separate or optimizer.get("fp32_groups_flat", []):
            rest = held.detach().flatten()
            for name in list(waiting):
                weight = self._readers[name, "master"]()
                master = borrowed(rest[: weight.numel()])
                fits = held.shape == weight.shape if separate else True
                if fits and len(master) and torch.equal(master.to(weight.dtype), weight.flatten()):
                    self._offer(
                        name, tuple(weight.shape), torch.float32, partial(borrowed, master.view(weight.shape).detach())
                    )
                    waiting.remove(name)
                    rest = rest[weight.numel() :]
        if separate or "fp32_groups_flat" in optimizer:
            self.frozen.update(waiting)

    def read(self, name: str) -> Tensor:
        return self.read_moment(name, "master")

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._readers[name, key]().to(self.tensors[name].dtype)

    def attachment(self, name: str) -> bytes | None:
        """Transformers' Trainer leaves the model's configuration one folder up."""
        path = self._folder.parent / name
        return path.read_bytes() if path.is_file() else None

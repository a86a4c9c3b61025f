"""Readers for DeepSpeed's own checkpoints, at any ZeRO stage. DeepSpeed need not be installed."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint import param_groups
from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.checkpoint.source import Source
from mastercopy.errors import DamagedCheckpoint, Unsupported, some_of
from mastercopy.formats.imports import flat_groups
from mastercopy.formats.imports.flat_groups import MASTER, MOMENTS, Shapes, numbered_files
from mastercopy.formats.imports.huggingface import saved_file
from mastercopy.formats.imports.pickles import borrowed, read_pickle, read_saved, tensors_in
from mastercopy.formats.imports.unpickling import holds_placeholder
from mastercopy.storage.manifest import is_plain_name

FILES = "*mp_rank_*_states.pt"
# File pattern -> the unsupported layout that it indicates. Order matters: experts' files start with `layer_` too.
_OTHER_LAYOUTS = {
    "*expert*": "expert parallelism (MoE)",
    "layer_*": "pipeline parallelism",
    "*mp_rank_01*": "tensor or pipeline parallelism",
    "offloaded_tensors": "NVMe offloading",
}
UNIVERSAL_FOLDER = "zero"


class DeepSpeedCheckpoint(Source):
    """A checkpoint written by DeepSpeed's `save_checkpoint`.

    The constructor checks each fp32 master against its saved weight, except under ZeRO-3, which saves no weights.
    """

    format_name = "checkpoint"

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        for pattern, layout in _OTHER_LAYOUTS.items():
            if any(folder.glob(pattern)):
                raise self._unsupported(layout)
        self._folder = folder
        self._readers: dict[tuple[str, str], Callable[[], Tensor]] = {}
        self.loss_scale: dict[str, Any] = {}
        self.schedule: dict[str, Any] | None = None
        try:
            self._open()
        except (KeyError, TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            raise Unsupported(f"{folder} is not laid out as a DeepSpeed checkpoint ({error!r}).") from error

    def _unsupported(self, layout: str) -> Unsupported:
        return Unsupported(f"{self.location} was saved under DeepSpeed's {layout}, whose layout is not read.")

    def _open(self) -> None:
        by_rank = numbered_files(self._folder, r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt")
        models = [read_pickle(path) for path in by_rank or [self._folder / "mp_rank_00_model_states.pt"]]
        first = models[0]
        if first["module"] is None:
            raise self._unsupported("pipeline parallelism")
        if first.get("mp_world_size", 1) > 1:
            raise self._unsupported("tensor parallelism")
        self._stage = 3 if by_rank else _stage_of(first)
        self.kind = f"DeepSpeed ZeRO-{self._stage} {self.format_name}"
        self._list_weights(first)
        self._list_frozen(models)
        self._list_optimizer(first)
        # ZeRO-3 lists an empty placeholder for each frozen parameter that it did not save. Drop those entries.
        self.tensors = {name: info for name, info in self.tensors.items() if info.shape != (0,) or name in self.buffers}
        self.ties = {alias: name for alias, name in self.ties.items() if name in self.tensors}
        if holds_placeholder(first.get("lr_scheduler")):
            self.unread_other.append("lr_scheduler")
        else:
            self.schedule = first.get("lr_scheduler")
        self.record = {"iteration": int(first.get("global_steps", 0)), "has_optimizer": bool(self.moments)}

    def _register(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Tensor]) -> None:
        """Record a tensor's shape, dtype and reader function, replacing any earlier entry for `name`."""
        self.list_stored(name, shape, dtype)
        self._readers[name, MASTER] = read

    def _list_weights(self, model: Mapping[str, Any]) -> None:
        self._weights = tensors_in(model["module"], self.location)
        self.ties = dict(model.get("shared_params") or {})
        self.buffers = set(model.get("buffer_names", ()))
        seen: dict[object, str] = {}
        for name, weight in self._weights.items():
            if name in self.ties:
                continue
            # Stage 0 does not record tied weights, so detect them by their shared memory.
            owner = seen.setdefault((weight.data_ptr(), weight.shape, weight.stride()), name)
            if owner != name and self._stage == 0 and weight.numel():
                self.ties[name] = owner
            else:
                self._register(name, tuple(weight.shape), weight.dtype, partial(borrowed, weight))

    def _list_frozen(self, models: list[dict[str, Any]]) -> None:
        stored = [tensors_in(model.get("frozen_param_fragments") or {}, self.location) for model in models]
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
            self.frozen.add(name)
            if not stored[0]:
                continue
            fragments = [each[name] for each in stored]
            if len(models) < models[0].get("dp_world_size", 0) and self._stage == 3:
                missing = f"the model_states.pt of rank {len(models)}"
                raise DamagedCheckpoint(f"{self.location} lacks {missing}, which holds a part of {name}.")
            if fragments[0].numel() != -(-math.prod(shape) // len(models)):
                raise Unsupported(f"{self.location} holds the frozen {name} in pieces that do not make its shape.")
            self._register(name, tuple(shape), fragments[0].dtype, partial(flat_groups.joined, fragments, shape))

    def _list_optimizer(self, model: Mapping[str, Any]) -> None:
        """Register the fp32 masters, which replace the half weights, and the optimizer's moments."""
        files = numbered_files(self._folder, r".*zero_pp_rank_(\d+)_mp_rank_00_?optim_states\.pt")
        if files:
            self._list_partitioned([read_pickle(path)["optimizer_state_dict"] for path in files], _shapes_of(model))
        elif self._stage == 3:
            raise DamagedCheckpoint(f"{self.location} lacks the *_optim_states.pt files, which hold ZeRO-3's weights.")
        elif self._stage:
            self.missing_files = "the *_optim_states.pt files, which hold its fp32 masters"
        else:
            self._list_unnamed(model.get("optimizer") or {})

    def _list_partitioned(self, optimizers: list[Mapping[str, Any]], shapes: Shapes) -> None:
        is_stage_3 = flat_groups.Stage3Groups.masters_key in optimizers[0]
        layout = flat_groups.Stage3Groups if is_stage_3 else flat_groups.FlatGroups
        groups = layout(optimizers, shapes)
        keys = [key for key in MOMENTS if groups.has(key)]
        for group, dtype, step in zip(shapes, groups.dtypes, groups.steps, strict=True):
            for name, shape in group.items():
                self._register(name, shape, dtype, partial(groups.read, name, MASTER))
                self._register_moments(name, {key: partial(groups.read, name, key) for key in keys}, step)
        self.unread_state += groups.unread_state
        self._finish_masters(shapes, groups.param_groups, groups.scaler)

    def _register_moments(self, name: str, readers: Mapping[str, Callable[[], Tensor]], step: int) -> None:
        if readers:
            self.moments[name] = list(readers)
            if step or "exp_avg_sq" in readers:  # the Lion optimizer keeps no step count
                self.scalars[name] = {"step": step}
            self._readers |= {(name, key): read for key, read in readers.items()}

    def _finish_masters(self, shapes: Shapes, groups: list[dict[str, Any]], scaler: Any) -> None:
        trained = [name for group in shapes for name in group]
        self._check_masters(trained)
        for name in trained:
            self.ties.pop(name, None)
        self.frozen |= self.tensors.keys() - self.buffers - set(trained)
        flats = iter(shapes)
        for group in groups:  # "params" lists flat vectors, and ZeRO-3 may make several for one group
            names = [name for _ in group["params"] for name in next(flats, ())]
            self.optimizer.groups.append(param_groups.describe(group, names))
        self.unread_state += param_groups.unsavable_entries(groups)
        self.loss_scale = getattr(scaler, "__dict__", {})

    def _check_masters(self, names: list[str]) -> None:
        saved = [name for name in names if name in self._weights and self._weights[name].numel()]
        if wrong := [name for name in saved if not _rounds_to(self.read(name), borrowed(self._weights[name]))]:
            raise Unsupported(
                f"in {self.location} the fp32 master does not round to the saved weight for {some_of(wrong)}. The "
                "files are from different steps, the weights were changed outside the optimizer, or the layout is "
                "not one that is read, such as a universal checkpoint made from round_robin_gradients."
            )

    def _list_unnamed(self, optimizer: Mapping[str, Any]) -> None:
        """Register stage 0's fp32 masters. They are saved without names, so match each to the weight it rounds to."""
        inner = optimizer.get("optimizer_state_dict", optimizer)
        self.unread_state += sorted({key for state in inner.get("state", {}).values() for key in state})
        separate = [master for group in optimizer.get("fp32_groups", []) for master in group]
        masters = separate or optimizer.get("fp32_groups_flat", [])
        if not masters:
            return
        waiting = [name for name in self.tensors if name not in self.frozen | self.buffers]
        for stored in masters:
            rest = stored.flatten()
            candidates = [name for name in waiting if not separate or self.tensors[name].shape == stored.shape]
            # One pass is enough if the masters are in the model's order. Any other order takes more passes.
            while len(shorter := self._match_leading(rest, candidates, waiting)) < len(rest):
                rest = shorter
            if rest.any():
                problem = f"{self.location} holds fp32 masters that round to none of its weights"
                raise Unsupported(f"{problem}. No master was found for {some_of(waiting)}.")
        self.frozen.update(waiting)

    def _match_leading(self, masters: Tensor, candidates: list[str], waiting: list[str]) -> Tensor:
        """Match the front of the flat vector `masters` to the weights that it rounds to. Return the unmatched rest."""
        for name in candidates:
            weight = borrowed(self._weights[name])
            master = masters[: weight.numel()]
            if len(master) and name in waiting and _rounds_to(borrowed(master), weight.flatten()):
                self._register(name, tuple(weight.shape), master.dtype, partial(borrowed, master.view(weight.shape)))
                waiting.remove(name)
                masters = masters[weight.numel() :]
        return masters

    def read(self, name: str) -> Tensor:
        return self.read_moment(name, MASTER)

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._readers[name, key]().to(self.tensors[name].dtype)

    def attachment(self, name: str) -> bytes | None:
        """Return a file from the parent folder, where Transformers' Trainer saves the model's configuration."""
        return saved_file(self._folder.parent, name)


def _shapes_of(model: Mapping[str, Any]) -> Shapes:
    return [{name: tuple(shape) for name, shape in group.items()} for group in model["param_shapes"]]


def _rounds_to(master: Tensor, weight: Tensor) -> bool:
    """Return whether `master` rounds to `weight`. NaN matches NaN, because a diverged run has NaN in both."""
    rounded = master.to(weight.dtype)
    if rounded.shape != weight.shape:
        return False
    return torch.equal(rounded, weight) or bool(((rounded == weight) | (rounded.isnan() & weight.isnan())).all())


def _stage_of(model: Mapping[str, Any]) -> int:
    config = model.get("ds_config")
    if isinstance(config, dict):  # the config may also be a file's path, or absent
        return int(config.get("zero_optimization", {}).get("stage", 0))
    return 2 if model.get("param_shapes") else 0


def _read_universal(path: Path, shape: tuple[int, ...]) -> Tensor:
    """Read one tensor of a universal checkpoint. Stages 1 and 2 save it inside a dict, and stage 3 flattened."""
    content = read_saved(path)
    tensor = content.get("param") if isinstance(content, dict) else content
    if not isinstance(tensor, Tensor) or tensor.numel() != math.prod(shape):
        raise Unsupported(f"{path} does not hold a tensor of its parameter's shape, {list(shape)}.")
    return tensor.reshape(shape)


class UniversalCheckpoint(DeepSpeedCheckpoint):
    """A checkpoint written by DeepSpeed's `ds_to_universal`, which has a folder for each parameter.

    Frozen weights and buffers are read from the model files, because the converter only upcasts them to fp32.
    """

    format_name = "universal checkpoint"

    def _list_optimizer(self, model: Mapping[str, Any]) -> None:
        common = read_pickle(self._folder / UNIVERSAL_FOLDER / "optimizer_state.pt")
        shapes = _shapes_of(model)
        # Stage 3 saves no step count per parameter, so take the counts from its copy of rank 0's optimizer state.
        states = flat_groups.group_states(common["optimizer_state_dict"]) if self._stage == 3 else [{}] * len(shapes)
        for group, state in zip(shapes, states, strict=True):
            for name, shape in group.items():
                self._list_parameter(name, shape, int(state.get("step", 0)))
        dropped = {key for state in states for key in state} - {"step", *MOMENTS}
        if any(group.get("amsgrad") for group in common["param_groups"]):
            dropped.add("max_exp_avg_sq")
        self.unread_state += sorted(dropped)
        self._finish_masters(shapes, common["param_groups"], common.get("loss_scaler"))

    def _list_parameter(self, name: str, shape: tuple[int, ...], step: int) -> None:
        if not is_plain_name(name):
            raise Unsupported(f"{self.location} lists the parameter {name!r}, which cannot be a folder of its own.")
        folder = self._folder / UNIVERSAL_FOLDER / name
        master = _read_universal(folder / "fp32.pt", shape)
        moments = {key: folder / f"{key}.pt" for key in MOMENTS}
        absent = [path for path in moments.values() if not path.exists()]
        weight = self._weights.get(name)
        # If `ds_to_universal` finds no master, it upcasts the weight instead and writes no moments.
        if len(absent) == len(MOMENTS) and weight is not None and weight.numel() and fits_in(master, weight.dtype):
            self.unread_state.append(f"the {'master and ' if weight.dtype in HALF_DTYPES else ''}moments of {name}")
            return
        if absent:
            raise DamagedCheckpoint(f"{absent[0]} is missing. Copy it again.")
        if (folder / "step.pt").exists():
            step = int(read_saved(folder / "step.pt"))
        elif self._stage < 3 and any(folder.parent.glob("*/step.pt")):
            raise DamagedCheckpoint(f"{folder / 'step.pt'} is missing. Copy it again.")
        self._register(name, shape, master.dtype, partial(_read_universal, folder / "fp32.pt", shape))
        readers = {key: partial(_read_universal, path, shape) for key, path in moments.items()}
        self._register_moments(name, readers, step)

"""The reader for DeepSpeed's universal checkpoints (`ds_to_universal`), which have a folder for each parameter."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.errors import DamagedCheckpoint, Unsupported
from mastercopy.formats.sources.deepspeed import DeepSpeedCheckpoint, shapes_of
from mastercopy.formats.sources.flat_groups import MOMENTS, group_states
from mastercopy.formats.sources.pickles import read_pickle, read_saved
from mastercopy.storage.manifest import is_plain_name

FOLDER = "zero"


def _read(path: Path, shape: tuple[int, ...]) -> Tensor:
    """Read one tensor in `shape`. Stages 1 and 2 save it in a dictionary, and stage 3 as a flat tensor."""
    content = read_saved(path)
    tensor = content.get("param") if isinstance(content, dict) else content
    if not isinstance(tensor, Tensor) or tensor.numel() != math.prod(shape):
        raise Unsupported(f"{path} does not hold a tensor of its parameter's shape, {list(shape)}.")
    return tensor.reshape(shape)


class UniversalCheckpoint(DeepSpeedCheckpoint):
    """A DeepSpeed universal checkpoint.

    Frozen weights and buffers come from the model's files, because the converter's copies are merely widened.
    """

    format_name = "universal checkpoint"

    def _list_optimizer(self, model: Mapping[str, Any]) -> None:
        common = read_pickle(self._folder / FOLDER / "optimizer_state.pt")
        shapes = shapes_of(model)
        # Stage 3 has no step for each parameter, but it keeps the whole optimizer of rank 0.
        states = group_states(common["optimizer_state_dict"]) if self._stage == 3 else [{}] * len(shapes)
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
        folder = self._folder / FOLDER / name
        master = _read(folder / "fp32.pt", shape)
        moments = {key: folder / f"{key}.pt" for key in MOMENTS}
        absent = [path for path in moments.values() if not path.exists()]
        weight = self._weights.get(name)
        # Where the converter finds no master, it widens the weight and writes no moments.
        if len(absent) == len(MOMENTS) and weight is not None and weight.numel() and fits_in(master, weight.dtype):
            self.unread_state.append(f"the {'master and ' if weight.dtype in HALF_DTYPES else ''}moments of {name}")
            return
        if absent:
            raise DamagedCheckpoint(f"{absent[0]} is missing. Copy it again.")
        if (folder / "step.pt").exists():
            step = int(read_saved(folder / "step.pt"))
        elif self._stage < 3 and any(folder.parent.glob("*/step.pt")):
            raise DamagedCheckpoint(f"{folder / 'step.pt'} is missing. Copy it again.")
        self._register(name, shape, master.dtype, partial(_read, folder / "fp32.pt", shape))
        self._register_moments(name, {key: partial(_read, path, shape) for key, path in moments.items()}, step)

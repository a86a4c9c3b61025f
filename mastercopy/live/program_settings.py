"""What `mastercopy.load` leaves to the program: the optimizer's settings that it has changed, and its schedule."""

import math
from typing import Any

from mastercopy import ranks
from mastercopy.live.param_groups import RATE_KEYS, origins
from mastercopy.sources.base import OptimizerInfo

_SET_BY_GROUP = ("weight_decay", "eps", "betas", "momentum")
_CYCLED = ("betas", "momentum")  # by a scheduler that leaves "max_momentum" in the group


def changed_settings(live: OptimizerInfo, saved: OptimizerInfo) -> set[str]:
    """The keys to which the program now gives another value than it did then, for all groups or for one."""
    changed = {key for key, value in saved.defaults.items() if live.defaults.get(key, value) != value}
    for ours, indices in zip(live.groups, origins(live, saved), strict=True):
        for theirs in (saved.groups[index] for index in indices):
            for key, (now, then) in _starting_values(ours, theirs, saved.defaults).items():
                if now not in (then, saved.defaults.get(key)):
                    changed.add(key)
    return changed | set(RATE_KEYS) if "lr" in changed else changed


def _starting_values(ours: dict[str, Any], theirs: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The settings that the live and the saved group each began with, as far as the saved one tells."""
    keys = [key for key in _SET_BY_GROUP if not (key in _CYCLED and "max_momentum" in theirs)]
    pairs = {key: (ours[key], theirs[key]) for key in keys if key in ours and key in theirs}
    if "initial_lr" in theirs or ("lr" in defaults and theirs.get("lr") == defaults["lr"]):
        pairs["lr"] = ours.get("initial_lr", ours.get("lr")), theirs.get("initial_lr", theirs["lr"])
    return pairs


def watch_rates(optimizer: Any, before: OptimizerInfo, saved: OptimizerInfo) -> None:
    """Call it once a load has set the rates, with the optimizer as it was described before."""
    moved = [
        (group, old["lr"], group["lr"])
        for group, old in zip(optimizer.param_groups, before.groups, strict=True)
        if isinstance(old.get("lr"), float) and isinstance(group["lr"], float) and old["lr"] != group["lr"]
    ]
    for group, old, loaded in moved:
        if "initial_lr" not in group and old != saved.defaults.get("lr"):
            ranks.warn(f"the load has set a group's rate from {old:g} to the saved {loaded:g}. Change it afterwards.")

    def undo_replay(*_: Any) -> None:
        """A program may step its scheduler up to the saved step. One that multiplies has then decayed twice."""
        while moved:
            group, old, loaded = moved.pop()
            if "initial_lr" in group and old and math.isclose(group["lr"], loaded * loaded / old):
                group["lr"] = loaded
                ranks.warn(f"the schedule was replayed after the load, so the rate is set back to {loaded:g}.")

    if moved and hasattr(optimizer, "_optimizer_step_pre_hooks"):
        optimizer.register_step_pre_hook(undo_replay)

"""The optimizer settings that `mastercopy.load` does not overwrite: those the program changed, and scheduled ones."""

import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from mastercopy import ranks
from mastercopy.errors import some_of
from mastercopy.live import optimizers, param_groups
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import optimizer_layers
from mastercopy.sources.base import OptimizerInfo, Source

_USUAL_SETTINGS = ("lr", "weight_decay", "eps", "betas", "momentum")
_SCHEDULERS_BOUNDS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_Group = dict[str, Any]


def keys_not_to_load(state: LiveState, source: Source) -> set[str]:
    """Return the `param_groups` keys that a load must not set, and warn of settings that differ from the saved ones."""
    live = state.optimizer
    saved = source.optimizer
    pairs = []
    for ours, indices in zip(live.groups, param_groups.origins(live, saved), strict=True):
        pairs += [(ours, saved.groups[index]) for index in indices]
    scheduled = {key for _, theirs in pairs for key in _scheduled_keys(theirs)}
    # Known optimizers keep only settings in their groups. In any other, a key may be state, unless it is a usual one.
    optimizer = state.store.optimizer
    keeps_no_state = any(optimizers.expected_keys(optimizer, group) is not None for group in state.store.groups)
    kept = {key for key, value in saved.defaults.items() if live.defaults.get(key, value) != value}
    replaced: set[str] = set()
    for ours, theirs in pairs:
        for key in ours.keys() & theirs.keys() - {"params", *scheduled, *_SCHEDULERS_BOUNDS}:
            if ours[key] != theirs[key] and (keeps_no_state or key in _USUAL_SETTINGS):
                target = kept if _is_set_by_the_program(key, ours, live, saved) else replaced
                target.add(key)
    if named := sorted(kept - scheduled):
        ranks.warn(f"the optimizer was made with another {some_of(named)} than in {source.location}, and keeps it.")
    if named := sorted(replaced - kept):
        ranks.warn(f"the optimizer takes the saved {some_of(named)} of its groups. Set others after the load.")
    return kept | scheduled | set(_SCHEDULERS_BOUNDS)


def _scheduled_keys(group: _Group) -> list[str]:
    """Return the keys of a group that a PyTorch scheduler sets at each step."""
    cycled = [key for key in ("betas", "momentum") if key in group and "max_momentum" in group]
    return ["lr", *cycled] if "initial_lr" in group else []


def _is_set_by_the_program(key: str, ours: _Group, live: OptimizerInfo, saved: OptimizerInfo) -> bool:
    """Return whether a setting differs because this program chose it, rather than because the saved run changed it.

    This is a guess: no file records what each group began with, and other programs' files lack `defaults`.
    """
    if key not in live.defaults:
        return False
    return not saved.defaults or (key != "lr" and ours[key] != live.defaults[key])


def restore_scheduled_lr(state: LiveState, saved: OptimizerInfo, optimizer: Any) -> None:
    """Restore the saved learning rates just before the next step, if by then the program has loaded its scheduler.

    Loading a scheduler's state does not set the groups' rates. The load cannot set them either: the program may replay
    its scheduler, or start a new one, from the rate that the group has now.
    """
    waiting = []  # (live group, its rate now, saved group)
    for group, indices in zip(state.store.groups, param_groups.origins(state.optimizer, saved), strict=True):
        if len(indices) == 1 and _scheduled_keys(saved.groups[indices[0]]):
            theirs = param_groups.decode(saved.groups[indices[0]], torch.device("cpu"))
            waiting.append((group, float(group["lr"]), theirs))
    layers = [*optimizer_layers(optimizer), state.store.optimizer]
    hooks = vars(state.store.optimizer).get("_optimizer_step_pre_hooks", {})
    for number in [number for number, hook in hooks.items() if getattr(hook, "__module__", "") == __name__]:
        del hooks[number]  # left by an earlier load

    def before_step(*_: Any) -> None:
        if waiting and _a_scheduler_has([float(theirs["lr"]) for _, _, theirs in waiting], layers):
            for group, rate_at_load, theirs in waiting:
                if float(group["lr"]) == rate_at_load and group.get("initial_lr") == theirs["initial_lr"]:
                    for key in _scheduled_keys(theirs):
                        param_groups.set_value(group, key, theirs[key])
        rates = [(float(group["lr"]), float(theirs["lr"])) for group, _, theirs in waiting]
        if differing := [f"{now:g} and not {then:g}" for now, then in rates if now != then]:
            ranks.warn(f"the first step after the load has another rate than was saved: {some_of(differing)}.")
        waiting.clear()

    if waiting and isinstance(state.store.optimizer, torch.optim.Optimizer):
        state.store.optimizer.register_step_pre_hook(before_step)


def _a_scheduler_has(rates: list[float], layers: list[Any]) -> bool:
    """Return whether a scheduler of one of the optimizer's `layers` last computed all of these rates.

    An optimizer has no reference to its schedulers, so they are found through the garbage collector.
    """
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    ours = (each for each in schedulers if any(getattr(each, "optimizer", None) is layer for layer in layers))
    return any(set(rates) <= set(map(float, getattr(each, "_last_lr", ()))) for each in ours)

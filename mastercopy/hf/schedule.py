"""Restoring a learning-rate scheduler, even if the optimizer's parameter groups differ from the saved ones."""

from typing import Any

from mastercopy.checkpoint import param_groups
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError
from mastercopy.live.state import LiveState

# Scheduler state with one item per parameter group. Some engines drop empty groups, so these lists need remapping.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def restore_schedule(scheduler: Any, saved: dict[str, Any], state: LiveState, source: Source) -> None:
    """Load a scheduler's saved state, matching the saved parameter groups to the optimizer's.

    Also set the learning rates, unless `source` lists its groups' parameters, in which case `load_optimizer` does.
    """
    live = scheduler.state_dict()
    if source.optimizer.groups:
        matches = param_groups.origins(state.optimizer, source.optimizer)
        origins = [indices[0] if indices else None for indices in matches]
        scheduler.load_state_dict(_regrouped(saved, live, origins, len(source.optimizer.groups)))
        return
    rates = source.record.get("rates") or saved["_last_lr"]
    origins = _origins_by_rate(saved, live, rates, state, source)
    scheduler.load_state_dict(_regrouped(saved, live, origins, len(rates)))
    for group, origin in zip(state.store.groups, origins, strict=True):
        if origin is not None:
            group["lr"] = rates[origin]


def _origins_by_rate(
    saved: dict[str, Any], live: dict[str, Any], rates: list[float], state: LiveState, source: Source
) -> list[int | None]:
    """Return each optimizer group's index among the saved groups, when only their learning rates were saved."""
    groups = state.optimizer.groups
    if len(rates) == len(groups):
        return list(range(len(groups)))
    if len(set(rates)) == 1:
        return [0] * len(groups)
    saved_rates = saved.get("base_lrs", [])
    live_rates = live.get("base_lrs", [None] * len(groups))
    if any(rate not in saved_rates and group["params"] for rate, group in zip(live_rates, groups, strict=False)):
        raise CheckpointError(
            f"{source.location} has rates for {len(rates)} parameter groups, and this optimizer has {len(groups)} that "
            "do not match them. Resume with the groups and learning rates of the saved run."
        )
    return [saved_rates.index(rate) if rate in saved_rates else None for rate in live_rates]


def _regrouped(saved: Any, live: Any, origins: list[int | None], saved_count: int) -> Any:
    """Return the scheduler state `saved` with its per-group lists reordered for the current optimizer's groups.

    `origins` gives each current group's index among the saved groups, or None to keep its value from `live`.
    """
    if isinstance(saved, list) and isinstance(live, list) and len(saved) == len(live):  # chained schedules
        return [_regrouped(*pair, origins, saved_count) for pair in zip(saved, live, strict=True)]
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved
    result = {key: _regrouped(value, live.get(key), origins, saved_count) for key, value in saved.items()}
    for key in _BY_GROUP:
        if len(saved.get(key) or ()) == saved_count and len(live.get(key) or ()) == len(origins):
            result[key] = [own if at is None else saved[key][at] for own, at in zip(live[key], origins, strict=True)]
    return result

"""The `param_groups` of another program's optimizer."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

_RATES = ("lr", "initial_lr")
# A group does not say which of its entries are settings. These words mark the usual ones.
_SETTING = re.compile(r"params|param_names|step|.*(lr|rate|decay|wd|betas?|eps|momentum|dampening|coeff|norm)(_.*)?")


def described(group: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """A group as `OptimizerInfo` lists it."""
    rates = {key: float(group[key]) for key in _RATES if isinstance(group.get(key), int | float | Tensor)}
    return {"params": list(names), **rates}


def state_in(groups: Iterable[Mapping[str, Any]]) -> list[str]:
    """The entries that may change as the optimizer steps, such as a schedule-free optimizer's `weight_sum`."""
    found = {
        f"param_groups.{key}"
        for group in groups
        for key, value in group.items()
        if not isinstance(value, str | bool | None) and not _SETTING.fullmatch(str(key))
    }
    return sorted(found)

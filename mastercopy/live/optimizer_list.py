"""Several optimizers of one model, such as Muon beside AdamW, presented as one."""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any

from mastercopy.errors import Unsupported
from mastercopy.live.wrappers import is_a, optimizer_layers


class OptimizerList:
    """The `param_groups` and `state` of several optimizers. They are the optimizers' own objects, and not copies."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.given = list(optimizers)
        if wrong := [each for each in optimizers if not hasattr(each, "param_groups")]:
            raise Unsupported(f"the list of optimizers holds a {type(wrong[0]).__name__}, which is not one.")
        self.innermost = [[*optimizer_layers(each)][-1] for each in optimizers]
        self.param_groups: list[dict[str, Any]] = []
        self._owners: dict[int, Any] = {}  # maps the id of a group or a parameter to its optimizer
        for given, optimizer in zip(self.given, self.innermost, strict=True):
            if any(is_a(layer, "deepspeed", "DeepSpeedOptimizer") for layer in optimizer_layers(given)):
                raise Unsupported("a DeepSpeed engine has one optimizer. Pass that alone, and not in a list of others.")
            for group in optimizer.param_groups:
                self._add(group, optimizer)
        self.state = _StateOfAll(self)

    def _add(self, group: dict[str, Any], optimizer: Any) -> None:
        if shared := [param for param in group["params"] if id(param) in self._owners]:
            raise Unsupported(
                f"two optimizers of the list train the same parameter, of shape {list(shared[0].shape)}, and a "
                "checkpoint holds one state for it. Save the model once with each of them, to two paths."
            )
        self.param_groups.append(group)
        self._owners |= {id(each): optimizer for each in (group, *group["params"])}

    def owner(self, group_or_param: Any) -> Any:
        """Return the optimizer that a group or a parameter belongs to. Any other key is looked for in their states."""
        holders = (each for each in self.innermost if group_or_param in each.state)
        return self._owners.get(id(group_or_param)) or next(holders)


class _StateOfAll(MutableMapping[Any, Any]):
    def __init__(self, optimizers: OptimizerList) -> None:
        self._owner = optimizers.owner
        self._states = [each.state for each in optimizers.innermost]

    def __getitem__(self, param: Any) -> Any:
        return self._owner(param).state[param]

    def __setitem__(self, param: Any, state: Any) -> None:
        self._owner(param).state[param] = state

    def __delitem__(self, param: Any) -> None:
        del self._owner(param).state[param]

    def __iter__(self) -> Iterator[Any]:
        return (param for state in self._states for param in state)

    def __len__(self) -> int:
        return sum(map(len, self._states))

    def get(self, param: Any, default: Any = None) -> Any:
        return self._owner(param).state.get(param, default)  # indexing would add an entry


def as_one(optimizer: Any) -> Any:
    """Return a single optimizer unchanged, or wrap a list of optimizers in an `OptimizerList`."""
    if isinstance(optimizer, list | tuple):
        return OptimizerList(optimizer) if len(optimizer) > 1 else as_one(next(iter(optimizer), None))
    if isinstance(optimizer, Iterable) and not hasattr(optimizer, "param_groups"):
        raise Unsupported(f"the optimizer is a {type(optimizer).__name__}. Give one optimizer, or a list of them.")
    return optimizer

"""Listing a live optimizer's state by parameter name, so that all of it is accounted for, and writing it back."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.live import optimizers, param_groups
from mastercopy.live.param_groups import dtype_named, name_of
from mastercopy.live.store import Store
from mastercopy.sources.base import OptimizerInfo, Source

_MOMENT, _SCALAR, _OTHER = "moment", "scalar", "other"
_RECOMPUTED = ("RMS",)  # Adafactor's: each rank has its own under ZeRO, and no step reads the last one's
Entries = dict[str, list[Any]]  # for each key of a parameter's state: its kind, its dtype or value, and its form


class OptimizerState:
    """Making one is a collective. All ranks then have the same lists, even of state that only some hold."""

    def __init__(self, store: Store, tensors: Mapping[str, Tensor]) -> None:
        self._store = store
        self._tensors = {name: tensor for name, tensor in tensors.items() if store.holder(tensor) is not None}
        self.moments: dict[str, dict[str, torch.dtype]] = {}
        self.scalars: dict[str, dict[str, float]] = {}
        self.info = OptimizerInfo()
        self.unreadable: list[str] = []
        if store.groups:
            self._list_parameters()
            self._list_groups()

    def _list_parameters(self) -> None:
        here = {name: tensor for name, tensor in self._tensors.items() if self._store.has_state_here(tensor)}
        everyone = ranks.distinct({name: self._entries(tensor) for name, tensor in here.items()})
        for name in self._tensors:
            versions = [of_rank[name] for of_rank in everyone if name in of_rank]
            for key in sorted({key for version in versions for key in version}):
                found = [version.get(key) for version in versions]
                if key not in _RECOMPUTED and any(repr(each) != repr(found[0]) for each in found):
                    self.unreadable.append(f"{name}.{key} (the ranks differ on it)")
                else:
                    self._enter(name, key, *next(filter(None, found)))

    def _entries(self, tensor: Tensor) -> Entries:
        state = self._store.optimizer_state(tensor)
        return {key: self._entry(tensor, key, value) for key, value in state.items() if value is not None}

    def _entry(self, tensor: Tensor, key: str, value: Any) -> list[Any]:
        if isinstance(value, int | float):
            return [_SCALAR, value, None]
        if not isinstance(value, Tensor) or value.is_sparse or _is_quantised(value):
            return [_OTHER, None, None]
        if key != "step" and value.shape == self._store.moment_shape(tensor, key):
            holder = self._store.holder(tensor)
            is_usual = holder is None or value.dtype == holder.dtype or self._store.chooses_dtype(tensor, key)
            return [_MOMENT, name_of(value.dtype), None if is_usual else [name_of(value.dtype)]]
        if value.numel() == 1 and not value.is_complex():
            number = value.item()
            return [_SCALAR, int(number) if key == "step" else number, [name_of(value.dtype), *value.shape]]
        return [_OTHER, None, None]

    def _enter(self, name: str, key: str, kind: str, content: Any, form: list[Any] | None) -> None:
        if kind == _MOMENT:
            self.moments.setdefault(name, {})[key] = dtype_named(content)
        elif kind == _SCALAR:
            self.scalars.setdefault(name, {})[key] = content
        else:
            self.unreadable.append(f"{name}.{key}")
        if form:
            self.info.forms.setdefault(name, {})[key] = form

    def _list_groups(self) -> None:
        optimizer, groups = self._store.optimizer, self._store.groups
        names: dict[int, list[str]] = {id(group): [] for group in groups}
        for name, tensor in self._tensors.items():
            names[id(self._store.group(tensor))].append(name)
        first, *others = ranks.distinct([param_groups.encode(group) for group in groups])
        self.info.class_name = optimizers.class_name(optimizer)
        self.info.defaults = param_groups.encode(getattr(optimizer, "defaults", {}))
        self.info.groups = [param_groups.encode(group) | {"params": names[id(group)]} for group in groups]
        for index, group in enumerate(first):
            differing = {key for other in others for key in group if repr(other[index].get(key)) != repr(group[key])}
            self.unreadable += [f"param_groups[{index}].{key} (the ranks differ on it)" for key in sorted(differing)]
        self.unreadable += param_groups.too_large(groups)

    def keys(self, name: str) -> set[str]:
        return {*self.moments.get(name, ()), *self.scalars.get(name, ())}

    def strays(self) -> Iterator[str]:
        """Names for what the optimizer trains or keeps that belongs to none of the model's parameters."""
        for tensor in self._store.trained_besides(self._tensors.values()):
            yield f"a parameter of shape {list(self._store.shape(tensor))} that is not in the model's state_dict"
        holders = {self._store.holder(tensor) for tensor in self._tensors.values()}
        for key, value in getattr(self._store.optimizer, "state", {}).items():
            if key not in holders and not (isinstance(value, dict) and not value):
                yield "that of a tensor which it no longer trains" if isinstance(key, Tensor) else f"state[{key!r}]"

    def gaps(self) -> Iterator[str]:
        """Names for state that a step must have left, and that is not there.

        A parameter that has never had a gradient rightly has none.
        """
        if not (self.moments or self.scalars or self._store.has_stepped):
            return
        for group, described in zip(self._store.groups, self.info.groups, strict=True):
            expected = optimizers.expected_keys(self._store.optimizer, group)
            for name in described["params"]:
                missing = sorted(expected - self.keys(name)) if expected else []
                if missing and (self.keys(name) or self._was_stepped(self._tensors[name])):
                    yield f"{name}.{missing[0]}"

    def _was_stepped(self, tensor: Tensor) -> bool:
        holder = self._store.holder(tensor)
        assert holder is not None
        if self._store.has_stepped and holder.shape != self._store.shape(tensor):  # a vector is stepped as a whole
            return True
        if holder.grad is None or not self._store.has_state_here(tensor):
            return False
        holders = [each for group in self._store.groups for each in group["params"]]
        gradients = [self._store.piece(each, each.grad).values for each in holders if each.grad is not None]
        return all(gradient.isfinite().all() for gradient in gradients)  # or the step was skipped

    def write(self, source: Source, shard_of: Any) -> None:
        """Replace the state of every parameter by the source's. No collective."""
        self._store.clear_state()
        forms = source.optimizer.forms if source.optimizer.class_name == self.info.class_name else None
        names = [name for name, tensor in self._tensors.items() if self._store.has_state_here(tensor)]
        # Parameters that share a holder share a step count. It is the last that is written, so the highest.
        for name in sorted(names, key=lambda name: source.scalars.get(name, {}).get("step", 0)):
            tensor = self._tensors[name]
            own_forms = (forms or {}).get(name, {})
            for key in source.moments.get(name, []):
                dtype = dtype_named(own_forms[key][0]) if key in own_forms else None
                self._store.write_moment(tensor, key, shard_of(name, source.read_moment(name, key)), dtype)
            for key, value in source.scalars.get(name, {}).items():
                form = self._usual_form() if forms is None else own_forms.get(key)
                self._store.write_scalar(tensor, key, value if form is None else self._tensor(tensor, key, value, form))

    def _usual_form(self) -> list[Any] | None:
        return ["float32"] if optimizers.pytorch_base(self._store.optimizer) else None

    def _tensor(self, tensor: Tensor, key: str, value: float, form: list[Any]) -> Tensor:
        holder, group = self._store.holder(tensor), self._store.group(tensor)
        assert holder is not None
        assert group is not None
        stays_on_host = key == "step" or optimizers.pytorch_base(self._store.optimizer)
        on_device = group.get("fused") or group.get("capturable") or not stays_on_host
        return torch.full(form[1:], value, dtype=dtype_named(form[0]), device=holder.device if on_device else "cpu")


def _is_quantised(value: Tensor) -> bool:
    return hasattr(value, "__tensor_flatten__") and not hasattr(value, "device_mesh")

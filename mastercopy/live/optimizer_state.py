"""Reading and writing an in-memory optimizer's state by parameter name."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint import param_groups
from mastercopy.checkpoint.source import OptimizerInfo, Source
from mastercopy.checkpoint.values import dtype_from_name, dtype_name
from mastercopy.live import optimizers
from mastercopy.live.dtensor import is_quantised_subclass, local_values
from mastercopy.live.store import Store
from mastercopy.runtime import ranks

_MOMENT, _SCALAR, _OTHER = "moment", "scalar", "other"
RECOMPUTED = ("RMS",)  # state that may differ between ranks: Adafactor recomputes RMS at every step
_Form = Sequence[Any]  # how a state value is stored: (dtype name, *a scalar's shape), or () for a Python number
_Entry = Sequence[Any]  # (key, kind, content, form), which describes one entry of a parameter's optimizer state


class OptimizerState:
    """The moments, scalars and parameter groups of an optimizer, by parameter name.

    The constructor is a collective. Afterwards every rank lists all the state, even state that other ranks hold.
    """

    def __init__(self, store: Store, tensors: Mapping[str, Tensor]) -> None:
        self._store = store
        params = {name: store.optimizer_param(tensor) for name, tensor in tensors.items()}
        self.optimizer_params = {name: param for name, param in params.items() if param is not None}
        self._tensors = {name: tensors[name] for name in self.optimizer_params}
        bases = {id(group): optimizers.pytorch_base(store.optimizer_of(group)) for group in store.groups}
        self._usual_forms = {group: ("float32",) if base else () for group, base in bases.items()}
        self.moments: dict[str, dict[str, torch.dtype]] = {}
        self.scalars: dict[str, dict[str, float]] = {}
        self.info = OptimizerInfo()
        self.unreadable: list[str] = []
        if store.groups:
            self._list_parameters()
            self._list_groups()

    def _usual_form(self, name: str) -> _Form:
        return self._usual_forms[id(self._store.group(self.optimizer_params[name]))]

    def _list_parameters(self) -> None:
        here = (name for name, tensor in self._tensors.items() if self._store.has_state_here(tensor))
        everyone = ranks.distinct({name: self._entries(name) for name in here})
        for name in self._tensors:
            versions = [of_rank[name] for of_rank in everyone if name in of_rank]
            entries = versions[0] if len(versions) == 1 else self._agreed(name, versions)
            for entry in entries:
                self._add_entry(name, *entry)

    def _agreed(self, name: str, versions: Sequence[Sequence[_Entry]]) -> Iterator[_Entry]:
        """Yield the entries of a parameter's state that all ranks agree on. Add the others to `self.unreadable`."""
        by_key = [{entry[0]: entry for entry in version} for version in versions]
        for key in sorted(set().union(*by_key)):
            found = [version.get(key) for version in by_key]
            if key in RECOMPUTED or all(repr(each) == repr(found[0]) for each in found):
                yield next(filter(None, found))
            else:
                self.unreadable.append(f"{name}.{key} (the ranks differ on it)")

    def _entries(self, name: str) -> tuple[_Entry, ...]:
        """Return (key, kind, content, form) for each entry of this rank's state for a parameter."""
        state = self._store.optimizer_state(self.optimizer_params[name])
        return tuple((key, *self._describe(name, key, state[key])) for key in sorted(state) if state[key] is not None)

    def _describe(self, name: str, key: str, value: Any) -> tuple[str, Any, _Form | None]:
        """Describe a state value as (kind, a moment's dtype or a scalar's number, `_Form` or None if the default)."""
        tensor = self._tensors[name]
        if isinstance(value, int | float):
            return _SCALAR, value, () if self._usual_form(name) else None
        if not isinstance(value, Tensor) or value.is_sparse or is_quantised_subclass(value):
            return _OTHER, None, None
        dtype = dtype_name(value.dtype)
        if key != "step" and value.shape == self._store.moment_shape(tensor, key):
            is_usual = value.dtype == self.optimizer_params[name].dtype or self._store.chooses_dtype(tensor, key)
            return _MOMENT, dtype, None if is_usual else (dtype,)
        if value.numel() == 1 and not value.is_complex():
            number = int(value.item()) if key == "step" else value.item()
            form = (dtype, *value.shape)
            return _SCALAR, number, None if form == self._usual_form(name) else form
        return _OTHER, None, None

    def _add_entry(self, name: str, key: str, kind: str, content: Any, form: _Form | None) -> None:
        if kind == _MOMENT:
            self.moments.setdefault(name, {})[key] = dtype_from_name(content)
        elif kind == _SCALAR:
            self.scalars.setdefault(name, {})[key] = content
        else:
            self.unreadable.append(f"{name}.{key}")
        if form is not None:
            self.info.forms.setdefault(name, {})[key] = list(form)

    def _list_groups(self) -> None:
        groups = self._store.groups
        names: dict[int, list[str]] = {id(group): [] for group in groups}
        for name, param in self.optimizer_params.items():
            names[id(self._store.group(param))].append(name)
        first, *others = ranks.distinct([param_groups.encode(group) for group in groups])
        classes = [type(self._store.optimizer_of(group)).__name__ for group in groups]
        self.info.class_name = classes[0] if len(set(classes)) == 1 else classes
        self.info.groups = [param_groups.describe(group, names[id(group)]) for group in groups]
        for index, group in enumerate(first):
            differing = {key for other in others for key in group if repr(other[index].get(key)) != repr(group[key])}
            self.unreadable += [f"param_groups[{index}].{key} (the ranks differ on it)" for key in sorted(differing)]
        self.unreadable += param_groups.unsavable_entries(groups)

    def keys(self, name: str) -> set[str]:
        return {*self.moments.get(name, ()), *self.scalars.get(name, ())}

    def orphaned_state(self) -> Iterator[str]:
        """Yield a description of each optimizer parameter or state entry that belongs to no parameter of the model."""
        if others := self._store.other_trained_params(self._tensors.values()):
            shape = list(self._store.shape(others[0]))
            more = f" ({len(others)} in all)" if len(others) > 1 else ""
            yield f"a parameter of shape {shape} that is not in the model's state_dict{more}"
        known = {*self.optimizer_params.values(), *others}
        for key, value in getattr(self._store.optimizer, "state", {}).items():
            if key not in known and not (isinstance(value, dict) and not value):
                yield "the state of a tensor no longer trained" if isinstance(key, Tensor) else f"state[{key!r}]"

    def missing_state(self) -> Iterator[str]:
        """Yield "name.key" for each parameter that lacks expected state. A parameter never stepped needs no state."""
        if not (self.moments or self.scalars or self._store.has_stepped):
            return
        for group, described in zip(self._store.groups, self.info.groups, strict=True):
            expected = optimizers.expected_keys(self._store.optimizer_of(group), group)
            for name in described["params"]:
                missing = sorted(expected - self.keys(name)) if expected else []
                if missing and (self.keys(name) or self._was_stepped(name)):
                    yield f"{name}.{missing[0]}"

    def _was_stepped(self, name: str) -> bool:
        """Return whether the optimizer must have updated this parameter at least once."""
        tensor = self._tensors[name]
        param = self.optimizer_params[name]
        if self._store.has_stepped and param.shape != self._store.shape(tensor):  # a step updates a whole flat vector
            return True
        if param.grad is None or not self._store.has_state_here(tensor):
            return False
        # A gradient does not prove a step, which may be yet to come. So check the count of in-place writes too.
        return param._version >= self._fewest_writes and self._gradients_are_finite

    @cached_property
    def _fewest_writes(self) -> int:
        """Return the lowest `_version` (count of in-place writes) among the parameters that have optimizer state."""
        return min((param._version for name, param in self.optimizer_params.items() if self.keys(name)), default=0)

    @cached_property
    def _gradients_are_finite(self) -> bool:
        """Return whether all of this rank's gradients are finite. A step with inf or NaN gradients is skipped."""
        gradients = (param.grad for param in self.optimizer_params.values() if param.grad is not None)
        return all(local_values(gradient).isfinite().all() for gradient in gradients)

    def reset_like(self, source: Source) -> dict[tuple[str, str], Tensor]:
        """Replace every parameter's state by the scalars of `source`, and by zeros for its moments.

        Return this rank's tensor for each (name, moment) that it holds. This is not a collective.
        """
        local = {}
        self._store.clear_state()
        saved_classes, classes = source.optimizer.classes_by_param(), self.info.classes_by_param()
        names = [name for name, tensor in self._tensors.items() if self._store.has_state_here(tensor)]
        # Parameters in one flat vector share a step count. Sort them so that the highest count is written last.
        for name in sorted(names, key=lambda name: source.scalars.get(name, {}).get("step", 0)):
            tensor = self._tensors[name]
            param = self.optimizer_params[name]
            own_forms = source.optimizer.forms.get(name, {}) if saved_classes.get(name) == classes[name] else {}
            for key in source.moments.get(name, []):
                dtype = dtype_from_name(own_forms[key][0]) if key in own_forms else None
                local[name, key] = self._store.ensure_moment(tensor, key, dtype)
            for key, value in source.scalars.get(name, {}).items():
                form = own_forms.get(key, self._usual_form(name))
                self._store.write_scalar(param, key, self._as_tensor(name, key, value, form) if form else value)
        return local

    def _as_tensor(self, name: str, key: str, value: float, form: _Form) -> Tensor:
        """Return a scalar as a tensor with the dtype and shape in `form`, on the device that the optimizer expects."""
        group = self._store.group(self.optimizer_params[name])
        is_fused = group.get("fused") or group.get("capturable")
        stays_on_host = (key == "step" or self._usual_form(name)) and not is_fused
        device = "cpu" if stays_on_host else self.optimizer_params[name].device
        dtype, *shape = form
        return torch.full(shape, value, dtype=dtype_from_name(dtype), device=device)

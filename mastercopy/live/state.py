"""A live model and optimizer, seen as whole fp32 tensors by name, whatever the layout."""

from typing import Any

import torch
from torch import Tensor, nn

from mastercopy.device import synchronize_devices_of
from mastercopy.errors import CheckpointError
from mastercopy.live.dtensor import DTensorStore, is_distributed
from mastercopy.live.masters import HALF_DTYPES, fits_in, master_of
from mastercopy.live.split import split_of
from mastercopy.live.store import Store
from mastercopy.live.wrappers import optimizer_layers, unwrap
from mastercopy.live.zero import deepspeed_store
from mastercopy.sources.base import Run, Source, TensorInfo, stored_dtype


class LiveState(Source):
    """Under a sharded layout construction and every read are collectives: all ranks call, in one order."""

    kind = "live model"

    def __init__(self, model: nn.Module, optimizer: Any = None) -> None:
        super().__init__("the model")
        self.module = unwrap(model)
        self._live: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        for key, tensor in self.module.state_dict(keep_vars=True).items():
            name = key.replace("_orig_mod.", "")  # a part that was compiled on its own
            if not isinstance(tensor, Tensor):
                raise CheckpointError(f"{name} is a {type(tensor).__name__}, and a checkpoint holds only tensors.")
            first = names.setdefault(id(tensor), name)
            if first == name:
                self._live[name] = tensor
            else:
                self.ties[name] = first
        tensors = list(self._live.values())
        synchronize_devices_of(tensors)  # an engine may still be moving weights on streams of its own
        innermost = [None, *optimizer_layers(optimizer)][-1]
        plain = DTensorStore if any(map(is_distributed, tensors)) else Store
        self._store = deepspeed_store(model, optimizer, tensors) or plain(innermost)
        self.is_collective = self._store.is_collective or any(map(split_of, tensors))
        self.unsaved_optimizer_state: list[str] = []
        for name, tensor in self._live.items():
            self.tensors[name] = TensorInfo(self._whole_shape(name), stored_dtype(tensor.dtype))
            if isinstance(tensor, nn.Parameter):
                self._list_optimizer_state(name)
                if not tensor.requires_grad:
                    self.frozen.add(name)
            else:
                self.buffers.add(name)

    def _whole_shape(self, name: str) -> tuple[int, ...]:
        tensor = self._live[name]
        if tensor.is_meta:
            raise CheckpointError(f"{name} is a placeholder on the meta device. Give it values first.")
        if tensor.is_quantized or (hasattr(tensor, "__tensor_flatten__") and not is_distributed(tensor)):
            raise CheckpointError(f"{name} is quantised in a form that safetensors cannot hold. Dequantise it first.")
        shape = list(self._store.shape(tensor))
        if shape == [0] and isinstance(tensor, nn.Parameter):
            raise CheckpointError(
                f"{name} is an empty placeholder, as in a copy of a ZeRO-3 model. Pass the engine or its own module."
            )
        if split := split_of(tensor):
            shape[split.dim] = split.size
        return tuple(shape)

    def _list_optimizer_state(self, name: str) -> None:
        holder = self._store.holder(self._live[name])
        for key, value in sorted(self._store.optimizer_state(self._live[name]).items()):
            is_tensor = isinstance(value, Tensor)
            if is_tensor and key != "step" and holder is not None and value.shape == holder.shape:
                self.moments.setdefault(name, []).append(key)
            elif isinstance(value, int | float) or (is_tensor and value.numel() == 1):
                self.scalars.setdefault(name, {})[key] = int(value) if key == "step" else float(value)
            elif value is not None:
                self.unsaved_optimizer_state.append(f"{name}.{key}")

    def tensor(self, name: str) -> Tensor:
        return self._live[name]

    def has_own_master(self, name: str) -> bool:
        return self._store.live_master(self._live[name]) is not None

    def drop_needless_notes(self) -> None:
        for tensor in self._live.values():
            self._store.drop_needless_note(tensor)

    def is_only_half(self, name: str) -> bool:
        tensor = self._live[name]
        return tensor.dtype in HALF_DTYPES and master_of(tensor) is None and not self.is_trained(name)

    def is_trained(self, name: str) -> bool:
        return self._store.holder(self._live[name]) is not None

    def read(self, name: str) -> Tensor:
        tensor = self._live[name]
        value, exact = self._store.read_master(tensor)
        came_widened = getattr(tensor, "loaded_from_half", False)
        if not exact or (came_widened and any(fits_in(value, half) for half in HALF_DTYPES)):
            self.widened.add(name)
        return self._joined(tensor, value)

    def read_moment(self, name: str, key: str) -> Tensor:
        tensor = self._live[name]
        return self._joined(tensor, self._store.extract(tensor, self._store.optimizer_state(tensor)[key]))

    def runs(self, name: str, key: str | None = None) -> list[Run]:
        tensor = self._live[name]
        held = self._store.optimizer_state(tensor)[key] if key else self._store.live_master(tensor)
        may_be_widened = not key and getattr(tensor, "loaded_from_half", False)
        if held is None or held.dtype != torch.float32 or split_of(tensor) or may_be_widened:
            return []
        return self._store.runs(tensor, held)

    @staticmethod
    def _joined(tensor: Tensor, value: Tensor) -> Tensor:
        split = split_of(tensor)
        return (split.gather(value.to(tensor.device)) if split else value).to(stored_dtype(value.dtype))

    def write(self, name: str, value: Tensor, widened: bool = False) -> None:
        """Set a master, and the working weight from it. No collective; call `begin_writing` first."""
        tensor = self._live[name]
        self._store.write_master(tensor, self._own_shard(tensor, value))
        tensor.loaded_from_half = widened  # type: ignore[attr-defined]

    def begin_writing(self) -> None:
        self._store.begin_writing()

    def write_optimizer(self, source: Source) -> None:
        """Replace the optimizer's state by the source's. No collective."""
        self._store.optimizer.state.clear()
        for name, tensor in self._live.items():
            if not self.is_trained(name):
                continue
            for key in source.moments.get(name, []):
                self._store.write_moment(tensor, key, self._own_shard(tensor, source.read_moment(name, key)))
            for key, value in source.scalars.get(name, {}).items():
                self._store.write_scalar(tensor, key, value)

    @staticmethod
    def _own_shard(tensor: Tensor, value: torch.Tensor) -> Tensor:
        split = split_of(tensor)
        return split.own_shard(value) if split else value

"""`LiveState`: a model and its optimizer in memory, presented as named, unsharded fp32 tensors under any engine."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from mastercopy.checkpoint import rank_buffers, values
from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in, stored_dtype
from mastercopy.checkpoint.scatter import scatter
from mastercopy.checkpoint.shares import Holding, Key, Target
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.errors import Unsupported
from mastercopy.live import checks, fsdp1, holdings, targets
from mastercopy.live.dtensor import DTensorStore, is_distributed, is_quantised_subclass
from mastercopy.live.masters import master_of, set_master
from mastercopy.live.notes import note, notes, split_of
from mastercopy.live.optimizer_state import OptimizerState
from mastercopy.live.optimizers import as_one, unreachable_state
from mastercopy.live.store import Store
from mastercopy.live.wrappers import is_a, layers, optimizer_layers, refuse_unknown_wrappers, unwrap
from mastercopy.live.zero import is_partitioned
from mastercopy.live.zero.stores import autotp_split, deepspeed_store
from mastercopy.runtime import ranks
from mastercopy.runtime.device import synchronize_devices_of

_SAMPLED_VALUES = 64


class LiveState(checks.CheckedState):
    """A `Source` that reads and writes the masters and moments of a model in memory.

    The constructor is a collective, and raises `Unsupported` for an unknown layout. If the model is sharded, every read
    is a collective too, so all ranks must read the same tensors in the same order.
    """

    def __init__(self, model: nn.Module, optimizer: Any = None) -> None:
        self.model = model
        self.module = unwrap(model)
        self._given_optimizer = optimizer
        self.scan()

    def scan(self) -> None:
        """Index the model's tensors and the optimizer's state. Call this again after the model resizes a tensor."""
        super().__init__("the model")
        self._live: dict[str, Tensor] = {}
        self._owners: dict[Tensor, nn.Module] = {}
        self.splits = {}
        self._checked: set[str] = set()
        self._optimizer_checked = False
        self._from_rank_0: dict[str, Tensor] = {}
        self._written: dict[str, list[checks.Written]] = {}
        self._in_shares: set[str] = set()  # the tensors of which a rank may have written only a part
        with ranks.all_or_fail():
            optimizer = as_one(self._given_optimizer)
            refuse_unknown_wrappers(self.model)
            self._fsdp_handles = fsdp1.handles_in(self.model)
            self._find_tensors()
        self.store = self._choose_store(optimizer)
        with ranks.all_or_fail():
            for name in self._live:
                self._list_tensor(name)
        checks.check_same_tensors(self)
        checks.check_whole_shapes(self)
        # Tensors of which the module holds only a shard or a placeholder. ZeRO-1 and ZeRO-2 do not shard weights.
        self.sharded = {name for name, tensor in self._live.items() if name in self.splits or self._is_shard(tensor)}
        self.is_collective = self.store.is_collective or bool(self.splits)

        self.optimizer_state = OptimizerState(self.store, self._live)
        self.moments = {name: list(keys) for name, keys in self.optimizer_state.moments.items()}
        self.scalars = self.optimizer_state.scalars
        self.optimizer = self.optimizer_state.info
        self.unreachable_state = list(unreachable_state(optimizer, self.store.optimizer))
        self.unread_state = self.unreachable_state + self.optimizer_state.unreadable

    def _is_shard(self, tensor: Tensor) -> bool:
        is_flattened = bool(self._fsdp_handles) and isinstance(tensor, nn.Parameter)
        return is_flattened or is_distributed(tensor) or is_partitioned(tensor)

    def unwrapped(self) -> AbstractContextManager[None]:
        return fsdp1.without_units(self.module, self._fsdp_handles)

    def _find_tensors(self) -> None:
        """Index the model's tensors by name. A tensor's second and later names are recorded in `self.ties`."""
        with self.unwrapped():
            entries = self.module.state_dict(keep_vars=True)
            for layer in self.module.modules():
                for tensor in (*layer._parameters.values(), *layer._buffers.values()):
                    if tensor is not None:
                        self._owners.setdefault(tensor, layer)
        versions = {path: each.get("version", 1) for path, each in getattr(entries, "_metadata", {}).items()}
        self.layer_versions = {uncompiled_name(f"{path}."): number for path, number in versions.items() if number != 1}
        names: dict[Tensor, str] = {}
        for key, tensor in entries.items():
            name = uncompiled_name(key)
            if not isinstance(tensor, Tensor):
                self.extra_state[name] = _packed(name, tensor)
            elif is_lazy(tensor):
                raise Unsupported(f"{name} belongs to a lazy layer, and has no values yet. Run a forward pass first.")
            elif names.setdefault(tensor, name) == name:
                self._live[name] = tensor
            else:
                self.ties[name] = names[tensor]
        self._find_detached()
        synchronize_devices_of(self._live.values())  # an engine may still be copying weights on its own GPU streams

    def _find_detached(self) -> None:
        """Replace detached `state_dict` entries by the parameters or buffers whose memory they share.

        A custom `state_dict` returns such entries if it ignores `keep_vars`.
        """
        detached = [name for name, tensor in self._live.items() if tensor not in self._owners]
        if not detached:
            return
        known = {_memory_key(tensor): tensor for tensor in self._owners if type(tensor) in (Tensor, nn.Parameter)}
        names = {tensor: name for name, tensor in self._live.items()}
        for name in detached:
            original = known.get(_memory_key(self._live[name])) if type(self._live[name]) is Tensor else None
            if original is None or not original.numel():
                continue
            if names.setdefault(original, name) == name:
                self._live[name] = original
            else:
                self.ties[name] = names[original]
                del self._live[name]

    def _choose_store(self, optimizer: Any) -> Store:
        tensors = list(self._live.values())
        innermost = None if optimizer is None else list(optimizer_layers(optimizer))[-1]
        if self._fsdp_handles:
            return fsdp1.Fsdp1Store(innermost, self._fsdp_handles)
        plain = DTensorStore if any(map(is_distributed, tensors)) else Store
        return deepspeed_store(self.model, optimizer, tensors) or plain(innermost)

    def _list_tensor(self, name: str) -> None:
        tensor = self._live[name]
        if tensor.is_meta:
            raise Unsupported(f"{name} is a placeholder on the meta device. Give it values first.")
        if tensor.is_quantized or is_quantised_subclass(tensor):
            raise Unsupported(f"{name} is quantised in a form that safetensors cannot hold. Dequantise it first.")
        if tensor.layout != torch.strided or is_a(tensor, "torch", "ShardedTensor"):
            raise Unsupported(f"{name} is a sparse or sharded tensor of a kind that is not supported. Make it dense.")
        if not self._fsdp_handles:
            fsdp1.refuse_flattened(name, tensor)
        shape = self.store.shape(tensor)
        # Not every empty parameter is a ZeRO-3 placeholder: some modules keep one just to track their device.
        is_empty = shape == (0,) and isinstance(tensor, nn.Parameter)
        if is_empty and (name.endswith(("weight", "bias")) or self._is_hollow()):
            remedy = "Pass the engine or its own module."
            raise Unsupported(f"{name} is an empty placeholder, as in a copy of a ZeRO-3 model. {remedy}")
        if split := split_of(tensor) or autotp_split(name, tensor):
            self.splits[name] = split
            shape = split.whole_shape(shape)
        self.tensors[name] = TensorInfo(shape, stored_dtype(self.store.dtype(tensor)))
        if not isinstance(tensor, nn.Parameter):
            self.buffers.add(name)
        elif not tensor.requires_grad:
            self.frozen.add(name)
        if notes(tensor).get("rounded_at_start"):
            self.rounded_at_start.add(name)

    def _is_hollow(self) -> bool:
        shapes = [self.store.shape(each) for each in self._live.values() if isinstance(each, nn.Parameter)]
        return 2 * shapes.count((0,)) > len(shapes)

    def tensor(self, name: str) -> Tensor:
        """Return the model's own parameter or buffer, which may be a shard or a placeholder."""
        return self._live[name]

    def owner(self, name: str) -> nn.Module | None:
        """Return the layer that holds a tensor, or None for a computed `state_dict` entry, which cannot be written."""
        return self._owners.get(self._live[name])

    def is_trained(self, name: str) -> bool:
        return name in self.optimizer_state.optimizer_params

    def is_only_half(self, name: str) -> bool:
        tensor = self._live[name]
        return self.store.dtype(tensor) in HALF_DTYPES and master_of(tensor) is None and not self.is_trained(name)

    def interchangeable_buffers(self) -> set[str]:
        """Return the buffers that any rank can load from rank 0's copy: running statistics, and DDP-broadcast ones."""
        if any(isinstance(each, DistributedDataParallel) and each.broadcast_buffers for each in layers(self.model)):
            return self.buffers
        return {name for name in self.buffers if isinstance(self.owner(name), nn.modules.batchnorm._NormBase)}

    def drop_unused_backups(self, names: Iterable[str]) -> None:
        """Free each fp32 backup that is redundant because the tensor has a master or is no longer in half precision."""
        for tensor in map(self.tensor, names):
            master = self.store.live_master(tensor)
            is_held = master is not None or self.store.dtype(tensor) not in HALF_DTYPES
            if is_held and master is not master_of(tensor):
                set_master(tensor, None)

    # Reading

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:
        names = list(names)
        if unchecked := [name for name in names if name not in self._checked]:
            checks.check_masters(self, unchecked)
            for name in checks.check_replicas(self, unchecked):
                self._from_rank_0[name] = ranks.broadcast(self.read(name).cpu())
            self.widened.update(holdings.still_widened(self, unchecked), self.rounded_at_start.intersection(unchecked))
            self._checked.update(unchecked)
        if with_optimizer and not self._optimizer_checked:
            checks.check_optimizer(self, names)
            self._optimizer_checked = True

    def read(self, name: str) -> Tensor:
        return self._from_rank_0[name] if name in self._from_rank_0 else self._read_own(name)

    def rank_buffers(self) -> bytes | None:
        uneven = [name for name in self._from_rank_0 if name in self.buffers]
        return rank_buffers.gather({name: self._read_own(name) for name in uneven}) if uneven else None

    def _read_own(self, name: str) -> Tensor:
        tensor = self._live[name]
        value, exact = self.store.read_master(tensor)
        came_widened = notes(tensor).get("loaded_from_half") and any(fits_in(value, each) for each in HALF_DTYPES)
        if not exact or came_widened or name in self.rounded_at_start:
            self.widened.add(name)
        return self._gather_whole(name, value)

    def read_weight(self, name: str) -> Tensor:
        """Return the unsharded weight that the forward pass uses, upcast to fp32 if it is in half precision."""
        return self._gather_whole(name, self.store.read_weight(self._live[name]))

    def local_moment(self, name: str, key: str) -> Tensor:
        """Return this rank's optimizer tensor that contains a parameter's moment `key`. Empty if the rank has none."""
        if self.store.has_state_here(self._live[name]):
            return self.store.optimizer.state[self.optimizer_state.optimizer_params[name]][key]
        return torch.empty(0, dtype=self.optimizer_state.moments[name][key])

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return TensorInfo(self.tensors[name].shape, stored_dtype(self.optimizer_state.moments[name][key]))

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._gather_whole(name, self.store.extract(self._live[name], self.local_moment(name, key), key))

    def holding(self, key: Key) -> Holding | None:
        name, moment = key
        if moment:
            return holdings.of_moment(self, name, moment)
        if name in self._from_rank_0:
            return holdings.of_whole(self._from_rank_0[name])
        return holdings.of_master(self, name)

    def frozen_fingerprint(self) -> str:
        """Return a hash that detects changes to frozen tensors, from their write counts and a sample of their values.

        Only `write` should change a frozen tensor. The sample cheaply catches an engine that changes one too.
        Hashing all values would take as long as the rest of a LoRA save.
        """
        names = [name for name in self.tensors if name in self.frozen]
        pieces = [self.store.weight_piece(self._live[name]).values.reshape(-1) for name in names]
        samples = [piece[:: len(piece) // _SAMPLED_VALUES | 1].contiguous() for piece in pieces]
        writes = [notes(self._live[name]).get("times_written", 0) for name in names]
        return ranks.digest([names, writes, checks.fingerprints(samples)])

    def _gather_whole(self, name: str, value: Tensor) -> Tensor:
        if name in self.splits:
            value = self.splits[name].gather(value.to(self._live[name].device))
        return value.to(stored_dtype(value.dtype))

    # Writing

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap calls to `write`: check the masters on entry, and verify the written weights on exit.

        All ranks must make the same writes.
        """
        checks.check_masters(self, self._live, overwriting=True)
        self.store.begin_writing()
        self._written.clear()
        self._in_shares.clear()
        yield
        torch.clear_autocast_cache()
        synchronize_devices_of(self._live.values())  # another thread has written some, on its own stream
        written = {name: self._written[name] for name in self._live if name in self._written}
        for name in written:
            self.store.share_weight(self._live[name])
        checks.check_written(self, written, self._in_shares)
        self.store.end_writing()

    def write(self, name: str, value: Tensor, widened: bool = False) -> None:
        """Set a tensor's fp32 master and model weight from the unsharded `value`. This is not a collective.

        `widened` says that `value` was upcast from half precision.
        """
        tensor = self._live[name]
        shard = self._own_shard(name, value)
        self.store.write_master(tensor, shard)
        self._written[name] = [checks.Written.of(0, shard.to("cpu", self.store.dtype(tensor)))]
        self._note_written(name, widened)
        if widened and name in self.frozen and not self.is_trained(name):
            backup = master_of(tensor)
            if backup is not None and not backup.requires_grad and fits_in(backup, self.store.dtype(tensor)):
                set_master(tensor, None)  # the backup is no more precise than the weight

    def _note_written(self, name: str, widened: bool) -> None:
        tensor = self._live[name]
        note(tensor, loaded_from_half=widened, times_written=notes(tensor).get("times_written", 0) + 1)

    def write_from(self, source: Source, names: Iterable[str]) -> None:
        """Write the tensors `names`, each of which only one rank reads. Every rank must call this, in `writing`.

        A rank keeps what it has already written in this block, such as its own value of a buffer.
        """
        with ranks.all_or_fail():
            wanted: dict[Key, Target] = {(name, None): self._target(name, name in source.widened) for name in names}
        synchronize_devices_of(self._live.values())  # another thread will write some, on its own stream
        self._scatter(source, wanted, moments=False)

    def _scatter(self, source: Source, wanted: dict[Key, Target], moments: bool) -> None:
        scatter(source, wanted, {name: info.shape for name, info in self.tensors.items()}, moments)

    def _target(self, name: str, widened: bool) -> Target:
        if name in self._written:
            return targets.nowhere(self, name)
        self._written[name] = []
        self._note_written(name, widened)
        target = targets.for_master(self, name, widened, self._written[name])
        if target and self.store.is_collective and name not in self.buffers:
            self._in_shares.add(name)
        return target or targets.for_whole(self, name, partial(self.write, name, widened=widened))

    def mark_rounded_at_start(self, name: str, rounded: bool = True) -> None:
        note(self._live[name], rounded_at_start=rounded)
        if rounded:
            self.rounded_at_start.add(name)
        else:
            self.rounded_at_start.discard(name)

    def write_optimizer(self, source: Source) -> None:
        """Replace the optimizer's per-parameter state with the state in `source`. Every rank must call this."""
        with ranks.all_or_fail():
            local = self.optimizer_state.reset_like(source)
            keys = [
                (name, key) for name in self.optimizer_state.optimizer_params for key in source.moments.get(name, ())
            ]
            wanted: dict[Key, Target] = {each: self._moment_target(*each, local.get(each)) for each in keys}
        synchronize_devices_of(local.values())  # another thread will write some, on its own stream
        self._scatter(source, wanted, moments=True)
        synchronize_devices_of(local.values())

    def _moment_target(self, name: str, key: str, local: Tensor | None) -> Target:
        if local is None:
            return targets.nowhere(self, name)

        def insert(value: Tensor) -> None:
            self.store.insert(self._live[name], local, self._own_shard(name, value), key)

        return targets.for_moment(self, name, key, local) or targets.for_whole(self, name, insert)

    def _own_shard(self, name: str, value: Tensor) -> Tensor:
        return self.splits[name].own_shard(value) if name in self.splits else value


def uncompiled_name(key: str) -> str:
    """Return a `state_dict` key without the `_orig_mod.` that `torch.compile` adds for a compiled submodule."""
    return key.replace("_orig_mod.", "")


def _packed(name: str, value: Any) -> Any:
    try:
        return values.pack(value)
    except (TypeError, RecursionError) as error:
        raise Unsupported(f"{name} cannot be saved without a pickle: {error}. Use tensors and plain values.") from error


def _memory_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

"""`Source`, the interface for reading unsharded tensors by name, and views that filter or extend a source."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, stored_dtype
from mastercopy.checkpoint.shares import Holding, Key, RangeReader
from mastercopy.errors import CheckpointError, DamagedCheckpoint


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class OptimizerInfo:
    """What an optimizer holds besides the state of each parameter. A field is empty if it is unknown."""

    class_name: str | list[str] = ""  # with several optimizers, one class name per parameter group
    groups: list[dict[str, Any]] = field(default_factory=list)  # "params" holds names, not tensors
    # Per parameter, the state entries of unusual type: [dtype] for a moment, [dtype, *shape] for a scalar tensor,
    # or [] for a Python number. Usually a moment has the master weight's dtype, and a scalar is an fp32 tensor.
    forms: dict[str, dict[str, list[Any]]] = field(default_factory=dict)

    def class_of(self, group: int) -> str:
        return self.class_name if isinstance(self.class_name, str) else self.class_name[group]

    def classes_by_param(self) -> dict[str, str]:
        return {name: self.class_of(index) for index, group in enumerate(self.groups) for name in group["params"]}


class Source(ABC):
    """Provides unsharded tensors by name, from a model or from files. They are read one at a time to bound memory."""

    kind = "model"
    is_collective = False
    is_checksummed = False
    is_streamed = False  # whether a save reads tensors through `stream` instead of `read`
    missing_files = ""  # describes any missing files that are not needed to read the weights

    def __init__(self, location: str) -> None:
        self.location = location
        self.tensors: dict[str, TensorInfo] = {}
        self.ties: dict[str, str] = {}  # a tied tensor's alias -> the name it is stored under
        self.buffers: set[str] = set()
        self.frozen: set[str] = set()
        self.stored_as: dict[str, torch.dtype] = {}  # each tensor's dtype in the files of another format
        self.widened: set[str] = set()  # tensors that are read as fp32, but were upcast from half precision
        self.rounded_at_start: set[str] = set()  # upcast tensors whose fp32 values were lost before training
        self.extra_state: dict[str, Any] = {}  # the non-tensor entries of `state_dict`, packed as JSON
        self.layer_versions: dict[str, int] | None = None  # module prefix -> its `_version`, for versions other than 1
        self.moments: dict[str, list[str]] = {}  # parameter name -> its moments' keys, such as "exp_avg"
        self.scalars: dict[str, dict[str, float]] = {}  # each parameter's scalar state, such as the step count
        self.optimizer = OptimizerInfo()
        self.unread_state: list[str] = []  # optimizer state that exists, but could not be read
        self.unread_other: list[str] = []  # skipped state outside the model and optimizer, such as an EMA copy
        self.record: dict[str, Any] = {}  # model settings, training position and the like
        self.readers: dict[Key, int] = {}  # the rank that must read each tensor, in order; empty if any rank may

    @property
    def has_optimizer(self) -> bool:
        """Return whether there is optimizer state. It may have no moments, as with plain SGD."""
        return bool(self.moments or self.record.get("has_optimizer"))

    def list_stored(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Register a tensor of another format. A half-precision tensor is listed as fp32 and added to `widened`."""
        self.tensors[name] = TensorInfo(shape, stored_dtype(dtype))
        self.stored_as[name] = dtype
        if dtype in HALF_DTYPES:
            self.widened.add(name)
        else:
            self.widened.discard(name)

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:  # noqa: B027
        """Raise if the tensors `names` cannot be read correctly. File sources were already checked on opening."""

    def check_what_was_read(self) -> None:  # noqa: B027
        """Raise if the data read so far turns out to be corrupt. A save calls this before it publishes."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Return the whole tensor, in the dtype that `tensors` lists."""

    def stream(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield (name, tensor) for `names` in order. A tensor may come whole or in several flat pieces."""
        return ((name, self.read(name)) for name in names)

    def read_moment(self, name: str, key: str) -> Tensor:
        """Return the whole optimizer moment `key` of a parameter."""
        raise KeyError(f"{name}.{key}")

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self.tensors[name]

    def info(self, key: Key) -> TensorInfo:
        name, moment = key
        return self.moment_info(name, moment) if moment else self.tensors[name]

    def range_reader(self, key: Key, info: TensorInfo) -> RangeReader | None:
        """Return a reader of parts of a tensor or moment, if it is stored as `info` says. Otherwise read it whole."""
        return None

    def holding(self, key: Key) -> Holding | None:
        """Return this rank's share of a tensor or moment, or None on all ranks if it must be read whole.

        This is not a collective.
        """
        return None

    def streaming(self, moments: bool) -> AbstractContextManager[None]:
        """Wrap this rank's reads of the weights, or of the moments, as `readers` lists them. Raise if they are damaged.

        This is not a collective.
        """
        return nullcontext()

    def verify(self) -> None:  # noqa: B027
        """Verify the checksums that opening left to `streaming`. Every rank must call this."""

    @contextmanager
    def blaming_damage(self) -> Iterator[None]:
        """If the block finds on all ranks that the source does not fit, first check that no header is damaged."""
        try:
            yield
        except DamagedCheckpoint:
            raise
        except CheckpointError:
            self.verify()
            raise

    def frozen_fingerprint(self) -> str:
        """Return a digest of this rank's frozen tensors, to detect changes. File sources return ""."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Close the files once the tensors are read. A network file system cannot delete an open file."""

    def discard(self) -> None:
        """Close the source and delete any downloaded copy. Attachments cannot be read afterwards."""
        self.close()

    def attachment(self, name: str) -> bytes | None:
        """Return a small file that came with the tensors, such as the tokenizer, or None if it is absent."""
        return None

    def rank_buffers(self) -> bytes | None:
        """Return the serialized buffers that differ among ranks, or None if all agree. Every rank must call this."""
        return None


class View(Source):
    """A wrapper around another source, optionally limited to the tensors in `names`."""

    def __init__(self, source: Source, names: Container[str] | None = None) -> None:
        vars(self).update(vars(source))  # shares the `widened` set, which a running model's source fills when read
        self.inner = source
        self.kind = source.kind
        self.is_collective = source.is_collective
        self.tensors = {name: info for name, info in source.tensors.items() if names is None or name in names}
        self.ties = {alias: name for alias, name in source.ties.items() if name in self.tensors}

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:
        self.inner.check(names, with_optimizer)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name)

    def read_moment(self, name: str, key: str) -> Tensor:
        return self.inner.read_moment(name, key)

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self.inner.moment_info(name, key)._replace(shape=self.tensors[name].shape)

    def _passes_on(self, key: Key) -> bool:
        """Return whether `inner` has this tensor unchanged. A subclass that computes a tensor needs it whole."""
        return type(self).read is View.read

    def range_reader(self, key: Key, info: TensorInfo) -> RangeReader | None:
        return self.inner.range_reader(key, info) if self._passes_on(key) else None

    def holding(self, key: Key) -> Holding | None:
        return self.inner.holding(key) if self._passes_on(key) else None

    def streaming(self, moments: bool) -> AbstractContextManager[None]:
        return self.inner.streaming(moments)

    def attachment(self, name: str) -> bytes | None:
        return self.inner.attachment(name)

    def rank_buffers(self) -> bytes | None:
        return self.inner.rank_buffers()


class Completed(View):
    """A view of `source` with the tensors named in `frozen` added from `other`."""

    def __init__(self, source: Source, other: Source, frozen: Collection[str]) -> None:
        super().__init__(source)
        self._other = other
        self.tensors |= {name: other.tensors[name] for name in frozen}
        self.frozen = source.frozen | set(frozen)
        self.widened = (source.widened | other.widened.intersection(frozen)) & self.tensors.keys()

    def read(self, name: str) -> Tensor:
        return (self.inner if name in self.inner.tensors else self._other).read(name)

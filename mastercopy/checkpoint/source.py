"""`Source`: whole tensors by name, wherever they are held, and views that leave some out or change them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES, stored_dtype


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class FlatSlice(NamedTuple):
    """A contiguous slice of a flattened fp32 tensor, and the rank that holds it."""

    rank: int
    length: int
    values: Tensor | None  # None on the other ranks


@dataclass
class OptimizerInfo:
    """What an optimizer holds besides the state of each parameter. A field is empty if it is unknown."""

    class_name: str | list[str] = ""  # a list of optimizers has a class for each group
    groups: list[dict[str, Any]] = field(default_factory=list)  # "params" holds names, not tensors
    # For each parameter, the state whose form is unusual: [dtype] of a moment, [dtype, *shape] of a scalar tensor,
    # or [] for a Python number. Usually a moment has the master's dtype, and a scalar is fp32 in PyTorch's optimizers.
    forms: dict[str, dict[str, list[Any]]] = field(default_factory=dict)

    def class_of(self, group: int) -> str:
        return self.class_name if isinstance(self.class_name, str) else self.class_name[group]

    def classes_by_param(self) -> dict[str, str]:
        return {name: self.class_of(index) for index, group in enumerate(self.groups) for name in group["params"]}


class Source(ABC):
    """Whole tensors by name. They are read one at a time, so that memory stays bounded."""

    kind = "model"
    is_collective = False
    is_checksummed = False
    is_streamed = False  # whether a save takes its tensors from `stream`
    missing_files = ""  # describes files that are missing, although the weights can be read without them

    def __init__(self, location: str) -> None:
        self.location = location
        self.tensors: dict[str, TensorInfo] = {}
        self.ties: dict[str, str] = {}  # a second name of a tensor -> the name it is stored under
        self.buffers: set[str] = set()
        self.frozen: set[str] = set()
        self.stored_as: dict[str, torch.dtype] = {}  # each tensor's dtype in the files of another format
        self.widened: set[str] = set()  # read as fp32, but widened from half precision
        self.rounded_at_start: set[str] = set()  # the widened ones whose fp32 originals were lost before training
        self.extra_state: dict[str, Any] = {}  # the entries of `state_dict` that are no tensors, packed as JSON
        self.layer_versions: dict[str, int] | None = None  # maps a prefix to its `_version`, unless that is 1
        self.moments: dict[str, list[str]] = {}  # optimizer state of the parameter's shape
        self.scalars: dict[str, dict[str, float]] = {}  # the other optimizer state, such as the step count
        self.optimizer = OptimizerInfo()
        self.unread_state: list[str] = []  # optimizer state that exists, but could not be read
        self.unread_other: list[str] = []  # what is neither the model's nor its optimizer's, such as an EMA copy
        self.record: dict[str, Any] = {}  # model settings, training position and the like

    @property
    def has_optimizer(self) -> bool:
        """Return whether there is optimizer state. It may have no moments, as with plain SGD."""
        return bool(self.moments or self.record.get("has_optimizer"))

    def list_stored(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Add a tensor from another format's files. Half precision is listed as fp32 and marked as widened."""
        self.tensors[name] = TensorInfo(shape, stored_dtype(dtype))
        self.stored_as[name] = dtype
        if dtype in HALF_DTYPES:
            self.widened.add(name)
        else:
            self.widened.discard(name)

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:  # noqa: B027
        """Check that `names` will be read right. Files were checked when they were opened."""

    def check_what_was_read(self) -> None:  # noqa: B027
        """Raise if what has been read proves to be wrong. A save calls this before it publishes."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Return the whole tensor, in the dtype that `tensors` lists."""

    def stream(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield these tensors in order, each whole or as flat pieces."""
        return ((name, self.read(name)) for name in names)

    def read_moment(self, name: str, key: str) -> Tensor:
        """Return the whole optimizer moment `key` of a parameter."""
        raise KeyError(f"{name}.{key}")

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self.tensors[name]

    def flat_slices(self, name: str, key: str | None = None) -> list[FlatSlice]:
        """Return each rank's slice of a tensor or of its moment `key`, or [] if it must be read whole.

        This is not a collective.
        """
        return []

    def frozen_fingerprint(self) -> str:
        """Return a digest that changes if this rank's frozen tensors do. Those in files never change."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Close the files once the tensors are read. A network file system cannot delete an open file."""

    def discard(self) -> None:
        """Close the source for good: not even its attachments are read again. A download is deleted."""
        self.close()

    def attachment(self, name: str) -> bytes | None:
        """Return a small file that came with the tensors, such as the tokenizer, or None if it is absent."""
        return None

    def rank_buffers(self) -> bytes | None:
        """Return the file of buffers that differ among the ranks, or None if none does. Every rank must call this."""
        return None


class View(Source):
    """A source that forwards to another, optionally limited to `names`."""

    def __init__(self, source: Source, names: Container[str] | None = None) -> None:
        vars(self).update(vars(source))  # shares `widened`, which a live source fills as it is read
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

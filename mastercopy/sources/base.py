"""What all sources of weights have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mastercopy.live.masters import HALF_DTYPES


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Run(NamedTuple):
    """Consecutive fp32 values of a flattened tensor, which one rank holds."""

    rank: int
    length: int
    values: Tensor | None  # None on the other ranks


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


@dataclass
class OptimizerInfo:
    """What an optimizer holds beside the state of each parameter. Any of it may be unknown, and so empty."""

    class_name: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)  # the arguments that it was built with
    groups: list[dict[str, Any]] = field(default_factory=list)  # its `param_groups`, with names under "params"
    # For each parameter, the state whose form is unusual: [dtype] of a moment, [dtype, *shape] of a scalar tensor,
    # or [] for a Python number. Usually a moment has the master's dtype, and a scalar is fp32 in PyTorch's optimizers.
    forms: dict[str, dict[str, list[Any]]] = field(default_factory=dict)


class Source(ABC):
    """Whole tensors by name, read one at a time so that memory stays bounded."""

    kind = "model"
    is_collective = False
    is_checksummed = False
    lacks = ""  # files that belong to it, although its weights can be read without them

    def __init__(self, location: str) -> None:
        self.location = location
        self.tensors: dict[str, TensorInfo] = {}
        self.ties: dict[str, str] = {}  # a second name of a tensor -> the name it is stored under
        self.buffers: set[str] = set()
        self.frozen: set[str] = set()
        self.stored_as: dict[str, torch.dtype] = {}  # in the files of another format
        self.widened: set[str] = set()  # fp32 in form, but only half precision was to be had
        self.rounded_at_start: set[str] = set()  # the widened ones whose fp32 originals were lost before training
        self.moments: dict[str, list[str]] = {}  # optimizer state of the parameter's shape
        self.scalars: dict[str, dict[str, float]] = {}  # the rest of it, such as the step count
        self.optimizer = OptimizerInfo()
        self.unread_state: list[str] = []  # optimizer state that exists, but is in none of the three above
        self.unread_other: list[str] = []  # what is neither the model's nor its optimizer's, such as an EMA copy
        self.record: dict[str, Any] = {}  # model settings, training position and the like

    @property
    def has_optimizer(self) -> bool:
        """An optimizer may have no moments, as plain SGD has none."""
        return bool(self.moments or self.record.get("has_optimizer"))

    def list_stored(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """Enter a tensor of another format's files. Half precision is read as fp32, and marked."""
        self.tensors[name], self.stored_as[name] = TensorInfo(shape, stored_dtype(dtype)), dtype
        (self.widened.add if dtype in HALF_DTYPES else self.widened.discard)(name)

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:  # noqa: B027
        """Prove that reading `names` will give the right values. Files were checked as they were opened."""

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    def read_moment(self, name: str, key: str) -> Tensor:
        raise KeyError(f"{name}.{key}")

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self.tensors[name]

    def runs(self, name: str, key: str | None = None) -> list[Run]:
        """Where a tensor, or its moment `key`, lies among the ranks. Empty if only reading gives it. No collective."""
        return []

    def close(self) -> None:  # noqa: B027
        """Let go of its files, once the tensors are read. A network file system cannot delete an open file."""

    def attachment(self, name: str) -> bytes | None:
        """A small file that came with the tensors, such as the tokenizer."""
        return None

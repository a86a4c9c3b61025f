"""Recording the inputs of `train_step`, so that a step that overflows can be rerun on the same batches."""

import copy
import random
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from engines import random_state

_BATCH_VALUES = (Tensor, np.ndarray, np.generic, int, float, str)
Inputs = tuple[Any, Any, Any]  # the script's data, `args` and `mems`


class Recording:
    """A snapshot of one `train_step` call's data, `args`, `mems` and random state, taken when the call begins.

    The data may be an iterator, a batch, or any nesting of those in tuples, lists and dictionaries.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._originals = inputs
        self._tapes: list[_Tape] = []
        self._has_batch = False
        self._has_other_object = False  # true if the data holds something that cannot be rewound, such as a loader

    @property
    def holds_data(self) -> bool:
        """Whether the step can be replayed: batches were recorded, and the data has no unrecorded source of batches."""
        return not self._has_other_object and (self._has_batch or any(tape.recorded for tape in self._tapes))

    @contextmanager
    def first(self) -> Iterator[Inputs]:
        """Yield the original inputs for the first attempt, recording the batches that their iterators produce."""
        data, args, mems = self._originals
        data = _replace_leaves(data, self._taped)
        self._copies = _copied(data), copy.copy(args), _copied(mems)
        self._rewind = _bookmark()
        try:
            yield data, args, mems
        finally:
            _replace_leaves(data, lambda leaf: leaf.iterator if isinstance(leaf, _Tape) else leaf)
            for tape in self._tapes:
                tape.is_recording = False

    def again(self) -> Inputs:
        """Restore the random state, and return copies of the inputs whose iterators replay the recorded batches."""
        self._rewind()
        for tape in self._tapes:
            tape.rewind()
        data, args, mems = self._copies
        return _copied(data), copy.copy(args), _copied(mems)

    def _taped(self, leaf: Any) -> Any:
        if not hasattr(leaf, "__next__"):
            self._has_batch |= isinstance(leaf, Tensor | np.ndarray)
            self._has_other_object |= not (leaf is None or isinstance(leaf, _BATCH_VALUES))
            return leaf
        self._tapes.append(_Tape(leaf))
        return self._tapes[-1]


class _Tape:
    """An iterator that can repeat what it has yielded."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.is_recording = True
        # A loader may use the RNGs, so each batch is stored with the RNG state from just after it was fetched.
        self.recorded: list[tuple[Any, Callable[[], None]]] = []
        self._to_repeat: list[tuple[Any, Callable[[], None]]] = []

    def rewind(self) -> None:
        self._to_repeat = self.recorded[::-1]

    def __next__(self) -> Any:
        if self._to_repeat:
            batch, restore_random_state = self._to_repeat.pop()
            restore_random_state()
            return _copied(batch)
        batch = next(self.iterator)
        if self.is_recording:
            self.recorded.append((_copied(batch), _bookmark()))
        return batch

    def __iter__(self) -> "_Tape":
        return self

    def __bool__(self) -> bool:
        return bool(self.iterator)

    def __len__(self) -> int:
        return len(self.iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.iterator, name)


def _bookmark() -> Callable[[], None]:
    """Return a function that rewinds every global random generator to where it is now."""
    python, numpy, rewind_dropout = random.getstate(), np.random.get_state(), random_state.bookmark()

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        rewind_dropout()

    return rewind


def _copied(value: Any) -> Any:
    """Copy a batch's containers, tensors and arrays, since a script may change them in place."""
    if isinstance(value, tuple | list | dict | UserDict):
        return _replace_leaves(value, _copied, in_place=False)
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _replace_leaves(value: Any, change: Callable[[Any], Any], in_place: bool = True) -> Any:
    """Apply `change` to every leaf of nested tuples, lists and dictionaries."""
    if isinstance(value, tuple):
        items = [_replace_leaves(item, change, in_place) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)
    if not isinstance(value, list | dict | UserDict):
        return change(value)
    result: Any = value if in_place else copy.copy(value)
    for key, item in list(enumerate(value) if isinstance(value, list) else value.items()):
        if (new := _replace_leaves(item, change, in_place)) is not item:
            result[key] = new
    return result

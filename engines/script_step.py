"""One step of a script's own loop, recorded so that it can run again after an overflow."""

import copy
import math
import random
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines import random_state
from engines.engine import Engine
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device

_BATCH_VALUES = (Tensor, np.ndarray, np.generic, int, float, str)

Inputs = tuple[Any, Any, Any]  # the script's data, `args` and `mems`
Forward = Callable[[Any, Any, Any], tuple[Tensor, Any, Any]]


@dataclass
class _Call:
    forward: Forward
    recording: "Recording | None"
    losses: list[Tensor] = field(default_factory=list)  # one for each finished microbatch


class ScriptStep:
    """The `needed` microbatches of a step, which may come from several calls of `train_step`."""

    def __init__(self, engine: Engine, needed: int) -> None:
        self._engine = engine
        self._needed = needed
        self._calls: list[_Call] = []
        self.mems: Any = None  # from the last microbatch

    @property
    def done(self) -> int:
        return sum(len(call.losses) for call in self._calls)

    def run(self, forward: Forward, inputs: Inputs, count: int, records: bool) -> None:
        """Run `count` more microbatches forward and backward. `run_again` needs `records`."""
        call = _Call(forward, Recording(inputs) if records else None)
        with call.recording.first() if call.recording else nullcontext(inputs) as inputs:
            self._run(call, inputs, count)

    def run_again(self) -> None:
        """Repeat all the microbatches, once their gradients have been cleared."""
        calls, self._calls = self._calls, []
        for call in calls:
            assert call.recording
            self._run(_Call(call.forward, call.recording), call.recording.again(), len(call.losses))

    def _run(self, call: _Call, inputs: Inputs, count: int) -> None:
        data, args, self.mems = inputs
        self._calls.append(call)
        for _ in range(count):
            with self._engine.microbatch(is_last=self.done + 1 == self._needed):
                loss, self.mems, _ = call.forward(data, args, self.mems)
                self._engine.backward(loss / self._needed)
            call.losses.append(loss.detach().float().view(()))

    def losses(self) -> Tensor:
        """Return this rank's mean loss of the last call, and that of the whole step."""
        last, whole = self._calls[-1].losses, [loss for call in self._calls for loss in call.losses]
        return torch.stack([torch.stack(last).mean(), torch.stack(whole).mean()]).to(current_device(), torch.float64)

    def check_same_batches(self, first_loss: float, loss: float) -> None:
        """Raise if a repeat has had other data than the first try. Every rank must call this with the same losses."""
        if not math.isfinite(first_loss + loss) or math.isclose(first_loss, loss, rel_tol=1e-4):
            return
        # Under tensor parallelism only some ranks hold the data.
        if not ranks.all_sum(any(call.recording and call.recording.holds_data for call in self._calls))[0]:
            raise MastercopyError(
                "train_step cannot repeat a step that overflowed, because forward_step_func fetches other data in "
                "each call. Pass its iterator or its batch as data_iterator, or give --on-overflow skip."
            )


class Recording:
    """A call's data, arguments, memories and random state, as they were when the call began.

    The data may be an iterator, a batch, or any nesting of those in tuples, lists and dictionaries.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._originals = inputs
        self._tapes: list[_Tape] = []
        self._has_batch = False
        self._has_other_object = False  # such as a custom loader, which cannot be rewound

    @property
    def holds_data(self) -> bool:
        """Whether batches were recorded, and no unrecorded object could have supplied others."""
        return not self._has_other_object and (self._has_batch or any(tape.recorded for tape in self._tapes))

    @contextmanager
    def first(self) -> Iterator[Inputs]:
        """Yield the script's own inputs. Inside the block, their iterators are recorded."""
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
        """Rewind the random state. Return copies of the inputs, whose iterators now repeat."""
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
        # A loader may draw random numbers, so each batch is kept with the random state that followed it.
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
    """Apply `change` to whatever nested tuples, lists and dictionaries hold."""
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
